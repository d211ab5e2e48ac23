"""Which outputs are maps of classes and which are masks of single objects, and the steps from a map to labels."""

from typing import Literal, cast

from onnxport.core.model import Model
from onnxport.passes.graph import is_op
from onnxport.processing import PortStep
from onnxport.processing.segmentation import Argmax, ClassesFirst, ResizeLogits, Threshold
from onnxport.program.images import fitting, image_axes, image_layout
from onnxport.program.ports import Dimension, Input, Interface, Output
from onnxport.tasks.graphs import has_a_row_each, is_float, last_operation, picture_input

MapLayout = Literal["NCHW", "NHWC", "labels"]

_MIN_MASKS = 8
"""A head has 32 prototypes or 100 queries, while a map of roads or lanes beside boxes has a few classes."""
_BOX_AND_SCORE = 5


def _map_size(port: Output, layout: MapLayout) -> list[Dimension]:
    shape = port.shape or []
    return shape[1:3] if layout == "NHWC" or (layout == "labels" and shape[-1] == 1) else shape[-2:]


def _stride(size: list[Dimension], source: Input) -> int | None:
    """Return how many input pixels one cell covers: 0 where a size is dynamic, and None for other proportions."""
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
    """Return how an output holds its classes, or None if it is no map of the input picture."""
    if port.label_steps:
        return "NHWC" if ClassesFirst() in port.label_steps else "NCHW"
    source = picture_input(interface)
    shape = port.shape or []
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
    # Where sizes are dynamic, the axis of the classes is the one that is fixed.
    fitting = [layout for layout in layouts if strides[layout] is not None]
    return max(fitting, key=lambda layout: isinstance(shape[3 if layout == "NHWC" else 1], int), default=None)


def stride_of(port: Output, interface: Interface) -> int | None:
    """Return how many input pixels one cell of a map covers, or 0 if that is dynamic. None for any other output."""
    layout = map_layout(port, interface)
    source = picture_input(interface)
    return _stride(_map_size(port, layout), source) if layout and source else None


def class_count(port: Output) -> int | None:
    """Return the number of classes in a map of scores, if it is known. One channel stands for two classes."""
    shape = port.shape or []
    if len(shape) != 4 or not is_float(port) or (not port.label_steps and 1 in (shape[1], shape[3])):
        return None
    channels = shape[3 if ClassesFirst() in port.label_steps else 1]
    return max(channels, 2) if isinstance(channels, int) else None


def label_steps_for(model: Model, port: Output) -> list[PortStep]:
    """Return the postprocessing steps from a map of scores to a label for each pixel of the input."""
    interface = model.interface()
    layout = map_layout(port, interface)
    source = picture_input(interface)
    assert layout is not None
    assert source is not None
    steps: list[PortStep] = [ClassesFirst()] if layout == "NHWC" else []
    if stride_of(port, interface) != 1:
        fit = fitting(source)
        height = fit.height if fit else None
        width = fit.width if fit else None
        steps.append(ResizeLogits(height=height, width=width, align_corners=False))
    if (port.shape or [])[3 if layout == "NHWC" else 1] != 1:
        return [*steps, Argmax()]
    node = last_operation(model, port)
    while node and is_op(node, "Resize", "Upsample", "Transpose") and node.inputs[0]:
        node = node.inputs[0].producer()
    return [*steps, Threshold(threshold=0.5, sigmoid=not is_op(node, "Sigmoid", "HardSigmoid"))]


def instance_masks(interface: Interface) -> Output | None:
    """Return the output that holds a mask for each object, or the prototypes that such masks are mixed from."""
    for port in interface.outputs:
        if _has_a_mask_for_each_box(port, interface):
            return port
        if _has_rows_beside_it(port, interface) or _has_levels_beside_it(port, interface):
            return port
    return None


def _channels(port: Output, interface: Interface) -> int:
    """Return the number of channels, or 0 if that is dynamic or the output is no map of floats."""
    layout = map_layout(port, interface)
    if layout not in ("NCHW", "NHWC"):
        return 0
    channels = (port.shape or [])[1 if layout == "NCHW" else 3]
    return channels if isinstance(channels, int) else 0


def _has_a_mask_for_each_box(port: Output, interface: Interface) -> bool:
    """Whether the output is [K, 1, H, W] beside boxes of [K, 4], as in Mask R-CNN."""
    has_boxes = any((other.shape or [])[1:] == [4] for other in interface.outputs)
    return has_boxes and len(port.shape or []) == 4 and not has_a_row_each(port, interface)


def _has_rows_beside_it(port: Output, interface: Interface) -> bool:
    """Whether a table has a row or a weight for each mask, as in Mask2Former, YOLACT or YOLO."""
    masks = _channels(port, interface)
    if masks < _MIN_MASKS:
        return False
    is_coarse = stride_of(port, interface) != 1
    for table in interface.outputs:
        if is_float(table) and table.shape and len(table.shape) == 3:
            sizes = [size for size in table.shape[1:] if isinstance(size, int)]
            if masks in sizes or (is_coarse and min(sizes, default=0) >= _BOX_AND_SCORE + masks):
                return True
    return False


def _has_levels_beside_it(port: Output, interface: Interface) -> bool:
    """Whether each coarser level has mask weights beside its boxes, as in a head that ends at its convolutions."""
    masks = _channels(port, interface)
    own_stride = stride_of(port, interface)
    if masks < _MIN_MASKS or not own_stride:
        return False
    levels: dict[int, list[int]] = {}
    for other in interface.outputs:
        if other.key != port.key:
            levels.setdefault(stride_of(other, interface) or 0, []).append(_channels(other, interface))
    return len(levels) > 1 and all(
        stride > own_stride and masks in channels and len(channels) > 1 for stride, channels in levels.items()
    )
