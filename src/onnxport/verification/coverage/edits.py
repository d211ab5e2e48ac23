"""Weights that differ between two graphs of the same nodes."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.core.arrays import distance, finite, peak
from onnxport.core.traversal import all_nodes
from onnxport.passes.constants import tensor_of
from onnxport.passes.graph import is_op, node_text
from onnxport.verification.coverage.sites import is_weight

_ROUNDING = 1e-5
"""Of the largest value in the weight."""


@dataclass(frozen=True)
class Edit:
    node: ir.Node
    is_partial: bool
    """Most of the weight is the same, so what differs may be a channel that no input has switched on."""
    spares_a_tap: bool
    """A part of a convolution's kernel is the same, so what differs may meet only padding at these sizes."""

    def __str__(self) -> str:
        return f"some weights of {node_text(self.node)}"


def edited_weights(source: ir.Graph, candidate: ir.Graph) -> list[Edit]:
    """One for each node. None where the operators differ, as a rewrite then moves values between the weights."""
    ours, theirs = (
        [node for node in all_nodes(graph) if not is_op(node, "Constant", "Identity")] for graph in (source, candidate)
    )
    if [node.op_type for node in ours] != [node.op_type for node in theirs]:
        return []
    edits = []
    for node, twin in zip(ours, theirs, strict=True):
        shares = [share for pair in zip(node.inputs, twin.inputs, strict=False) if (share := _share_changed(*pair))]
        if shares:
            edits.append(Edit(node, max(shares) <= 0.5, _spares_a_tap(node, twin)))
    return edits


def _spares_a_tap(node: ir.Node, twin: ir.Node) -> bool:
    if not is_op(node, "Conv", "ConvTranspose"):
        return False
    one, other = tensor_of(node.inputs[1]), tensor_of(twin.inputs[1])
    if one is None or other is None or one.shape != other.shape:
        return False
    is_same = (one.numpy() == other.numpy()).all((0, 1))
    return bool(is_same.any() and not is_same.all())


def _share_changed(ours: ir.Value | None, theirs: ir.Value | None) -> float:
    one, other = tensor_of(ours), tensor_of(theirs)
    if one is None or other is None or not is_weight(ours) or (one.shape, one.dtype) != (other.shape, other.dtype):
        return 0
    old, new = one.numpy(), other.numpy()
    if np.array_equal(old, new):
        return 0
    old, new = old.astype(np.float32), new.astype(np.float32)
    return float(np.mean(old != new)) if peak(distance(old, new)) > _ROUNDING * peak(finite(old)) else 0
