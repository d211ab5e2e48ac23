"""Arithmetic and activations as the NPU does them best: BatchNormalization, Adds of two, and a Clip from zero."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, operand, static_shape, tensor_of
from onnxport.passes.editor import Editor, Operand, Rule, attributes_of
from onnxport.passes.opset.decompose import DECOMPOSITIONS
from onnxport.passes.simplify.fusing import ARITHMETIC, scale_and_shift
from onnxport.processing import Array
from onnxport.targets.kneron.chips import Chip

_EPSILON = np.float32(1e-5)
_MAX_SHIFT = 16
"""Moving the values by more would cost small ones their digits."""


def channels_of(value: ir.Value) -> int | None:
    """Return the channel count of a tensor, or None if the NPU's BatchNormalization cannot take it."""
    shape = static_shape(value)
    return shape[1] if shape and 2 <= len(shape) <= 4 and value.dtype == ir.DataType.FLOAT else None


def norm_operands(channels: int, scale: Array | float | None, shift: Array | float | None) -> list[Operand]:
    """Return the parameters with which BatchNormalization gives `x * scale + shift`.

    The variance makes up for its epsilon.
    """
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


def _hard_sigmoid(node: ir.Node, editor: Editor) -> bool:
    if not (channels := channels_of(operand(node))):
        return False
    line = norm_operands(channels, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5))
    scaled = editor.add(node, "BatchNormalization", node.inputs[0], *line)
    return editor.replace_op(node, "Clip", scaled, np.array(0, np.float32), np.array(1, np.float32))


def _clip_from_zero(node: ir.Node, editor: Editor) -> bool:
    """Shift the values before and after a Clip, so that its lower bound is zero."""
    low, high = array_of(input_of(node, 1)), array_of(input_of(node, 2))
    channels = channels_of(operand(node))
    if not channels or low is None or high is None or not 0 < abs(low) <= _MAX_SHIFT or high <= low:
        return False
    moved = editor.add(node, "BatchNormalization", node.inputs[0], *norm_operands(channels, 1, -low))
    clipped = editor.add(node, "Clip", moved, np.array(0, np.float32), np.asarray(high - low))
    return editor.replace_op(node, "BatchNormalization", clipped, *norm_operands(channels, 1, low))


def activation_rules(chip: Chip) -> list[Rule]:
    """Return the rules that build the activations which the chip lacks, from BatchNormalization and Clip."""
    found = [Rule("write-out-hard-swish", ("HardSwish",), DECOMPOSITIONS["HardSwish"], "wrote out {}")]
    if "HardSigmoid" not in chip.operators:
        found.append(Rule("hard-sigmoid-to-clip", ("HardSigmoid",), _hard_sigmoid, "made {} into Clip"))
    return [*found, Rule("clip-from-zero", ("Clip",), _clip_from_zero, "moved {} to start at zero")]
