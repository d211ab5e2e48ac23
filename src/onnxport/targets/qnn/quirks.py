"""Rewrites around what the NPU computes badly or refuses. Each is for one kind of number format."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, input_of, operand
from onnxport.passes.editor import Editor, Rule, sole_producer
from onnxport.passes.graph import is_op
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.quantization.qdq import scale_and_zero_point
from onnxport.targets.qnn.quantization import RULES

Grid = tuple[Array, Array]
"""The scale and the zero point of a tensor."""

_SATURATED = 12
"""Further from 0 than this, a sigmoid is constant in 16 bits."""
_WIDER = 1.01


def _silu_as_tanh(product: ir.Node, editor: Editor) -> bool:
    """Write x * sigmoid(x) as h + h * tanh(h), with h = x / 2.

    The NPU's Sigmoid in fp16 is off by up to 8e-4, and always the same way for the same input. So its errors add up in
    the next convolution, where those of rounding cancel. Its Tanh is as exact as fp16 allows.
    """
    for index in (0, 1):
        sigmoid, x = sole_producer(product, index, "Sigmoid"), operand(product, 1 - index)
        if sigmoid and operand(sigmoid) is x and x.dtype:
            half = editor.add(product, "Mul", x, np.array(0.5, x.dtype.numpy()))
            gated = editor.add(product, "Mul", half, editor.add(product, "Tanh", half))
            return editor.replace_op(product, "Add", gated, half)
    return False


def _prevent_silu_fusion(sigmoid: ir.Node, editor: Editor) -> bool:
    """In 16 bits, give a Sigmoid before a Mul an input with a scale of its own.

    The compiler otherwise fuses x * sigmoid(x) into an operator that is wrong at heights such as 9 to 12, and 17.
    """
    grid = _grid_of(operand(sigmoid).producer())
    if grid is None or grid[1].dtype != np.uint16 or not _feeds_a_product(sigmoid):
        return False
    rules = RULES[Precision.W8A16]
    limits = (np.array(rules.levels) - int(grid[1])) * float(grid[0])
    low, high = _WIDER * limits.clip(-_SATURATED, _SATURATED)
    scale, zero_point = scale_and_zero_point(low, high, rules)
    grid = (scale.astype(np.float32), zero_point.astype(np.uint16))
    sigmoid.replace_input_with(0, _rounded(operand(sigmoid), grid, sigmoid, editor))
    return True


def _feeds_a_product(node: ir.Node) -> bool:
    return any(is_op(reader, "Mul") or (_grid_of(reader) and _feeds_a_product(reader)) for reader in node.successors())


def _clip_on_integers(node: ir.Node, editor: Editor) -> bool:
    """Leave a Relu or a Clip to the QuantizeLinear after it, with a Max or a Min for a bound that this does not reach.

    The provider refuses a layer whose activation function cuts more than that rounding does. It also ignores the lower
    bound of a Clip on integers.
    """
    readers = node.successors()
    grid = _grid_of(readers[0]) if len(readers) == 1 else None
    bounds = _bounds_of(node)
    if grid is None or bounds is None:
        return False
    scale, zero_point = grid
    integers = np.iinfo(zero_point.dtype)
    levels = (np.rint(np.array(bounds) / scale) + zero_point).clip(integers.min, integers.max)
    value = operand(node)
    for op_type, level, end in zip(("Max", "Min"), levels, (integers.min, integers.max), strict=True):
        if level != end:
            bound = editor.add(node, "DequantizeLinear", np.array(level, zero_point.dtype), *grid)
            rounded = value if _grid_of(value.producer()) else _rounded(value, grid, node, editor)
            value = editor.add(node, op_type, rounded, bound)
    return editor.bypass(node, value)


def _bounds_of(node: ir.Node) -> list[float] | None:
    """Return the limits of a Relu or a Clip, or None if they are computed at run time."""
    bounds = [0 if is_op(node, "Relu") else -np.inf, np.inf]
    for index in (0, 1):
        if (value := input_of(node, index + 1)) is not None:
            if (array := array_of(value, 1)) is None:
                return None
            bounds[index] = array.item()
    return bounds


def _grid_of(node: ir.Node | None) -> Grid | None:
    """Return the grid of a QuantizeLinear or a DequantizeLinear that has one scale. None for any other node."""
    if node is None or not is_op(node, "QuantizeLinear", "DequantizeLinear"):
        return None
    scale, zero_point = (array_of(input_of(node, index), 1) for index in (1, 2))
    return None if scale is None or zero_point is None else (scale, zero_point)


def _rounded(value: ir.Value, grid: Grid, before: ir.Node, editor: Editor) -> ir.Value:
    return editor.add(before, "DequantizeLinear", editor.add(before, "QuantizeLinear", value, *grid), *grid)


SILU_AS_TANH = Rule("silu-as-tanh", ("Mul",), _silu_as_tanh, "wrote {} SiLU with Tanh, which is more exact on the NPU")
QDQ_RULES = (
    Rule("clip-on-integers", ("Relu", "Clip"), _clip_on_integers, "made {} Relu or Clip part of the rounding"),
    Rule("unfuse-silu", ("Sigmoid",), _prevent_silu_fusion, "kept {} Sigmoid apart from the Mul after it"),
)
