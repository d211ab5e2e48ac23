"""Pools and resizing. In int8, LiteRT's kernels for these keep the grid of their input."""

import numpy as np

from onnxport.processing import Array
from onnxport.targets.litert.graph import Tensor, Unsupported, compute, constant, indices
from onnxport.targets.litert.operators.activations import is_never_negative
from onnxport.targets.litert.operators.reductions import reduce
from onnxport.targets.litert.operators.windows import SAME, VALID, Window, as_maps, from_maps
from onnxport.targets.litert.site import Converter, Site
from onnxport.targets.litert.views import View, elementwise

RESIZE_MODES = {
    "asymmetric": {"alignCorners": False, "halfPixelCenters": False},
    "half_pixel": {"alignCorners": False, "halfPixelCenters": True},
    "align_corners": {"alignCorners": True, "halfPixelCenters": False},
}
NEAREST_MODES = {"asymmetric": "floor", "half_pixel": "round_prefer_ceil", "align_corners": "round_prefer_ceil"}
"""How LiteRT rounds in each of its modes, by ONNX's names."""


def _window(site: Site) -> Window:
    site.require_one_output()
    window = Window.of(site, site.attribute("kernel_shape"))
    if len(window.sizes) > 2 or window.spans != window.kernel:
        raise Unsupported("a pool may have two spatial axes at most, and no dilation")
    return window


def _pool(code: str, data: Tensor, window: Window, padding: int) -> Tensor:
    (height, width), strides = window.kernel, window.strides
    options = {"filterHeight": height, "filterWidth": width, "strideH": strides[0], "strideW": strides[1]}
    return compute(code, [data], (data.shape[0], *window.result, data.shape[3]), padding=padding, **options)


def _max_pool(site: Site) -> View:
    window, data = _window(site), as_maps(site.view())
    if window.padding is None:
        lowest = np.finfo(np.float32).min if data.grid or data.dtype.kind == "f" else np.iinfo(data.dtype).min
        data = window.padded(data, 0 if is_never_negative(data) else float(lowest))
    padding = SAME if window.padding == SAME else VALID
    return from_maps(_pool("MAX_POOL_2D", data, window, padding), site.view().rank)


def _average_pool(site: Site) -> View:
    window, view = _window(site), site.view()
    if window.kernel == window.sizes and window.padding == VALID:
        return reduce("MEAN", site.operand(), range(2, view.rank), site.grid)
    divisors = _divisors(window, with_pads=bool(site.attribute("count_include_pad")))
    if window.padding is not None and (divisors == _divisors(window, with_pads=False)).all():
        return from_maps(_pool("AVERAGE_POOL_2D", as_maps(view), window, window.padding), view.rank)
    means = from_maps(_pool("AVERAGE_POOL_2D", window.padded(as_maps(site.operand())), window, VALID), view.rank)
    factors = np.prod(window.kernel) / divisors.reshape(means.shape[2:])
    if (factors == 1).all():
        return means
    return elementwise("MUL", [means, View.plain(constant(factors, np.float32))], site.grid)


def _divisors(window: Window, *, with_pads: bool) -> Array:
    """Return the number of values that each window counts."""
    counts = []
    for size, kernel, stride, (before, after), length in zip(
        window.sizes, window.kernel, window.strides, window.pads, window.result, strict=True
    ):
        starts = np.arange(length) * stride - before
        low, high = (-before, size + after) if with_pads else (0, size)
        counts.append(np.minimum(starts + kernel, high) - np.maximum(starts, low))
    return np.outer(*counts)


def _resize(site: Site) -> View:
    """Takes only the form in which the rewrite `resize` leaves the node."""
    view = site.view()
    sizes = site.integers(3, "sizes")
    mode, coordinates = site.attribute("mode"), site.attribute("coordinate_transformation_mode")
    is_nearest = mode == "nearest" and site.attribute("nearest_mode") == NEAREST_MODES.get(coordinates)
    has_other_settings = len(site.node.attributes) != (3 if is_nearest else 2) or coordinates not in RESIZE_MODES
    if has_other_settings or not (is_nearest or mode == "linear") or len(sizes) != 4 or sizes[:2] != [*view.shape[:2]]:
        raise Unsupported("its sizes must be constant, and it must not crop")
    data = as_maps(view)
    shape = (sizes[0], *sizes[2:], sizes[1])
    code = "RESIZE_NEAREST_NEIGHBOR" if is_nearest else "RESIZE_BILINEAR"
    return from_maps(compute(code, [data, indices(sizes[2:])], shape, **RESIZE_MODES[coordinates]), 4)


CONVERTERS: dict[str, Converter] = {"AveragePool": _average_pool, "MaxPool": _max_pool, "Resize": _resize}
