"""The rules of OpenVINO's CPU plugin for the quantiser, and a graph with only its weights in 8 bits."""

import numpy as np
import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.passes.editor import Editor
from onnxport.passes.precision.formats import FULL, computes_in_half
from onnxport.passes.precision.half import to_full
from onnxport.precision import Precision
from onnxport.quantization.layers import layers_of, set_input
from onnxport.quantization.qdq import scale_and_zero_point
from onnxport.quantization.rules import QuantizationRules, Rounding

# With all eight bits of the weights, the kernels overflow on processors without VNNI.
RULES = QuantizationRules(
    Rounding.INSIDE_LAYERS,
    activation_type=ir.DataType.UINT8,
    max_weight=64,
    channel_multiple=8,
    wide_format=Precision.FP32,
)


def in_fp32(model: Model) -> Model:
    """Return a copy that computes in fp32, with a name for each node."""
    model = model.clone()
    if computes_in_half(model.onnx):
        to_full(model.onnx)
    Editor(model.onnx).name_nodes()
    return model


def compress_weights(model: Model) -> None:
    """Store the weights of each layer in uint8, with a scale and a zero point for each output channel.

    The CPU plugin knows these three nodes, and keeps the weights of a matrix product small in memory too.
    """
    editor = Editor(model.onnx)
    for layer in layers_of(model.onnx.graph):
        node, weight = layer.node, layer.weight
        if layer.name in model.kept_in_float or not np.isfinite(weight).all():
            continue
        others = tuple(axis for axis in range(weight.ndim) if axis != (layer.output_axis or 0))
        low, high = weight.min(others, keepdims=True, initial=0), weight.max(others, keepdims=True, initial=0)
        scales, zero_points = scale_and_zero_point(low, high, RULES)
        levels = (np.rint(weight / scales) + zero_points).clip(*RULES.levels)
        floats = [editor.add(node, "Cast", each.astype(np.uint8), to=FULL) for each in (levels, zero_points)]
        set_input(node, 1, editor.add(node, "Mul", editor.add(node, "Sub", *floats), scales.astype(np.float32)))
