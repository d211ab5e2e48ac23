"""Convolutions and matrix products."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, operand
from onnxport.passes.graph import is_op
from onnxport.processing import Array
from onnxport.targets.litert.graph import (
    MAX_RANK,
    Operator,
    Tensor,
    Unsupported,
    compute,
    constant,
    in_half,
    indices,
    made_by,
    on_own_grid,
    reshape,
)
from onnxport.targets.litert.operators.movement import take
from onnxport.targets.litert.operators.windows import SAME, VALID, Window, as_maps, from_maps
from onnxport.targets.litert.site import Converter, Site
from onnxport.targets.litert.views import View, channels_last

_WIDTH_FIRST = (0, 3, 2, 1)
_MAX_BIAS = 2**31 - 1


@dataclass(frozen=True)
class _Weights:
    values: Array
    """In float, with the output channels first."""
    bias: Array
    scales: Array | None
    """One for each output channel, where the graph has chosen them."""
    is_half: bool

    @classmethod
    def of(cls, site: Site, output_axis: int) -> Self:
        values = np.moveaxis(site.array(1, "weights"), output_axis, 0)
        if values.dtype != np.float32:
            raise Unsupported(f"it computes in {values.dtype}")
        bias = site.array(2, "bias").reshape(-1) if site.has(2) else np.zeros(1, np.float32)
        scales = _stated_scales(site, output_axis)
        return cls(
            values,
            np.broadcast_to(bias, len(values)),
            None if scales is None else np.broadcast_to(scales, len(values)),
            site.half_weights,
        )

    def tensors(self, data: Tensor, *, is_depthwise: bool = False) -> list[Tensor]:
        """Return the weights and the bias for a layer that reads `data`, as LiteRT wants them."""
        values, scales = self.values, self.scales
        if data.grid:
            if scales is None:
                largest = np.abs(values).reshape(len(values), -1).max(1)
                scales = np.maximum(largest / 127, np.abs(self.bias) / data.grid.scale / _MAX_BIAS).astype(np.float32)
                scales = np.where(scales > 0, scales, scales.max() or 1)
            levels = np.rint(values / scales.reshape(-1, *[1] * (values.ndim - 1)))
            values = levels.clip(-127, 127).astype(np.int8)  # Kernels may add two products in 16 bits.
        weights = constant(np.swapaxes(values, 0, 3) if is_depthwise else values)
        if data.grid is None or scales is None:
            return [(in_half(weights) if self.is_half else None) or weights, constant(self.bias)]
        bias_scales = scales * np.float32(data.grid.scale)
        bias = constant(np.rint(self.bias / bias_scales.astype(np.float64)).clip(-_MAX_BIAS, _MAX_BIAS), np.int32)
        weights.channel_scales = (3 if is_depthwise else 0, np.array(scales))
        bias.channel_scales = (0, bias_scales)
        return [weights, bias]


def _stated_scales(site: Site, output_axis: int) -> Array | None:
    """Return the scales of quantised weights, if LiteRT can keep them: symmetric, and along the output channels."""
    node = operand(site.node, 1).producer()
    if node is None or not is_op(node, "DequantizeLinear") or attribute(node, "block_size"):
        return None
    scales, zero_points = (array_of(input_of(node, index), 1 << 24) for index in (1, 2))
    if scales is None or operand(node).dtype != ir.DataType.INT8 or (zero_points is not None and zero_points.any()):
        return None
    is_along_outputs = scales.size == 1 or attribute(node, "axis", 1) % site.view(1).rank == output_axis
    return scales.reshape(-1) if is_along_outputs else None


def _conv(site: Site) -> View:
    weights = _Weights.of(site, 0)
    window = Window.of(site, weights.values.shape[2:])
    if len(window.sizes) > 2:
        return _conv_3d(site, weights, window)
    view = site.operand()
    is_pointwise = view.rank == 4 and set(window.kernel + window.strides) == {1} and window.padding == VALID
    if is_pointwise and view.is_in(_WIDTH_FIRST) and not view.is_in(channels_last(4)):
        view = view.arranged(_WIDTH_FIRST)  # It does not matter which axis is the height.
        return view.holding(_conv_2d(site, view.tensor, weights, window, view.tensor.shape[1:3]))
    return from_maps(_conv_2d(site, as_maps(view), weights, window, tuple(window.result)), view.rank)


def _conv_2d(site: Site, data: Tensor, weights: _Weights, window: Window, sizes: tuple[int, ...]) -> Tensor:
    outputs, channels = len(weights.values), data.shape[3]
    kernels = weights.values.reshape(outputs, -1, *window.kernel).transpose(0, 2, 3, 1)
    is_depthwise = channels > 1 and kernels.shape[3] == 1
    options = _window_options(window) | ({"depthMultiplier": outputs // channels} if is_depthwise else {})
    data = window.padded(data) if window.padding is None else data
    inputs = [data, *replace(weights, values=kernels).tensors(data, is_depthwise=is_depthwise)]
    code = "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D"
    return compute(code, inputs, (data.shape[0], *sizes, outputs), site.grid, **options)


def _window_options(window: Window) -> dict[str, Any]:
    options = {"padding": SAME if window.padding == SAME else VALID, "fusedActivationFunction": 0}
    for axis, stride, dilation in zip("DHW"[-len(window.sizes) :], window.strides, window.dilations, strict=True):
        options |= {f"stride{axis}": stride, f"dilation{axis}Factor": dilation}
    return options


def _conv_3d(site: Site, weights: _Weights, window: Window) -> View:
    if len(window.sizes) > 3 or site.attribute("group", 1) > 1:
        raise Unsupported("a convolution with three spatial axes can have no groups, and none can have more axes")
    data = as_maps(site.floats())
    data = window.padded(data) if window.padding is None else data
    inputs = [data, *replace(weights, values=weights.values.transpose(2, 3, 4, 1, 0)).tensors(data)]
    shape = (data.shape[0], *window.result, len(weights.values))
    return from_maps(compute("CONV_3D", inputs, shape, **_window_options(window)), 5)


def _conv_transpose(site: Site) -> View:
    """Compute all that the kernels touch, and cut off the padding."""
    view, weights = site.operand(), _Weights.of(site, 1)
    count = view.rank - 2
    if count > 2 or site.attribute("group", 1) > 1:
        raise Unsupported("it may have two spatial axes at most, and constant weights")
    kernel = weights.values.shape[2:]
    strides, dilations = (site.attribute(name) or [1] * count for name in ("strides", "dilations"))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    kept = [_kept_part(site, axis, spans[axis], strides[axis]) for axis in range(count)]
    starts = [(size - 1) * stride for size, stride in zip(view.shape[2:], strides, strict=True)]
    # Zeros in the kernel stand for a dilation, and for outputs that no kernel touches.
    spans = [max(span, part.stop - start) for span, part, start in zip(spans, kept, starts, strict=True)]
    kernels = np.zeros((*weights.values.shape[:2], *spans), np.float32)
    places = (slice(0, size * step, step) for size, step in zip(kernel, dilations, strict=True))
    kernels[(slice(None), slice(None), *places)] = weights.values

    data, one = as_maps(view), [1] * (count == 1)
    kernels = kernels.reshape(*kernels.shape[:2], *one, *spans).transpose(0, 2, 3, 1)
    shape = (data.shape[0], *one, *(start + span for start, span in zip(starts, spans, strict=True)), len(kernels))
    filters, bias = replace(weights, values=kernels).tensors(data)
    options = {"padding": VALID, "strideH": [*one, *strides][0], "strideW": strides[-1]}
    whole = Operator("TRANSPOSE_CONV", [indices(shape), filters, data, bias], options)
    return take(from_maps(whole.output(shape, data.dtype, site.grid), view.rank), dict(enumerate(kept, 2)))


def _kept_part(site: Site, axis: int, span: int, stride: int) -> range:
    """Return the places along a spatial axis that remain of a transposed convolution's whole result."""
    size, count = site.view().shape[2 + axis], site.view().rank - 2
    whole = (size - 1) * stride + span + (site.attribute("output_padding") or [0] * count)[axis]
    mode, pads = site.attribute("auto_pad", "NOTSET"), site.attribute("pads") or [0] * 2 * count
    if site.attribute("output_shape") or mode.startswith("SAME"):
        length = site.attribute("output_shape")[axis - count] if site.attribute("output_shape") else size * stride
        total = max(whole - length, 0)
        start = total // 2 if mode == "SAME_UPPER" else total - total // 2
        return range(start, start + length)
    return range(pads[axis], whole - pads[count + axis])


