"""Rules that fold a node into the layer beside it: BatchNormalization, per-channel arithmetic, a bias and padding."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import (
    array_of,
    attribute,
    input_of,
    integers,
    operand,
    per_channel,
    rank_of,
    same_size,
    tensor_of,
)
from onnxport.passes.editor import Editor, Operand, Rule, attributes_of, sole_producer
from onnxport.passes.graph import is_op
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


def _fuse_batch_norm(node: ir.Node, editor: Editor) -> bool:
    """Fold a BatchNormalization into the Conv, ConvTranspose, Gemm or BatchNormalization that only it reads."""
    layer = as_layer(sole_producer(node, 0, *LAYERS))
    if layer is None or not is_inference_norm(node):
        return False
    found = [array for value in node.inputs[1:] if (array := array_of(value)) is not None]
    if [array.shape for array in found] != [(layer.channels,)] * 4:
        return False
    gain, bias, mean, variance = (array.astype(np.float64) for array in found)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return absorb(layer, node, scale, bias - mean * scale, editor)


FUSE_BATCH_NORM = Rule("fuse-batch-norm", ("BatchNormalization",), _fuse_batch_norm, "folded {} into the layer before")


ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def scale_and_shift(node: ir.Node, side: int, rank: int, channels: int) -> tuple[Array | None, Array | None] | None:
    """What the node multiplies input number `side` by and then adds, if that is all that it does."""
    constant = array_of(node.inputs[1 - side])
    values = None if constant is None else per_channel(constant, rank, channels)
    if values is None or not np.isfinite(values).all():
        return None
    if node.op_type == "Div":
        return (1 / values, None) if side == 0 and values.all() else None
    if node.op_type == "Sub":
        return (None, -values) if side == 0 else (-np.ones(channels), values)
    return (values, None) if node.op_type == "Mul" else (None, values)


def _fuse_scale_shift(node: ir.Node, editor: Editor) -> bool:
    """Fold arithmetic with one constant per channel into the layer that only it reads."""
    for side in (0, 1):
        layer = as_layer(sole_producer(node, side, *LAYERS))
        if layer and (change := scale_and_shift(node, side, layer.rank, layer.channels)):
            return absorb(layer, node, *change, editor)
    return False


FUSE_SCALE_SHIFT = Rule(
    "fuse-scale-shift", ARITHMETIC, _fuse_scale_shift, "folded {} per-channel constant(s) into the layer before"
)


def _fuse_gemm(node: ir.Node, editor: Editor) -> bool:
    """Make a MatMul and an Add into a Gemm, where both factors are matrices and the sum has the product's shape."""
    for side in (0, 1):
        product = sole_producer(node, side, "MatMul")
        addend = operand(node, 1 - side)
        if product is None or addend.shape is None or addend.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            continue
        left, right = operand(product, 0), operand(product, 1)
        if left.shape is None or right.shape is None or (rank_of(left), rank_of(right)) != (2, 2):
            continue
        sizes = zip(addend.shape[::-1], (right.shape[1], left.shape[0]), strict=False)
        if len(addend.shape) <= 2 and all(size == 1 or same_size(size, full) for size, full in sizes):
            node.name = product.name
            return editor.replace_op(node, "Gemm", left, right, addend)
    return False


FUSE_GEMM = Rule("fuse-gemm", ("Add",), _fuse_gemm, "made {} MatMul and Add pair(s) into Gemm")


def pad_amounts(pad: ir.Node, rank: int) -> list[int] | None:
    """Return a Pad's amounts for the starts of all `rank` axes, then for their ends. None if they are computed."""
    amounts = integers(pad, "pads", 1)
    axes = integers(pad, "axes", 3, list(range(rank)))
    if amounts is None or axes is None or len(amounts) != 2 * len(axes):
        return None
    full = [0] * (2 * rank)
    for index, axis in enumerate(axes):
        full[axis % rank], full[axis % rank + rank] = amounts[index], amounts[index + len(axes)]
    return full


def pads_with_zeros(pad: ir.Node) -> bool:
    if attribute(pad, "mode", "constant") != "constant" or attribute(pad, "value", 0) != 0:
        return False
    filling = array_of(input_of(pad, 2))
    return input_of(pad, 2) is None or (filling is not None and not filling.any())


def _fuse_pad(conv: ir.Node, editor: Editor) -> bool:
    """Fold zero padding of the spatial axes into the Conv that reads it. Pools pad differently, and are left alone."""
    pad = operand(conv).producer()
    rank = rank_of(conv.inputs[1])
    # A file from TensorFlow pads its NHWC picture before it transposes that.
    order = attribute(pad, "perm") if pad and is_op(pad, "Transpose") else None
    if pad and order:
        pad = operand(pad).producer()
    if pad is None or rank is None or not is_op(pad, "Pad") or not pads_with_zeros(pad):
        return False
    amounts = pad_amounts(pad, rank)
    if amounts and order:
        amounts = [amounts[side + axis] for side in (0, rank) for axis in order]
    automatic = attribute(conv, "auto_pad", "NOTSET")
    if amounts is None or min(amounts) < 0 or any(amounts[:2] + amounts[rank : rank + 2]):
        return False
    if automatic not in ("NOTSET", "VALID"):
        return False
    spatial = amounts[2:rank] + amounts[rank + 2 :]
    own = attribute(conv, "pads") if automatic == "NOTSET" else None
    total = [a + b for a, b in zip(spatial, own or [0] * len(spatial), strict=True)]
    others = attributes_of(conv, without=["pads", "auto_pad"])
    unpadded = editor.add(conv, "Transpose", pad.inputs[0], perm=order) if order else pad.inputs[0]
    return editor.replace_op(conv, "Conv", unpadded, *conv.inputs[1:], pads=total, **others)


FUSE_PAD = Rule("fuse-pad", ("Conv",), _fuse_pad, "folded {} Pad into Conv")
