"""What Qualcomm's NPU does in an integer build, and the way around its faulty SiLU."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, operand
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op
from onnxport.passes.shapes import infer_shapes
from onnxport.precision import Precision
from onnxport.quantization.placement import place
from onnxport.quantization.qdq import Parameters, scale_and_zero_point, write_qdq
from onnxport.quantization.rules import QuantizationRules, Rounding

_W8A8 = QuantizationRules(
    Rounding.EVERY_TENSOR,
    Precision.W8A8,
    activation_type=ir.DataType.UINT8,
    rounds_constants=True,
    channel_multiple=32,
)
_W8A16 = replace(
    _W8A8,
    precision=Precision.W8A16,
    activation_type=ir.DataType.UINT16,
    fixed_ranges={"Sigmoid": (0, 1 - 2**-16), "Tanh": (-1, 1 - 2**-15)},
)
RULES = {rules.precision: rules for rules in (_W8A8, _W8A16)}

_SATURATED = 12
"""Further from 0 than this, a sigmoid is constant in 16 bits."""
_OTHER_GRID = 1.01


def prevent_silu_fusion(qdq: ir.Model) -> None:
    """In a graph of 16 bits, give each Sigmoid before a Mul an input with a scale of its own.

    The compiler otherwise makes one operator of x * sigmoid(x), which is wrong for some heights, such as 9 to 12 and 17.
    """
    editor = Editor(qdq)
    for sigmoid in editor.nodes("Sigmoid"):
        source = operand(sigmoid).producer()
        if source is None or not is_op(source, "DequantizeLinear") or not _feeds_a_product(sigmoid):
            continue
        scale, zero_point = (array_of(value) for value in source.inputs[1:])
        if scale is None or zero_point is None or zero_point.dtype != np.uint16:
            continue
        limits = (np.array(_W8A16.levels) - int(zero_point)) * float(scale)
        scale, zero_point = scale_and_zero_point(*_OTHER_GRID * limits.clip(-_SATURATED, _SATURATED), _W8A16)
        grid = (scale.astype(np.float32), zero_point.astype(np.uint16))
        integers = editor.add(sigmoid, "QuantizeLinear", operand(sigmoid), *grid)
        sigmoid.replace_input_with(0, editor.add(sigmoid, "DequantizeLinear", integers, *grid))


def _feeds_a_product(node: ir.Node) -> bool:
    return any(
        is_op(reader, "Mul") or (is_op(reader, "QuantizeLinear", "DequantizeLinear") and _feeds_a_product(reader))
        for reader in node.successors()
    )


def uncalibrated_qdq(onnx: ir.Model, precision: Precision) -> ir.Model:
    """Return a QDQ graph in which all tensors have the same range. It shows only whether the float graph builds."""
    onnx, rules = onnx.clone(), RULES[precision]
    Editor(onnx).name_nodes()
    infer_shapes(onnx)
    owners = {str(value.name): str(owner.name) for value, owner in place(onnx.graph, rules).owners.items()}
    return write_qdq(onnx, rules, Parameters(owners, dict.fromkeys(owners, (-1.0, 1.0))))
