"""A detector's graph: its stem, and its tail, which turns the maps of the last convolutions into boxes.

A generated picture holds no objects, so it shows little of what the outputs mean. The tail can be run alone instead,
on maps that hold objects in known places.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.traversal import all_nodes, subgraphs
from onnxport.errors import OnnxportError, RunError
from onnxport.passes.constants import array_of, tensor_of
from onnxport.passes.cut import cut
from onnxport.passes.graph import SHAPE_READERS, data_inputs, is_op, values_by_name
from onnxport.passes.observe import ending_at, scratch_runner
from onnxport.passes.simplify import Simplifier
from onnxport.processing import Array, Tensors
from onnxport.processing.decoders import Size
from onnxport.processing.image import resize
from onnxport.program.images import as_image, image_axes, image_layout
from onnxport.program.ports import Input, Interface, Output

_LAYERS = ("Conv", "BatchNormalization")

SELECTING = frozenset({"NonMaxSuppression", "TopK"})
LARGEST_SHARE = 3
"""Places that stay below it are shares of the input, and not pixels."""
_BACKGROUND = -8.0
"""As a logit, a score of 0.0003."""
_LARGEST_DECODING_MATRIX = 256


@dataclass(frozen=True)
class Observation:
    """The model's outputs for one picture."""

    outputs: Tensors
    size: Size
    operators: frozenset[str]
    """Those after the last convolutions."""
    transposed: frozenset[str] = frozenset()
    """The outputs whose axes are moved after their last convolution."""

    @property
    def only(self) -> Array | None:
        """The output, if the model has exactly one."""
        return next(iter(self.outputs.values())) if len(self.outputs) == 1 else None


def split_tail(graph: ir.Graph, outputs: Sequence[str]) -> tuple[list[ir.Value], list[ir.Node]]:
    """Return the outputs of the last convolutions, in the order in which they join, and the nodes after them."""
    by_name = {value.name: value for value in graph.outputs}
    heads = list[ir.Value]()
    tail = list[ir.Node]()
    seen = set[ir.Node]()
    waiting = [by_name[name] for name in reversed(outputs)]
    while waiting:
        value = waiting.pop()
        node = value.producer()
        if node is None or node in seen:
            continue
        seen.add(node)
        if is_op(node, *_LAYERS) and not _takes_a_mean_of_bins(node):
            heads.append(value)
        else:
            tail.append(node)
            waiting += reversed(list(data_inputs(node)))
    return heads, tail


def _takes_a_mean_of_bins(node: ir.Node) -> bool:
    """Whether a convolution follows a softmax, as where YOLOv8 takes the mean of its distance bins."""
    before = node.inputs[0].producer() if node.inputs[0] else None
    while before and is_op(before, "Transpose", "Reshape") and before.inputs[0]:
        before = before.inputs[0].producer()
    return is_op(before, "Softmax")


@dataclass(frozen=True)
class Stem:
    """What a graph does to the picture itself, before its first layer."""

    normalizes: bool = False
    swaps_channels: bool = False


def stem_of(graph: ir.Graph) -> Stem:
    """Find whether the graph normalises the picture or swaps its channels itself."""
    value = graph.inputs[0]
    factor = 1.0
    swaps = False
    while len(readers := [node for node in value.consumers() if not is_op(node, *SHAPE_READERS)]) == 1:
        node = readers[0]
        constant = next((array for array in map(array_of, node.inputs) if array is not None), None)
        if is_op(node, "Mul", "Div") and constant is not None and constant.all():
            size = float(np.abs(constant.astype(np.float64)).mean())
            factor *= size if is_op(node, "Mul") else 1 / size
        elif is_op(node, "Gather") and constant is not None and constant.tolist() == [2, 1, 0]:
            swaps = not swaps
        elif not is_op(node, "Add", "Sub", "Cast", "Identity", "Transpose", "Resize", "Pad"):
            break
        value = node.outputs[0]
    # The usual stds of pixels from 0 to 255 are 57 or more.
    return Stem(factor < 1 / 32, swaps)


