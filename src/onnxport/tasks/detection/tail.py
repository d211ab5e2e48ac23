"""The tail of a detector's graph: the nodes after its last convolutions, which turn their maps into boxes.

A generated picture holds no objects, so it shows little of what the outputs mean. The tail can be run alone instead,
on maps that hold objects in known places.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.traversal import all_nodes, subgraphs
from onnxport.errors import RunError
from onnxport.passes.constants import tensor_of
from onnxport.passes.cut import cut
from onnxport.passes.graph import is_op, values_by_name
from onnxport.passes.observe import ending_at, scratch_runner
from onnxport.passes.simplify import Simplifier
from onnxport.processing import Tensors
from onnxport.processing.decoders import Size
from onnxport.program.ports import Input
from onnxport.tasks.detection.graph import generated_picture, split_tail, tensors_for

SELECTING = frozenset({"NonMaxSuppression", "TopK"})
_BACKGROUND = -8.0
"""As a logit, a score of 0.0003."""
_LARGEST_DECODING_MATRIX = 256


@dataclass(frozen=True)
class Tail:
    size: Size
    nodes: list[ir.Node]
    """Those of subgraphs too."""
    levels: list[list[str]]
    """The names of the last convolutions' maps, grouped by their size. Empty if the tail does more than decode."""
    tensors: Tensors
    """The maps and the outputs, for a generated picture."""
    run: Callable[[Tensors], Tensors]
    """From maps to the outputs. It raises `RunError`."""

    @property
    def operators(self) -> frozenset[str]:
        return frozenset(node.op_type for node in self.nodes)

    def grid(self, level: Sequence[str]) -> Size:
        height, width = self.tensors[level[0]].shape[2:]
        return height, width

    def stride(self, level: Sequence[str]) -> int:
        return round(self.size[0] / self.grid(level)[0])

    def empty_maps(self) -> Tensors:
        """Maps without any object."""
        return {name: np.full_like(self.tensors[name], _BACKGROUND) for level in self.levels for name in level}


def simplified(model: Model, job: Job) -> Model:
    """A copy in which each bias is inside its convolution, and sizes and thresholds are constants."""
    copy, quiet = Model.of(ending_at(model.onnx, [port.name for port in model.outputs])), _quiet(job)
    for value in copy.onnx.graph.inputs:
        if value.shape is not None and not isinstance(value.shape[0], int):
            value.shape = ir.Shape([1, *value.shape[1:]])
    for rewrite in Simplifier(quiet).passes():
        rewrite.run(copy, quiet)
    return copy


@contextmanager
def open_tail(model: Model, simple: Model, outputs: Sequence[str], port: Input, size: Size, job: Job) -> Iterator[Tail]:
    """The tail that leads to these outputs. `simple` is the `simplified` model, and `port` prepares a picture."""
    last, nodes = split_tail(simple.onnx.graph, outputs)
    nodes += [inner for node in nodes for graph in subgraphs(node) for inner in all_nodes(graph)]
    names = [str(value.name) for value in last]
    reads_the_picture = any(value and value.is_graph_input() for node in nodes for value in node.inputs)
    if reads_the_picture or any(map(_is_a_layer, nodes)) or not values_by_name(model.onnx.graph).keys() >= set(names):
        names = []
    (tensors,) = tensors_for(simple, [*names, *outputs], port, [generated_picture(size)], job)
    levels: dict[tuple[int, ...], list[str]] = {}
    for name in names:
        levels.setdefault(tensors[name].shape[2:], []).append(name)

    alone = Model.of(ending_at(simple.onnx, outputs))
    is_runnable = bool(names) and all(_is_a_grid(grid, size) for grid in levels) and not set(names) & set(outputs)
    if is_runnable:
        cut(alone, names, [], _quiet(job))
    if not is_runnable or len(alone.inputs) != len(names):
        yield Tail(size, nodes, [], tensors, _cannot_run)
        return
    with scratch_runner(alone.onnx, job).open() as run:
        yield Tail(size, nodes, list(levels.values()), tensors, run)


def _quiet(job: Job) -> Job:
    """For work on a copy, which the user's samples and the manifest have no part in."""
    return job.unrecorded().without_samples().with_constraints(static_shapes=True)


def _is_a_layer(node: ir.Node) -> bool:
    """A tail may take the mean of bins, or turn centres into corners, with a small matrix."""
    if not is_op(node, "MatMul", "Gemm", "Einsum"):
        return False
    weights = [weight for weight in map(tensor_of, node.inputs) if weight is not None]
    return not weights or max(weight.size for weight in weights) > _LARGEST_DECODING_MATRIX


def _is_a_grid(shape: tuple[int, ...], size: Size) -> bool:
    """Whether the cells of such a map are squares of the input."""
    return len(shape) == 2 and abs(shape[0] * size[1] / size[0] - shape[1]) <= max(1, size[1] / size[0])


def _cannot_run(maps: Tensors) -> Tensors:
    raise RunError("This tail does not run alone.")
