"""Operators that an older opset lacks, written out in the ones that it has."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, input_of, operand
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_used
from onnxport.passes.opset.schemas import NotConvertible, known_rank
from onnxport.processing import Array


def _dtype(value: ir.Value) -> ir.DataType:
    if value.dtype is None:
        raise NotConvertible(f"the type of {value.name!r} is unknown")
    return value.dtype


def number(value: float, like: ir.Value) -> Array:
    """Return a scalar that has the type of the tensor `like`."""
    return np.array(value, _dtype(like).numpy())


def _hard_swish(node: ir.Node, editor: Editor) -> bool:
    x = operand(node)
    return editor.replace_op(node, "Mul", x, editor.add(node, "HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _swish(node: ir.Node, editor: Editor) -> bool:
    x = operand(node)
    alpha = attribute(node, "alpha", 1.0)
    scaled = x if alpha == 1 else editor.add(node, "Mul", x, number(alpha, x))
    return editor.replace_op(node, "Mul", x, editor.add(node, "Sigmoid", scaled))


def _mish(node: ir.Node, editor: Editor) -> bool:
    x = operand(node)
    return editor.replace_op(node, "Mul", x, editor.add(node, "Tanh", editor.add(node, "Softplus", x)))


def _gelu(node: ir.Node, editor: Editor) -> bool:
    x = operand(node)
    if attribute(node, "approximate", "none") == "tanh":
        cube = editor.add(node, "Mul", editor.add(node, "Mul", x, x), x)
        inner = editor.add(node, "Add", x, editor.add(node, "Mul", cube, number(0.044715, x)))
        curve = editor.add(node, "Tanh", editor.add(node, "Mul", inner, number(math.sqrt(2 / math.pi), x)))
    else:
        curve = editor.add(node, "Erf", editor.add(node, "Div", x, number(math.sqrt(2), x)))
    doubled = editor.add(node, "Mul", x, editor.add(node, "Add", curve, number(1, x)))
    return editor.replace_op(node, "Mul", doubled, number(0.5, x))


def _layer_norm(node: ir.Node, editor: Editor) -> bool:
    """Write out LayerNormalization or RMSNormalization.

    The mean is taken off before squaring, which onnx's own expansion omits.
    """
    x = operand(node)
    axis = attribute(node, "axis", -1)
    axes = list(range(axis, 0) if axis < 0 else range(axis, known_rank(x)))
    dtype = _dtype(x)
    wide = ir.DataType.FLOAT if dtype.bitwidth < 32 else dtype
    if any(map(is_used, node.outputs[1:])):
        raise NotConvertible("its mean or deviation is used")

    def mean(value: ir.Value) -> ir.Value:
        inputs, attributes = editor.with_axes("ReduceMean", value, axes)
        return editor.add(node, "ReduceMean", *inputs, **attributes)

    centred = x if wide == dtype else editor.add(node, "Cast", x, to=wide)
    if node.op_type == "LayerNormalization":
        centred = editor.add(node, "Sub", centred, mean(centred))
    variance = mean(editor.add(node, "Pow", centred, np.array(2, wide.numpy())))
    guarded = editor.add(node, "Add", variance, np.array(attribute(node, "epsilon", 1e-5), wide.numpy()))
    unit = editor.add(node, "Div", centred, editor.add(node, "Sqrt", guarded))
    unit = unit if wide == dtype else editor.add(node, "Cast", unit, to=dtype)
    node.resize_outputs(1)
    if (bias := input_of(node, 2)) is None:
        return editor.replace_op(node, "Mul", unit, node.inputs[1])
    return editor.replace_op(node, "Add", editor.add(node, "Mul", unit, node.inputs[1]), bias)


def _or_equal(node: ir.Node, editor: Editor) -> bool:
    strict = editor.add(node, node.op_type.removesuffix("OrEqual"), *node.inputs)
    return editor.replace_op(node, "Or", strict, editor.add(node, "Equal", *node.inputs))


def _cast_like(node: ir.Node, editor: Editor) -> bool:
    return editor.replace_op(node, "Cast", node.inputs[0], to=_dtype(operand(node, 1)))


DECOMPOSITIONS: dict[str, Callable[[ir.Node, Editor], bool]] = {
    "HardSwish": _hard_swish,
    "Swish": _swish,
    "Mish": _mish,
    "Gelu": _gelu,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _layer_norm,
    "GreaterOrEqual": _or_equal,
    "LessOrEqual": _or_equal,
    "CastLike": _cast_like,
}
