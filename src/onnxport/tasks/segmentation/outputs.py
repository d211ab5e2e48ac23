"""Which outputs are maps of a picture, and the processing steps from such an output to labels."""

from typing import Literal, cast

from onnxport.core.model import Model
from onnxport.passes.graph import is_op
from onnxport.processing import PortStep
from onnxport.processing.segmentation import Argmax, ClassesFirst, ResizeLogits, Threshold
from onnxport.program.images import fitting, image_axes, image_layout
from onnxport.program.ports import Dimension, Input, Interface, Output
from onnxport.tasks.graphs import is_float, last_operation, picture_input

MapLayout = Literal["NCHW", "NHWC", "labels"]


def _map_size(port: Output, layout: MapLayout) -> list[Dimension]:
    shape = port.shape or []
    return shape[1:3] if layout == "NHWC" or (layout == "labels" and shape[-1] == 1) else shape[-2:]


def _stride(size: list[Dimension], source: Input) -> int | None:
    """How many pixels of the input one cell covers. 0 where a size is open, and None for other proportions."""
    picture = [(source.shape or [])[axis] for axis in image_axes(image_layout(source))[:2]]
    if not all(isinstance(cells, int) for cells in size):
        return 1 if size == picture else 0
    if not all(isinstance(pixels, int) for pixels in picture):
        return None
    (height, width), (rows, columns) = cast("list[int]", picture), cast("list[int]", size)
    if min(rows, columns) < 2 or abs(height * columns - width * rows) > max(height, width):
        return None
    return max(1, round(height / rows))


def map_layout(port: Output, interface: Interface) -> MapLayout | None:
    """How an output that covers the input picture holds its classes."""
    if port.label_steps:
        return "NHWC" if ClassesFirst() in port.label_steps else "NCHW"
    source, shape = picture_input(interface), port.shape or []
    if source is None or len(shape) not in (3, 4):
        return None
    has_one_channel = len(shape) == 3 or 1 in (shape[1], shape[3])
    layouts: tuple[MapLayout, ...]
    if has_one_channel and (port.task == "labels" or not is_float(port)):
        layouts = ("labels",)
    elif len(shape) == 4 and is_float(port):
        layouts = ("NHWC", "NCHW") if image_layout(source) == "NHWC" and port.task != "labels" else ("NCHW", "NHWC")
    else:
        return None
    strides = {layout: _stride(_map_size(port, layout), source) for layout in layouts}
    # Where sizes are open, the axis of the classes is the one that is fixed.
    fitting = [layout for layout in layouts if strides[layout] is not None]
    return max(fitting, key=lambda layout: isinstance(shape[3 if layout == "NHWC" else 1], int), default=None)


def stride_of(port: Output, interface: Interface) -> int | None:
    layout, source = map_layout(port, interface), picture_input(interface)
    return _stride(_map_size(port, layout), source) if layout and source else None


def class_count(port: Output) -> int | None:
    shape = port.shape or []
    if len(shape) != 4 or not is_float(port) or (not port.label_steps and 1 in (shape[1], shape[3])):
        return None
    channels = shape[3 if ClassesFirst() in port.label_steps else 1]
    return max(channels, 2) if isinstance(channels, int) else None


def label_steps_for(model: Model, port: Output) -> list[PortStep]:
    interface = model.interface()
    layout, source = map_layout(port, interface), picture_input(interface)
    assert layout is not None
    assert source is not None
    steps: list[PortStep] = [ClassesFirst()] if layout == "NHWC" else []
    if stride_of(port, interface) != 1:
        fit = fitting(source)
        steps.append(ResizeLogits(height=fit and fit.height, width=fit and fit.width, align_corners=False))
    if (port.shape or [])[3 if layout == "NHWC" else 1] != 1:
        return [*steps, Argmax()]
    node = last_operation(model, port)
    while node and is_op(node, "Resize", "Upsample", "Transpose") and node.inputs[0]:
        node = node.inputs[0].producer()
    return [*steps, Threshold(threshold=0.5, sigmoid=not is_op(node, "Sigmoid", "HardSigmoid"))]