def _fully_connected(site: Site, weights: _Weights) -> View:
    view = site.operand().with_last(-1)
    *rows, features = view.tensor.shape
    data, weights = _before_flattening(reshape(view.tensor, (math.prod(rows), features)), weights)
    shape = (math.prod(rows), len(weights.values))
    result = compute("FULLY_CONNECTED", [data, *weights.tensors(data)], shape, site.grid, fusedActivationFunction=0)
    return view.holding(reshape(result, (*rows, shape[1])))


def _before_flattening(data: Tensor, weights: _Weights) -> tuple[Tensor, _Weights]:
    """Where maps were made NCHW only to be flattened, put the weights in their order instead."""
    flattening = made_by(data, "RESHAPE")
    moving = flattening and made_by(flattening.inputs[0], "TRANSPOSE")
    if not moving:
        return data, weights
    maps, order = moving.inputs[0], moving.inputs[1].data
    assert order is not None
    if data.shape[0] != 1 and (order[0] != 0 or maps.shape[0] != data.shape[0]):
        return data, weights
    positions = np.arange(math.prod(maps.shape)).reshape(maps.shape).transpose(order).reshape(data.shape)[0]
    return reshape(maps, data.shape), replace(weights, values=weights.values[:, np.argsort(positions)])


def _gemm(site: Site) -> View:
    factors = (site.attribute("alpha", 1), site.attribute("beta", 1))
    if site.attribute("transA") or factors != (1, 1) or (site.has(2) and math.prod(site.view(2).shape[:-1]) > 1):
        raise Unsupported("the shapes of its inputs are not known")
    return _fully_connected(site, _Weights.of(site, 0 if site.attribute("transB") else 1))


