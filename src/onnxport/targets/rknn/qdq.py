"""The rules of Rockchip's NPUs for the quantiser, and what the toolkit needs in order to keep a QDQ graph as it is."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import operand, tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op
from onnxport.precision import Precision
from onnxport.quantization.layers import set_input
from onnxport.quantization.rules import QuantizationRules, Rounding
from onnxport.targets.rknn.chips import FP16_CHIPS

# Without a pair before its SiLU or LeakyRelu, a Conv silently becomes fp16. The simulator does not round there, and a
# board may, so the quantiser counts on rounding. A Resize that changes the scale makes its neighbours fp16.
# With pairs inside it, a Gelu leaves its Erf on the CPU, and a layer normalisation crashes the toolkit.
_RULES = QuantizationRules(
    Rounding.EVERY_TENSOR,
    max_weight=126,
    single_kernels=frozenset({"SiLU", "HardSwish", "Gelu", "LayerNorm"}),
    separate_readers=True,
    keeps_scale=frozenset({"Resize"}),
    channel_multiple=16,
    channels_at_once=32,
    price_of_layers=0.2,
    price_in_a_mix=0.5,
)
_HARMFUL_RULES = (
    "fuse_concat_conv",
    "convert_large_stride_conv_to_two_conv",
    "fuse_exmatmul_add_mul_exsoftmax13_exmatmul_to_sdpa",
)
"""The toolkit's rewrites that lose the scales of a QDQ graph. Its convolutions then become fp16, or it crashes."""


def rules_for(chip: str) -> QuantizationRules:
    return replace(_RULES, wide_format=Precision.FP16 if chip in FP16_CHIPS else None)


def harmful_rules(qdq: ir.Model) -> list[str]:
    """Return the toolkit's rewrites that this QDQ graph must be built without."""
    # This one would make two convolutions again of a gate and its copy, at twice the cycles.
    has_halves = any(is_op(node, "Slice") and _follows_a_conv(node) for node in qdq.graph)
    return [*_HARMFUL_RULES, *(["seperate_conv_split"] if has_halves else [])]


def optimization_level(qdq: ir.Model) -> int | None:
    """Return the toolkit's level for this QDQ graph, where the default is not right.

    At its default level, the toolkit changes the scales around a Softmax, and attention is then off by 40%.
    """
    return 2 if any(is_op(node, "Softmax") for node in qdq.graph) else None


def _follows_a_conv(node: ir.Node) -> bool:
    source = operand(node).producer()
    if source and is_op(source, "QuantizeLinear", "DequantizeLinear"):
        return _follows_a_conv(source)
    return is_op(source, "Conv")


def avoid_zero_points_of_zero(onnx: ir.Model) -> None:
    """Move each int8 zero point of 0 to 1, together with the weights that it belongs to.

    The toolkit takes a zero point of 0 for a symmetric range, and rounds again on a grid that is 128/127 as coarse.
    """
    editor = Editor(onnx)
    for node in editor.nodes("QuantizeLinear", "DequantizeLinear"):
        zero_point = tensor_of(node.inputs[2])
        if zero_point is None or zero_point.dtype != ir.DataType.INT8 or zero_point.numpy().any():
            continue
        set_input(node, 2, editor.constant(node, np.ones_like(zero_point.numpy())))
        if (levels := tensor_of(node.inputs[0])) is not None:
            set_input(node, 0, editor.constant(node, levels.numpy() + np.int8(1)))
