"""Exact rewrites that the toolkit makes by itself in a float graph, and not in a QDQ graph with attention."""

import math

import numpy as np
import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.passes.constants import attribute, integers, operand, static_shape
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op
from onnxport.targets.rknn.linear_layers import Linear
from onnxport.targets.rknn.qdq import optimization_level

_MAX_SIDE = 16
"""The register for a pool's kernel has 4 bits."""
_MAX_STRIDE = 7


def ready_for_qdq(model: Model) -> Model:
    """Return the model to quantise, and leave `model` as it is."""
    if optimization_level(model.onnx) is None:
        return model
    copy = model.clone()
    editor = Editor(copy.onnx)
    for node in list(copy.onnx.graph):
        if _is_large_mean(node):
            _pool_in_steps(node, editor)
        elif is_op(node, "Add") and (layer := Linear.that_gives(node.outputs[0])):
            _bias_into_conv(node, layer, editor)
    return copy


def _bias_into_conv(add: ir.Node, layer: Linear, editor: Editor) -> None:
    """With a QDQ pair between a MatMul and its bias, the toolkit crashes. Without one, it loses the weights' scales."""
    batch, rows, features = layer.shape
    columns = editor.add(add, "Reshape", layer.add_as_conv(editor), np.array([batch, features, rows], np.int64))
    editor.replace_op(add, "Transpose", columns, perm=[0, 2, 1])


def _is_large_mean(node: ir.Node) -> bool:
    if not is_op(node, "GlobalAveragePool", "ReduceMean"):
        return False
    shape = static_shape(operand(node)) or []
    axes = (integers(node, "axes", 1) or []) if is_op(node, "ReduceMean") else [2, 3]
    is_spatial = len(shape) == 4 and sorted(axis % 4 for axis in axes) == [2, 3]
    return is_spatial and bool(attribute(node, "keepdims", 1)) and max(shape[2:]) > _MAX_SIDE


def _pool_in_steps(node: ir.Node, editor: Editor) -> None:
    """Split a mean over a large map, as in a squeeze-and-excitation block, into pools that the NPU can take.

    A side that no stride divides is padded with zeros, and a factor makes up for them.
    """
    data = operand(node)
    sides = (static_shape(data) or [])[2:]
    factor = 1.0
    while max(sides) > _MAX_STRIDE:
        kernel = [_stride_for(side) for side in sides]
        pads = [-side % size for side, size in zip(sides, kernel, strict=True)]
        window = {"kernel_shape": kernel, "strides": kernel, "pads": [0, 0, *pads], "count_include_pad": 1}
        data = editor.add(node, "AveragePool", data, **window)
        factor *= math.prod((side + pad) / side for side, pad in zip(sides, pads, strict=True))
        sides = [math.ceil(side / size) for side, size in zip(sides, kernel, strict=True)]
    if factor == 1:
        editor.replace_op(node, "GlobalAveragePool", data)
    else:
        dtype = (operand(node).dtype or ir.DataType.FLOAT).numpy()
        editor.replace_op(node, "Mul", editor.add(node, "GlobalAveragePool", data), np.array(factor, dtype))


def _stride_for(side: int) -> int:
    """Return the largest stride that divides the side, or else the largest of all."""
    return next((size for size in range(_MAX_STRIDE, 1, -1) if side % size == 0), min(side, _MAX_STRIDE))
