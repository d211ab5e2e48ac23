"""Counting a graph's multiply-accumulates."""

import math

import onnx_ir as ir

from onnxport.passes.constants import attribute, static_shape
from onnxport.passes.graph import is_op
from onnxport.passes.shapes import infer_shapes

_RECURRENT = ("LSTM", "GRU", "RNN")


def count_macs(model: ir.Model) -> int:
    """Count the multiply-accumulates of convolutions, matrix products and recurrent layers, at fixed sizes."""
    model = model.clone()
    infer_shapes(model)
    return sum(
        macs_of(node) for node in model.graph if is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul", *_RECURRENT)
    )


def macs_of(node: ir.Node) -> int:
    """Count those of one such node, whose shapes are inferred."""
    data, weight, result = (static_shape(value) or [0] for value in (*node.inputs[:2], node.outputs[0]))
    if is_op(node, *_RECURRENT):
        return math.prod(data[:2]) * (math.prod(weight) + math.prod(static_shape(node.inputs[2]) or [0]))
    if is_op(node, "Conv", "ConvTranspose"):
        return math.prod(result if is_op(node, "Conv") else data) * math.prod(weight[1:])
    return math.prod(result) * data[0 if attribute(node, "transA") else -1]