def input_size(port: Input) -> Size | None:
    """Return the height and width of a picture input, or None if either is dynamic."""
    height, width = ((port.shape or [])[axis] for axis in image_axes(image_layout(port))[:2])
    return (height, width) if isinstance(height, int) and isinstance(width, int) else None


def tensors_for(model: Model, names: Sequence[str], port: Input, pictures: Iterable[Array], job: Job) -> list[Tensors]:
    """Run the model, and return the named tensors for each picture. `port` holds the preprocessing steps."""
    exposed = Interface(inputs=[port], outputs=[Output(name=name) for name in names])
    try:
        with scratch_runner(ending_at(model.onnx, names), job).through(exposed).open() as run:
            return [run({port.key: pixels}) for pixels in pictures]
    except RunError as error:
        raise OnnxportError(
            f"The detector does not run, so its outputs cannot be read. {error.message}", "Check --shape."
        ) from None


def generated_picture(size: Size) -> Array:
    return resize(np.random.default_rng(0).integers(0, 256, (1, 12, 12, 3), np.uint8), *size)


def plain_picture(port: Input) -> Input:
    """Return the port with a preprocessing that will do until the family is known."""
    return as_image(port, std=None if port.dtype == "uint8" else [255])


@dataclass(frozen=True)
class Tail:
    """The nodes after a detector's last convolutions, with the means to run them alone."""

    size: Size
    nodes: list[ir.Node]
    """The nodes, with those of their subgraphs."""
    levels: list[list[str]]
    """The names of the last convolutions' maps, grouped by their size. Empty if the tail does more than decode."""
    tensors: Tensors
    """The maps and the outputs, for a generated picture."""
    run: Callable[[Tensors], Tensors]
    """Computes the outputs from the maps. It raises `RunError`."""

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
    """Return a copy in which each bias is inside its convolution, and sizes and thresholds are constants."""
    copy = Model.of(ending_at(model.onnx, [port.name for port in model.outputs]))
    quiet = _quiet(job)
    for value in copy.onnx.graph.inputs:
        if value.shape is not None and not isinstance(value.shape[0], int):
            value.shape = ir.Shape([1, *value.shape[1:]])
    for rewrite in Simplifier(quiet).passes():
        rewrite.run(copy, quiet)
    return copy


@contextmanager
def open_tail(model: Model, simple: Model, outputs: Sequence[str], port: Input, size: Size, job: Job) -> Iterator[Tail]:
    """Load the tail that leads to `outputs`. `simple` is the `simplified` model, and `port` prepares a picture."""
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
    is_runnable = bool(names) and all(is_a_grid(grid, size) for grid in levels) and not set(names) & set(outputs)
    if is_runnable:
        cut(alone, names, [], _quiet(job))
    if not is_runnable or len(alone.inputs) != len(names):
        yield Tail(size, nodes, [], tensors, _cannot_run)
        return
    with scratch_runner(alone.onnx, job).open() as run:
        yield Tail(size, nodes, list(levels.values()), tensors, run)


def _quiet(job: Job) -> Job:
    """Return a job for work on a copy, which the user's samples and the manifest have no part in."""
    return job.unrecorded().without_samples().with_constraints(static_shapes=True)


def _is_a_layer(node: ir.Node) -> bool:
    """Whether the node is a real matrix layer. A tail may use a small matrix to average bins or to make corners."""
    if not is_op(node, "MatMul", "Gemm", "Einsum"):
        return False
    weights = [weight for weight in map(tensor_of, node.inputs) if weight is not None]
    return not weights or max(weight.size for weight in weights) > _LARGEST_DECODING_MATRIX


def is_a_grid(shape: tuple[int, ...], size: Size) -> bool:
    """Whether the cells of such a map are squares of the input."""
    return len(shape) == 2 and abs(shape[0] * size[1] / size[0] - shape[1]) <= max(1, size[1] / size[0])


def _cannot_run(maps: Tensors) -> Tensors:
    raise RunError("This tail does not run alone.")
