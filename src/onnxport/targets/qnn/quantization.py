"""What Qualcomm's NPU does in an integer build."""

from dataclasses import replace

import onnx_ir as ir

from onnxport.passes.editor import Editor
from onnxport.passes.shapes import infer_shapes
from onnxport.precision import Precision
from onnxport.quantization.placement import place
from onnxport.quantization.qdq import Parameters, write_qdq
from onnxport.quantization.rules import QuantizationRules, Rounding

_W8A8 = QuantizationRules(
    Rounding.EVERY_TENSOR,
    Precision.W8A8,
    activation_type=ir.DataType.UINT8,
    rounds_constants=True,
    keeps_scale=frozenset({"GatherElements", "GatherND", "Resize", "TopK"}),
    channel_multiple=32,
)
_W8A16 = replace(
    _W8A8,
    precision=Precision.W8A16,
    activation_type=ir.DataType.UINT16,
    headroom=2,
    fixed_ranges={"Sigmoid": (0, 1 - 2**-16), "Tanh": (-1, 1 - 2**-15)},
)
RULES = {rules.precision: rules for rules in (_W8A8, _W8A16)}


def uncalibrated_qdq(onnx: ir.Model, precision: Precision) -> ir.Model:
    """Return a QDQ graph in which all tensors have the same range. It shows only whether the float graph builds."""
    onnx, rules = onnx.clone(), RULES[precision]
    Editor(onnx).name_nodes()
    infer_shapes(onnx)
    owners = {str(value.name): str(owner.name) for value, owner in place(onnx.graph, rules).owners.items()}
    return write_qdq(onnx, rules, Parameters(owners, dict.fromkeys(owners, (-1.0, 1.0))))
