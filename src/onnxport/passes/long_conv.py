"""Exact forms of a long or strided Conv, for an NPU whose registers cannot hold its sizes."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, input_of, operand, static_shape, tensor_of
from onnxport.passes.editor import Editor
from onnxport.processing import Array


def fold_strides(conv: ir.Node, axes: Sequence[int], editor: Editor) -> bool:
    """Remove the stride along these spatial axes, counted from 0. False if a size or the weight is not constant.

    The values of each step become channels: a kernel of 400 with a stride of 160 over one channel becomes a kernel of
    3 over 160 channels. A kernel that is no longer than its stride becomes a plain product.
    """
    data = operand(conv)
    tensor = tensor_of(conv.inputs[1])
    shape, result = static_shape(data), static_shape(conv.outputs[0])
    if not axes or tensor is None or shape is None or result is None or editor.opset < 11:
        return False
    weight = tensor.numpy()
    rank = len(shape) - 2
    strides, dilations = attribute(conv, "strides", [1] * rank), attribute(conv, "dilations", [1] * rank)
    pads = _explicit_pads(conv, shape, result, weight.shape)
    for axis in axes:
        at, stride = axis + 2, strides[axis]
        weight = _folded_weight(weight, at, stride, dilations[axis])
        steps = result[at] + weight.shape[at] - 1
        data = _with_length(conv, data, shape, at, pads[axis], steps * stride, editor)
        data, shape = _steps_as_channels(conv, data, shape, at, steps, stride, editor)
        strides[axis] = dilations[axis] = 1
        pads[axis] = pads[rank + axis] = 0
    window = {"kernel_shape": list(weight.shape[2:]), "strides": strides, "dilations": dilations, "pads": pads}
    return editor.replace_op(conv, "Conv", data, weight, input_of(conv, 2), group=attribute(conv, "group", 1), **window)


def _explicit_pads(conv: ir.Node, shape: list[int], result: list[int], weight_shape: Sequence[int]) -> list[int]:
    """Return the Conv's pads, worked out from the shapes if it has `auto_pad`."""
    rank = len(shape) - 2
    mode = attribute(conv, "auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return list(attribute(conv, "pads", [0] * 2 * rank))
    strides, dilations = attribute(conv, "strides", [1] * rank), attribute(conv, "dilations", [1] * rank)
    sizes = zip(shape[2:], result[2:], weight_shape[2:], strides, dilations, strict=True)
    totals = [max((out - 1) * step + (kernel - 1) * gap + 1 - size, 0) for size, out, kernel, step, gap in sizes]
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return smaller + larger if mode == "SAME_UPPER" else larger + smaller


def _folded_weight(weight: Array, at: int, stride: int, dilation: int) -> Array:
    """[out, in, ..., kernel, ...] as [out, in * stride, ..., taps, ...]. Each group's channels stay together."""
    weight = np.moveaxis(weight, at, -1)
    extent = (weight.shape[-1] - 1) * dilation + 1
    taps = math.ceil(extent / stride)
    filled = np.zeros((*weight.shape[:-1], taps * stride), weight.dtype)
    filled[..., :extent:dilation] = weight
    phases = np.moveaxis(filled.reshape(*weight.shape[:-1], taps, stride), -1, 2)  # [out, in, stride, ..., taps]
    return np.ascontiguousarray(np.moveaxis(phases.reshape(len(weight), -1, *phases.shape[3:]), -1, at))


def _with_length(
    conv: ir.Node, data: ir.Value, shape: list[int], at: int, before: int, length: int, editor: Editor
) -> ir.Value:
    """`before` zeros and then the data, cut or filled with zeros to `length`."""
    after = length - before - shape[at]
    if before or after > 0:
        pads = np.zeros((2, len(shape)), np.int64)
        pads[:, at] = before, max(after, 0)
        data = editor.add(conv, "Pad", data, pads.ravel())
    if after < 0:
        data = editor.add(conv, "Slice", data, _integers(0), _integers(length), _integers(at))
    return data


def _steps_as_channels(
    conv: ir.Node, data: ir.Value, shape: list[int], at: int, steps: int, stride: int, editor: Editor
) -> tuple[ir.Value, list[int]]:
    """[N, C, ..., steps * stride, ...] as [N, C * stride, ..., steps, ...], through four axes, which NPUs prefer."""
    earlier, later = math.prod(shape[2:at]), math.prod(shape[at + 1 :])
    folded = [shape[0], shape[1] * stride, *shape[2:at], steps, *shape[at + 1 :]]
    data = editor.add(conv, "Reshape", data, _integers(shape[0] * shape[1], earlier * steps, stride, later))
    data = editor.add(conv, "Transpose", data, perm=[0, 2, 1, 3])
    return editor.add(conv, "Reshape", data, _integers(*folded)), folded


def _integers(*values: int) -> Array:
    return np.array(values, np.int64)


def along_rows(conv: ir.Node, editor: Editor) -> bool:
    """Turn a Conv over [N, C, length] or [N, C, 1, length] into one over [N, C, length, 1]."""
    tensor = tensor_of(conv.inputs[1])
    shape, result = static_shape(operand(conv)), static_shape(conv.outputs[0])
    if tensor is None or shape is None or result is None:
        return False
    weight = tensor.numpy()
    rank = len(shape) - 2
    pads = _explicit_pads(conv, shape, result, weight.shape)
    if math.prod(shape[2:-1]) != 1 or any(pads[: rank - 1] + pads[rank:-1]):
        return False
    window = {name: [attribute(conv, name, [1])[-1], 1] for name in ("strides", "dilations")}
    window |= {"kernel_shape": [weight.shape[-1], 1], "pads": [pads[rank - 1], 0, pads[-1], 0]}
    column = editor.add(conv, "Reshape", operand(conv), _integers(*shape[:2], shape[-1], 1))
    weight = weight.reshape(*weight.shape[:2], -1, 1)
    group = attribute(conv, "group", 1)
    convolved = editor.add(conv, "Conv", column, weight, input_of(conv, 2), group=group, **window)
    return editor.replace_op(conv, "Reshape", convolved, _integers(*result))
