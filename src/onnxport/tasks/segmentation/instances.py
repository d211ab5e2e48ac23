"""Telling the masks of single objects from a map of classes, by the outputs beside them."""

from onnxport.program.ports import Interface, Output
from onnxport.tasks.graphs import has_a_row_each, is_float
from onnxport.tasks.segmentation.outputs import map_layout, stride_of

_FEWEST_MASKS = 8
"""A head has 32 prototypes or 100 queries, while a map of roads or lanes beside boxes has a few classes."""
_BOX_AND_SCORE = 5


def instance_masks(interface: Interface) -> Output | None:
    """The output that holds a mask for each object, or the prototypes that such masks are mixed from."""
    for port in interface.outputs:
        if _has_a_mask_for_each_box(port, interface):
            return port
        if _has_rows_beside_it(port, interface) or _has_levels_beside_it(port, interface):
            return port
    return None


def _channels(port: Output, interface: Interface) -> int:
    """0 for an output that is no map of floats, or that leaves their number open."""
    layout = map_layout(port, interface)
    if layout not in ("NCHW", "NHWC"):
        return 0
    channels = (port.shape or [])[1 if layout == "NCHW" else 3]
    return channels if isinstance(channels, int) else 0


def _has_a_mask_for_each_box(port: Output, interface: Interface) -> bool:
    """As Mask R-CNN: [K, 1, H, W] beside boxes of [K, 4]."""
    has_boxes = any((other.shape or [])[1:] == [4] for other in interface.outputs)
    return has_boxes and len(port.shape or []) == 4 and not has_a_row_each(port, interface)


def _has_rows_beside_it(port: Output, interface: Interface) -> bool:
    """A table with a row or a weight for each mask, as in Mask2Former and YOLACT, or after its boxes, as in YOLO."""
    masks = _channels(port, interface)
    if masks < _FEWEST_MASKS:
        return False
    is_coarse = stride_of(port, interface) != 1
    for table in interface.outputs:
        if is_float(table) and table.shape and len(table.shape) == 3:
            sizes = [size for size in table.shape[1:] if isinstance(size, int)]
            if masks in sizes or (is_coarse and min(sizes, default=0) >= _BOX_AND_SCORE + masks):
                return True
    return False


def _has_levels_beside_it(port: Output, interface: Interface) -> bool:
    """As in a head that ends at its convolutions: each coarser level has the weights beside its boxes and scores."""
    masks, own_stride = _channels(port, interface), stride_of(port, interface)
    if masks < _FEWEST_MASKS or not own_stride:
        return False
    levels: dict[int, list[int]] = {}
    for other in interface.outputs:
        if other.key != port.key:
            levels.setdefault(stride_of(other, interface) or 0, []).append(_channels(other, interface))
    return len(levels) > 1 and all(
        stride > own_stride and masks in channels and len(channels) > 1 for stride, channels in levels.items()
    )
