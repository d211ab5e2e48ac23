"""Arithmetic with one constant per channel into the layer that only it reads."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, per_channel
from onnxport.passes.editor import Editor, Rule, sole_producer
from onnxport.passes.simplify.affine import LAYERS, absorb, as_layer
from onnxport.processing import Array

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
