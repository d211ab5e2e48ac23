"""Exact rewrites that steer round bugs in the toolkit."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, operand, static_shape
from onnxport.passes.editor import Editor, Rule, attributes_of
from onnxport.passes.graph import is_op
from onnxport.passes.long_conv import along_rows, fold_strides
from onnxport.passes.simplify.fusing import pad_amounts, pads_with_zeros

_MAX_STRIDE = 7
_MAX_WIDTH = 8192
_MAX_WHOLE_KERNEL = 16
_MAX_RESIZE_FACTOR = 8


def _is_sliced_too_wide(conv: ir.Node) -> bool:
    """Whether the toolkit would cut the Conv's input into slices that are too wide.

    The toolkit cuts a long kernel into slices of the input, and the register for a slice's width has 13 bits.
    """
    shape, weight = static_shape(operand(conv)), static_shape(operand(conv, 1))
    return bool(shape and weight and shape[-1] > _MAX_WIDTH and weight[-1] > _MAX_WHOLE_KERNEL)


def _stride_as_reshape(conv: ir.Node, editor: Editor) -> bool:
    """Turn a stride that is too large into a reshape of the input.

    The register for a stride has 3 bits. The toolkit gets round that for a picture's patches, but not always.
    """
    strides, weight = attribute(conv, "strides", []), static_shape(operand(conv, 1)) or []
    if len(strides) == 2 and weight[2:] == strides and min(strides) > 1:
        return False
    limits = [_MAX_STRIDE] * len(strides)
    if strides and _is_sliced_too_wide(conv):
        limits[-1] = 1
    return fold_strides(conv, [axis for axis, stride in enumerate(strides) if stride > limits[axis]], editor)


def _long_conv_along_rows(conv: ir.Node, editor: Editor) -> bool:
    return _is_sliced_too_wide(conv) and along_rows(conv, editor)


def _repeat_in_steps(resize: ir.Node, editor: Editor) -> bool:
    """Split a nearest Resize of the last axis into several with smaller factors.

    A pillar encoder repeats each column once for each point, and the NPU's Resize is for factors up to 8.
    """
    before, after = static_shape(operand(resize)), static_shape(resize.outputs[0])
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if attribute(resize, "mode", "nearest") != "nearest" or any(attribute(resize, key) != modes[key] for key in modes):
        return False
    if not before or not after or not all(before + after) or before[:-1] != after[:-1] or after[-1] % before[-1]:
        return False
    left, factors = after[-1] // before[-1], []
    if (scales := array_of(input_of(resize, 2))) is None or scales.tolist() != [1] * (len(before) - 1) + [left]:
        return False
    while factor := next((each for each in range(_MAX_RESIZE_FACTOR, 1, -1) if left % each == 0), None):
        left //= factor
        factors.append(factor)
    if left > 1 or len(factors) < 2:
        return False
    data = operand(resize)
    for factor in factors:
        step = np.array([*scales[:-1], factor], np.float32)
        data = editor.add(resize, "Resize", data, np.array([], np.float32), step, **modes)
    return editor.replace_with_producer(resize, data)


def _square_as_power(node: ir.Node, editor: Editor) -> bool:
    """Write the square of a matrix product as Pow.

    Toolkit 2.5.0 fuses a Mul into the MatMul before it, and never returns if both factors are that MatMul.
    """
    base = operand(node)
    if base is not node.inputs[1] or not is_op(base.producer(), "MatMul", "Gemm"):
        return False
    return editor.replace_op(node, "Pow", base, np.array(2, (base.dtype or ir.DataType.FLOAT).numpy()))


def _pad_into_pool(pool: ir.Node, editor: Editor) -> bool:
    """Fold a Pad into the AveragePool after it.

    The toolkit's own rule for this raises an error, and without it the Pad is a layer of its own.
    """
    pad, kernel = operand(pool).producer(), attribute(pool, "kernel_shape")
    if pad is None or not is_op(pad, "Pad") or not pads_with_zeros(pad):
        return False
    rank, own = len(kernel) + 2, attribute(pool, "pads", [0] * 2 * len(kernel))
    amounts = pad_amounts(pad, rank)
    if amounts is None or min(amounts) < 0 or any(amounts[:2] + amounts[rank : rank + 2]):
        return False
    total = [a + b for a, b in zip(amounts[2:rank] + amounts[rank + 2 :], own, strict=True)]
    if (
        attribute(pool, "auto_pad", "NOTSET") not in ("NOTSET", "VALID")
        or attribute(pool, "ceil_mode")
        or (any(own) and not attribute(pool, "count_include_pad"))
        or any(amount >= size for amount, size in zip(total, kernel * 2, strict=True))
    ):
        return False
    others = attributes_of(pool, without=["pads", "auto_pad", "count_include_pad"])
    return editor.replace_op(pool, "AveragePool", pad.inputs[0], pads=total, count_include_pad=1, **others)


def _plain_recurrent(node: ir.Node, editor: Editor) -> bool:
    """Drop the default `layout` of a recurrent layer, and name its omitted outputs.

    The toolkit fails on the `layout` that torch writes although it is the default, and on an omitted output.
    """
    omitted = [value for value in node.outputs if not value.name]
    for value in omitted:
        value.name = editor.name(f"{node.name or node.op_type}_unused")
    if has_layout := attribute(node, "layout") == 0:
        del node.attributes["layout"]
    return has_layout or bool(omitted)


def _integer_times_zero(node: ir.Node, editor: Editor) -> bool:
    """Replace the product of an integer and zero with a constant.

    Export scripts keep an input in the graph this way. The toolkit sees through it, and drops that input silently.
    """
    factors, shape = [array_of(value) for value in node.inputs], static_shape(node.outputs[0])
    zero = next((each for each in factors if each is not None and each.dtype.kind in "iu" and not each.any()), None)
    if zero is None or shape is None:
        return False
    return editor.bypass(node, editor.constant(node, np.zeros(shape, zero.dtype)))


INTEGER_TIMES_ZERO = Rule("times-zero", ("Mul",), _integer_times_zero, "made {} product(s) with 0 into constants")
QUIRKS = (
    Rule("stride-as-reshape", ("Conv",), _stride_as_reshape, "turned the stride of {} Conv into a reshape"),
    Rule("conv-along-rows", ("Conv",), _long_conv_along_rows, "{} long Conv now run(s) along the rows"),
    Rule("repeat-in-steps", ("Resize",), _repeat_in_steps, "split {} Resize into smaller factors"),
    Rule("square-as-power", ("Mul",), _square_as_power, "{} squared matrix product(s) now use Pow"),
    Rule("pad-into-pool", ("AveragePool",), _pad_into_pool, "folded {} Pad into AveragePool"),
    Rule("plain-recurrent", ("LSTM", "GRU", "RNN"), _plain_recurrent, "wrote {} recurrent layer(s) in the plain form"),
)
