"""Folding `layer(x) * scale + shift`, with one scale and shift per channel, into the layer's own weights."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, operand, rank_of, tensor_of
from onnxport.passes.editor import Editor, Operand, attributes_of
from onnxport.processing import Array

LAYERS = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization")
_MAX_COPIED_BYTES = 1 << 20
_MAX_SCALE = 1e12


@dataclass(frozen=True)
class Layer:
    """A node with constant weights, into which a scale and a shift for each channel can be folded."""

    node: ir.Node
    weight: ir.TensorProtocol
    bias: Array
    rank: int
    channels: int


def is_inference_norm(node: ir.Node) -> bool:
    """Whether a BatchNormalization uses its stored statistics, with one value for each channel."""
    training = attribute(node, "training_mode", 0) or any(value.name for value in node.outputs[1:])
    return not training and attribute(node, "spatial", 1) == 1


def as_layer(node: ir.Node | None) -> Layer | None:
    """Return the node as a `Layer`, or None if nothing can be folded into it.

    Half precision is left alone: folding there changes the rounding by more than it should.
    """
    if node is None or (weight := tensor_of(input_of(node, 1))) is None:
        return None
    bias = np.zeros(1) if input_of(node, 2) is None else array_of(node.inputs[2])
    if bias is None or weight.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return None
    shape = weight.shape.numpy()
    rank: int | None = len(shape)
    if node.op_type == "Gemm":
        channels = shape[0] if attribute(node, "transB", 0) else shape[1]
        bias = bias * np.float64(attribute(node, "beta", 1))
    elif node.op_type == "ConvTranspose":
        channels = shape[1] * attribute(node, "group", 1)
    else:
        channels = shape[0]
    if node.op_type == "BatchNormalization":
        rank = rank_of(node.inputs[0]) if is_inference_norm(node) and operand(node).dtype == weight.dtype else None
    return None if rank is None else Layer(node, weight, bias, rank, channels)


def absorb(layer: Layer, last: ir.Node, scale: Array | None, shift: Array | None, editor: Editor) -> bool:
    """Fold `layer(x) * scale + shift` into the layer's weights. `last`, its only reader, becomes the new layer."""
    node, dtype = layer.node, layer.weight.dtype.numpy()
    weight: Operand = node.inputs[1]
    bias = layer.bias.astype(np.float64)
    if scale is not None:
        shared = len(operand(node, 1).uses()) > 1 and layer.weight.nbytes > _MAX_COPIED_BYTES
        if shared or not np.all(np.abs(scale) < _MAX_SCALE):
            return False
        weight = _scaled(layer, scale)
        bias = bias * scale
    if shift is not None:
        bias = bias + shift
    if not np.all(np.abs(bias) < np.finfo(dtype).max):
        return False
    has_bias = shift is not None or input_of(node, 2) is not None
    inputs = (node.inputs[0], weight, bias.astype(dtype) if has_bias else None, *node.inputs[3:])
    last.name = node.name
    last.resize_outputs(1)
    return editor.replace_op(last, node.op_type, *inputs, **attributes_of(node, without=["beta"]))


def _scaled(layer: Layer, scale: Array) -> Operand:
    """Return the layer's weight times `scale`. Large weights are scaled only when they are written."""
    weight, shape = layer.weight, layer.weight.shape.numpy()
    grouped = shape
    factors = scale.reshape(-1, *[1] * (len(shape) - 1))
    if layer.node.op_type == "Gemm" and not attribute(layer.node, "transB", 0):
        factors = scale
    elif layer.node.op_type == "ConvTranspose":  # [groups x inputs, outputs of one group, kernel...]
        groups = attribute(layer.node, "group", 1)
        grouped = (groups, shape[0] // groups, shape[1], -1)
        factors = scale.reshape(groups, 1, shape[1], 1)

    def compute() -> ir.TensorProtocol:
        values = weight.numpy()
        return ir.Tensor((values.reshape(grouped) * factors.astype(values.dtype)).reshape(shape))

    return compute() if weight.size <= 4096 else ir.LazyTensor(compute, weight.dtype, ir.Shape(shape))
