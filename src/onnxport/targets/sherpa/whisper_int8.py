"""Whisper with 8-bit weights. Its activations have outliers, and rounding them to 8 bits changes one word in 15.

So the encoder, which runs once, computes in floats. The decoder would then convert all its weights for every token.
"""

import numpy as np
import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.passes.constants import operand, tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.precision.integer import quantize_products

_FLOAT = ir.DataType.FLOAT


def quantize_whisper(model: Model, *, weights_only: bool) -> None:
    quantize_products(model.graphs["encoder"], weights_only=True)
    _quantize_with_tied_table(model.graphs["decoder"], weights_only=weights_only)
    _add_remainders(model.graphs["decoder"])


def _add_remainders(model: ir.Model) -> None:
    """Each integer product is done again on what rounding took from its input, which makes 16 bits of the two."""
    editor, remainders = Editor(model), dict[ir.Node, tuple[ir.Value, ...]]()
    for product in editor.nodes("MatMulInteger"):
        (cast,) = product.outputs[0].consumers()
        (scaled,) = cast.outputs[0].consumers()
        rounding, factor = operand(product).producer(), operand(scaled, 1).producer()
        assert rounding is not None
        assert factor is not None
        if rounding not in remainders:
            lost = editor.add(
                scaled, "Sub", operand(rounding), editor.add(scaled, "DequantizeLinear", *rounding.outputs)
            )
            outputs = [ir.Value(name=editor.name(f"{lost.name}_{part}")) for part in ("quantized", "scale", "zero")]
            scaled.prepend(ir.node("DynamicQuantizeLinear", [lost], outputs=outputs, name=outputs[0].name))
            remainders[rounding] = tuple(outputs)
        values, scale, zero = remainders[rounding]
        again = editor.add(scaled, "MatMulInteger", values, operand(product, 1), zero, operand(product, 3))
        factors = editor.add(scaled, "Cast", again, to=_FLOAT), editor.add(scaled, "Mul", scale, operand(factor, 1))
        editor.replace_op(scaled, "Add", editor.add(scaled, "Mul", *scaled.inputs), editor.add(scaled, "Mul", *factors))


def _quantize_with_tied_table(model: ir.Model, *, weights_only: bool) -> None:
    """The table of tokens is also the output layer, and half of a small model. The lookup reads that layer's copy."""
    ties = [
        (lookup, use.node)
        for lookup in Editor(model).nodes("Gather")
        if tensor_of(lookup.inputs[0]) is not None
        for use in operand(lookup).uses()
        if use.node.op_type == "Gemm"
    ]
    quantize_products(model, weights_only=weights_only)
    editor = Editor(model)
    for lookup, product in ties:
        if not (found := _levels_and_scales(product)):
            continue
        (levels, scales), tokens = found, operand(lookup, 1)
        columns = editor.add(lookup, "Cast", editor.add(lookup, "Gather", levels, tokens, axis=1), to=_FLOAT)
        rows = editor.add(
            lookup, "Sub", editor.add(lookup, "Transpose", columns, perm=[1, 2, 0]), np.array(128, np.float32)
        )
        scale = editor.add(lookup, "Unsqueeze", editor.add(lookup, "Gather", scales, tokens), np.array([2]))
        editor.replace_op(lookup, "Mul", rows, scale)


def _levels_and_scales(product: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The weight as [inputs, outputs] with 128 for zero, and a scale for each output. None if it stayed as it was."""
    first, second = (operand(product, index).producer() for index in range(2))
    if first is None or second is None:
        return None
    if second.op_type == "DequantizeLinear":
        return operand(second, 0), operand(second, 1)
    integer_product = operand(first).producer()
    assert integer_product is not None
    return operand(integer_product, 1), operand(second, 1)
