"""Running the last nodes before an output on trial rows, and deciding from the results whether they are an L2 norm."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.traversal import with_inner
from onnxport.passes.graph import data_inputs, is_op, varying_values
from onnxport.passes.observe import scratch_runner
from onnxport.processing import Array, L2Normalize, Tensors
from onnxport.processing.tensor import USUAL_EPSILON, Guard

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
    """Return the node's inputs, and those of the nodes in its subgraphs."""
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


_MAX_EPSILON = 1e-4
_SHORTEST_THAT_MUST_FIT = 1e-3


def fit(trials: Sequence[Trial], constants: Sequence[float]) -> L2Normalize | str | None:
    """Return the step that does what the trials show, or why a look-alike is no L2 norm, or None if it is neither.

    `constants` are the numbers that could be its epsilon.
    """
    if not trials:
        return None
    shape = trials[0].after.shape
    for axis in _embedding_axes(shape):
        best: tuple[int, float, L2Normalize] | None = None
        for constant, guard, epsilon in _guards(constants):
            step = _scaled(L2Normalize(axis=axis, epsilon=epsilon, guard=guard), trials)
            misses = [trial.length for trial in trials if not _close(step.apply(trial.before), trial)]
            if max(misses, default=0) < _SHORTEST_THAT_MUST_FIT:
                cost = len(misses) + len(trials) * (0.0 in misses)
                if best is None or cost < best[0]:
                    best = cost, constant, step
        if best is not None:
            _, constant, step = best
            if constant > _MAX_EPSILON:
                return f"its epsilon or lower clip, {constant:g}, is too large to be a mere guard against zero"
            return step
    return _look_alike([trial for trial in trials if trial.length >= 7])


def _embedding_axes(shape: tuple[int, ...]) -> list[int]:
    """The channel axis, first or last, or the only axis of an embedding that has any length."""
    long = [axis for axis, size in enumerate(shape) if size > 1 and (axis or len(shape) == 1)]
    return long if len(long) == 1 else [axis for axis in long if axis in (1, len(shape) - 1)]


def _guards(constants: Sequence[float]) -> Iterator[tuple[float, Guard, float]]:
    """Yield each way to guard against zero: the graph's constant, how it is used, and the step's epsilon."""
    yield USUAL_EPSILON, "max", USUAL_EPSILON
    yield 0.0, "max", 0.0
    for constant in constants:
        yield constant, "max", constant
        yield constant, "max", float(f"{math.sqrt(constant):.7g}")  # Clipped before the root.
        yield constant, "add", constant
        yield constant, "add_to_square", constant


def _scaled(step: L2Normalize, trials: Sequence[Trial]) -> L2Normalize:
    """The step with the scale that fits best, in as few digits as the measurement supports."""
    unit, after = step.apply(trials[0].before).astype(np.float64), trials[0].after.astype(np.float64)
    with np.errstate(all="ignore"):
        scale = float(np.sum(unit * after) / np.sum(unit * unit))
    if not math.isfinite(scale) or scale == 0:
        return step
    rounded = (float(f"{scale:.{digits}g}") for digits in range(1, 9))
    precise = _tolerance(trials[0]) / 10
    return step.model_copy(update={"scale": next(s for s in rounded if abs(s - scale) <= precise * abs(scale))})


def _tolerance(trial: Trial) -> float:
    return 4e-3 if min(trial.before.itemsize, trial.after.itemsize) < 4 else 1e-5


def _close(expected: Array, trial: Trial) -> bool:
    with np.errstate(all="ignore"):
        margin = _tolerance(trial) * np.abs(np.nan_to_num(expected)).max() + np.finfo(trial.after.dtype).tiny
        return bool(np.allclose(trial.after, expected, rtol=0, atol=margin, equal_nan=True))


def _look_alike(trials: Sequence[Trial]) -> str | None:
    """Name the operation that the trials show, if it is one that people mistake for an L2 norm."""
    if not trials:
        return None
    # The trials are stacked along a new first axis, so every axis below is one further on.
    x = np.stack([trial.before for trial in trials]).astype(np.float64)
    y = np.stack([trial.after for trial in trials]).astype(np.float64)
    if x.ndim < 2 or _proportional(x, y):
        return None
    guesses: list[tuple[str, Array]] = []
    every = tuple(range(1, x.ndim))
    right = [axis + 1 for axis in _embedding_axes(x.shape[1:])]
    with np.errstate(all="ignore"):
        for axis in right:
            norm = np.linalg.norm(x, axis=axis, keepdims=True)
            centred = x - x.mean(axis, keepdims=True)
            guesses += {
                "it is an L1 normalisation": x / np.abs(x).sum(axis, keepdims=True),
                "the operands are swapped: it divides the norm by the tensor": norm / x,
                "it multiplies by the norm": x * norm,
                "it divides by the squared norm": x / norm**2,
                "it subtracts the mean first, as LayerNorm does": centred / centred.std(axis, keepdims=True),
            }.items()
        single_axes = [(axis,) for axis in every]
        for axes in (*single_axes, every[2:], every[1:], every):
            long = [axis for axis in axes if x.shape[axis] > 1]
            if not axes or (len(long) == 1 and long[0] in right):
                continue
            which = "the batch axis" if 1 in axes else "axis " + " and ".join(str(axis - 1) for axis in axes)
            norm = np.sqrt(np.sum(x * x, axis=axes, keepdims=True))
            guesses.append((f"it normalises over {which}, not along the embedding", x / norm))
    return next((reason for reason, guess in guesses if _proportional(guess, y)), None)


def _proportional(guess: Array, actual: Array) -> bool:
    with np.errstate(all="ignore"):
        scale = np.sum(guess * actual) / np.sum(guess * guess)
        return bool(np.linalg.norm(scale * guess - actual) <= 2e-3 * np.linalg.norm(actual))