def _matmul(site: Site) -> View:
    if site.is_constant(1) and site.view(1).rank == 2:
        return _fully_connected(site, _Weights.of(site, 1))
    left, right = site.operand(), site.operand(1)
    if site.grid:
        left, right = (view.holding(on_own_grid(view.tensor)) for view in (left, right))
    if left.tensor.dtype != (np.int8 if site.grid else np.float32):
        raise Unsupported(f"it computes in {left.tensor.dtype}")
    rows, columns = left.shape[-2:-1], right.shape[-1:] if right.rank > 1 else ()
    left, right = left.with_rank(max(left.rank, 2)), right.reshaped((*right.shape, 1)) if right.rank == 1 else right
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    rank = len(batch) + 2
    left, right = left.with_rank(rank), right.with_rank(rank)
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    is_swapped = right.tensor.data is None and right.place(-1) < right.place(-2) and not right.is_in(range(rank))
    tensors = [left.arranged().tensor, right.arranged(swapped if is_swapped else None).tensor]
    shape = (*batch, left.shape[-2], right.shape[-1])
    if rank > MAX_RANK and left.shape[:-2] == right.shape[:-2]:
        tensors = [reshape(tensor, (math.prod(batch), *tensor.shape[-2:])) for tensor in tensors]
        shape = (math.prod(batch), *shape[-2:])
    result = compute("BATCH_MATMUL", tensors, shape, site.grid, adjX=False, adjY=is_swapped)
    return View.plain(reshape(result, (*batch, *rows, *columns)))


CONVERTERS: dict[str, Converter] = {"Conv": _conv, "ConvTranspose": _conv_transpose, "Gemm": _gemm, "MatMul": _matmul}
