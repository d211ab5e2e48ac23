"""Arithmetic as the NPU does it best: BatchNormalization, and Adds of two."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, operand, static_shape, tensor_of
from onnxport.passes.editor import Editor, Operand, Rule, attributes_of
from onnxport.passes.simplify.fusing import ARITHMETIC, scale_and_shift
from onnxport.processing import Array

_EPSILON = np.float32(1e-5)


def channels_of(value: ir.Value) -> int | None:
    """The channel count of a tensor that BatchNormalization can take on the NPU."""
    shape = static_shape(value)
    return shape[1] if shape and 2 <= len(shape) <= 4 and value.dtype == ir.DataType.FLOAT else None


def norm_operands(channels: int, scale: Array | float | None, shift: Array | float | None) -> list[Operand]:
    """Parameters with which BatchNormalization gives `x * scale + shift`: the variance makes up for its epsilon."""
    values = (1 if scale is None else scale, 0 if shift is None else shift, 0, 1 - _EPSILON)
    return [np.full(channels, value, np.float32) for value in values]


def _constant_to_norm(node: ir.Node, editor: Editor) -> bool:
    for side in (0, 1):
        x = operand(node, side)
        if not (channels := channels_of(x)):
            continue
        change = scale_and_shift(node, side, len(x.shape or ()), channels)
        if change and all(values is None or np.abs(values).max() < 1e30 for values in change):
            return editor.replace_op(node, "BatchNormalization", x, *norm_operands(channels, *change))
    return False


def _sub_to_add(node: ir.Node, editor: Editor) -> bool:
    subtrahend = operand(node, 1)
    if (constant := array_of(subtrahend)) is not None and constant.dtype.kind == "f":
        return editor.replace_op(node, "Add", node.inputs[0], -constant)
    if tensor_of(subtrahend) is not None or not (channels := channels_of(subtrahend)):
        return False
    negated = editor.add(node, "BatchNormalization", subtrahend, *norm_operands(channels, -1, 0))
    return editor.replace_op(node, "Add", node.inputs[0], negated)


def _sum_to_adds(node: ir.Node, editor: Editor) -> bool:
    if len(node.inputs) < 2:
        return False
    total = node.inputs[0]
    for value in node.inputs[1:-1]:
        total = editor.add(node, "Add", total, value)
    return editor.replace_op(node, "Add", total, node.inputs[-1])


def _transpose_weight(node: ir.Node, editor: Editor) -> bool:
    if not attribute(node, "transB", 0) or (weight := tensor_of(node.inputs[1])) is None:
        return False
    turned = ir.LazyTensor(
        lambda: ir.Tensor(np.ascontiguousarray(weight.numpy().T)), weight.dtype, ir.Shape(weight.shape.numpy()[::-1])
    )
    others = attributes_of(node, without=["transB"])
    return editor.replace_op(node, "Gemm", node.inputs[0], turned, *node.inputs[2:], **others)


RULES = (
    Rule("constants-to-batch-norm", ARITHMETIC, _constant_to_norm, "made {} into BatchNormalization"),
    Rule("sub-to-add", ("Sub",), _sub_to_add, "made {} into Add"),
    Rule("sum-to-adds", ("Sum",), _sum_to_adds, "made {} into Adds"),
    Rule("transpose-gemm-weights", ("Gemm",), _transpose_weight, "transposed {}"),
)
