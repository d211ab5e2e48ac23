"""The last nodes before an output, taken out as a function that can be tried on any rows."""

import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.traversal import with_inner
from onnxport.passes.graph import data_inputs, is_op, varying_values
from onnxport.passes.observe import scratch_runner
from onnxport.processing import Array, Tensors

_MAX_TAIL_NODES = 80
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN")
_LENGTHS = (1e4, 1e2, 7.0, 1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-10, 1e-12, 1e-14, 0.0)
_HALF_LENGTHS = (1e2, 7.0, 1.0, 0.1, 0.0)
Shapes = Mapping[ir.Value, tuple[int, ...]]


@dataclass(frozen=True)
class Trial:
    """What went into a tail and what came out, both in the shape of the output."""

    length: float
    before: Array
    after: Array


@dataclass(frozen=True)
class Tail:
    """`end` is computed from `start` alone by `nodes`, though they may read other tensors' shapes and types."""

    start: ir.Value
    end: ir.Value
    nodes: tuple[ir.Node, ...]
    varying: Set[ir.Value] = field(compare=False, repr=False)
    """The graph's values that depend on what its inputs hold."""

    def shape_inputs(self) -> list[ir.Value]:
        """The varying tensors outside the tail that it needs, for their shape or their type alone."""
        seen = {self.start, *(value for node in self.nodes for value in node.outputs)}
        found = []
        pending = [value for node in self.nodes for value in _needed_by(node)]
        while pending:
            value = pending.pop()
            if value in seen:
                continue
            seen.add(value)
            if value in self.varying:
                found.append(value)
            elif (node := value.producer()) is not None:
                pending += _needed_by(node)
        return found


def _needed_by(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and those of the nodes in its subgraphs."""
    return [value for reader in with_inner(node) for value in reader.inputs if value is not None]


def tails(end: ir.Value) -> Iterator[Tail]:
    """Every tail that leads to `end`, shortest first, back to the last layer with weights."""
    graph = end.graph
    assert isinstance(graph, ir.Graph)
    varying = varying_values(graph)
    open_values = {end} & varying
    nodes: list[ir.Node] = []
    for node in reversed(graph):
        if open_values.isdisjoint(node.outputs):
            continue
        if len(nodes) == _MAX_TAIL_NODES or (len(open_values) == 1 and is_op(node, *_LAYERS)):
            return
        nodes.append(node)
        open_values = (open_values - set(node.outputs)) | (set(data_inputs(node)) & varying)
        if len(open_values) == 1:
            yield Tail(next(iter(open_values)), end, tuple(nodes), varying)


def isolate(tail: Tail, model: ir.Model) -> ir.Model:
    """Copy a tail into a model of its own."""
    graph = ir.convenience.extract(model.graph, [tail.start, *tail.shape_inputs()], [tail.end])
    for node in graph:
        for value in node.outputs:
            value.shape = None
    return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))


def try_out(tail: Tail, isolated: ir.Model, shapes: Shapes, job: Job) -> list[Trial]:
    """Run the tail on signed rows of many lengths, on single spikes and on zeros."""
    assert tail.start.dtype is not None
    shape, dtype = shapes[tail.start], tail.start.dtype.numpy()
    others = {str(v.name): np.zeros(shapes[v], v.dtype.numpy()) for v in tail.shape_inputs() if v.dtype}
    random = np.random.default_rng(0)
    row_size = math.prod(shape[1:] or shape)
    lengths = _HALF_LENGTHS if dtype.itemsize < 4 else _LENGTHS
    inputs = [(length, random.standard_normal(shape) * length / math.sqrt(row_size)) for length in lengths]
    for sign in (1, -1):  # A spike reaches the extremes of the result, where a Clip would show.
        spiked = random.standard_normal(shape) / math.sqrt(row_size)
        spiked.flat[0] = sign * 50
        inputs.append((50.0, spiked))
    trials = []
    with scratch_runner(isolated, job).open() as run:
        for length, values in inputs:
            before = values.astype(dtype)
            after = run(Tensors([(str(tail.start.name), before), *others.items()]))[str(tail.end.name)]
            if after.size != before.size or after.dtype.kind != "f":
                return []
            trials.append(Trial(length, before.reshape(after.shape), after))
    return trials


def scalar_constants(isolated: ir.Model) -> list[float]:
    """Every positive number in the tail that could be an epsilon."""
    numbers: list[float] = []
    tensors = [value.const_value for value in isolated.graph.initializers.values()]
    nodes = [*isolated.graph.all_nodes(), *(node for f in isolated.functions.values() for node in f)]
    attributes = [each for node in nodes for each in node.attributes.values() if not each.is_ref()]
    for attribute in attributes:
        if attribute.type == ir.AttributeType.FLOAT:
            numbers.append(attribute.as_float())
        elif attribute.type == ir.AttributeType.TENSOR:
            tensors.append(attribute.as_tensor())
    numbers += [float(t.numpy().flat[0]) for t in tensors if t is not None and t.size and t.dtype.is_floating_point()]
    return sorted({float(f"{number:.7g}") for number in numbers if 0 < number < math.inf})
