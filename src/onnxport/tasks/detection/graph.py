"""A detector's graph: where its head ends, and what it gives for a picture."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.errors import OnnxportError, RunError
from onnxport.passes.constants import array_of
from onnxport.passes.graph import SHAPE_READERS, data_inputs, is_op
from onnxport.passes.observe import ending_at, scratch_runner
from onnxport.processing import Array, Tensors
from onnxport.processing.decoders import Size
from onnxport.processing.image import resize
from onnxport.program.images import as_image, image_axes, image_layout
from onnxport.program.ports import Input, Interface, Output

_LAYERS = ("Conv", "BatchNormalization")


def split_tail(graph: ir.Graph, outputs: Sequence[str]) -> tuple[list[ir.Value], list[ir.Node]]:
    """The outputs of the last convolutions, in the order in which they join the outputs, and the nodes after them."""
    by_name = {value.name: value for value in graph.outputs}
    heads, tail, seen = list[ir.Value](), list[ir.Node](), set[ir.Node]()
    waiting = [by_name[name] for name in reversed(outputs)]
    while waiting:
        node = (value := waiting.pop()).producer()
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
    """YOLOv8 does that with a convolution."""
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
    value, factor, swaps = graph.inputs[0], 1.0, False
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
    height, width = ((port.shape or [])[axis] for axis in image_axes(image_layout(port))[:2])
    return (height, width) if isinstance(height, int) and isinstance(width, int) else None


def tensors_for(model: Model, names: Sequence[str], port: Input, pictures: Iterable[Array], job: Job) -> list[Tensors]:
    """The named tensors for each picture. `port` holds the steps that prepare it."""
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
    """The port with a preparation that will do until the family is known."""
    return as_image(port, std=None if port.dtype == "uint8" else [255])
