"""Operators whose result jumps, such as ArgMax and Floor, and the inputs on which rounding decides which way.

A copy of the graph shows what each such operator reads, and takes a shift to add to that.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, operand
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op, varying_values
from onnxport.passes.shapes import infer_shapes
from onnxport.processing import Array

COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_STEPS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("Floor", "Ceil", "Cast"), np.rint),
    **dict.fromkeys(COMPARISONS, lambda x, other: other),
    "Round": lambda x: np.floor(x) + 0.5,
    "Sign": np.zeros_like,
    "Mod": lambda x, period: np.rint(x / period) * period,
}
"""For each operator, the nearest value of its first input at which the result jumps."""
_RANKINGS = ("ArgMax", "ArgMin", "TopK")
_EXACT_BY_CHANCE, _NEAR_BY_CHANCE = 1e-3, 0.25
"""The shares of an operator's decisions that can be exact ties, and near ties, without a reason in the model."""
_FEW = 3


@dataclass(frozen=True)
class Decision:
    """A node whose result jumps, in a graph that `instrument_decisions` has changed."""

    node: ir.Node
    operands: list[str]
    """The graph's outputs that show what it reads."""
    shift: str
    """The graph's input that is added to the first of them."""

    def shifts(self, operands: list[Array], limit: float) -> list[Array]:
        """Two shifts that between them tip each tie. Values tie if they differ by at most `limit` of their size."""
        x, *others = (each.astype(np.float64) for each in operands)
        sizes = np.abs(x[np.isfinite(x) & (x != 0)])
        usual = float(np.median(sizes)) if sizes.size else 0.0
        with np.errstate(all="ignore"):
            if self.node.op_type in _RANKINGS:
                places = int(others[0].item()) if others else attribute(self.node, "k", 1)
                found = self._swaps(x, places, usual, limit)
            else:
                gaps = np.abs(_STEPS[self.node.op_type](x, *others) - x)
                size = np.maximum(np.abs(x), usual)
                found = [np.where(_ties(gaps, limit * size), way * _past(gaps, size), 0) for way in (1, -1)]
        return [each.astype(np.float32) for each in found]

    def _swaps(self, x: Array, places: int, usual: float, limit: float) -> list[Array]:
        """Return shifts that swap each of the first places with the next: one for the odd places, one for the even."""
        node = self.node
        axis = attribute(node, "axis", -1 if is_op(node, "TopK") else 0)
        sign = -1 if is_op(node, "ArgMin") or not attribute(node, "largest", 1) else 1
        scores = np.moveaxis(sign * x, axis, -1)
        order = np.argsort(-scores, axis=-1, kind="stable")[..., : places + 1]
        ranked = np.take_along_axis(scores, order, -1)
        gaps = -np.diff(ranked)
        size = np.maximum(np.abs(ranked[..., :-1]), usual)
        moves = np.where(_ties(gaps, limit * size), _past(gaps, size) / 2, 0)
        found = []
        for first in (0, 1):
            shift = np.zeros_like(scores)
            np.put_along_axis(shift, order[..., :-1][..., first::2], -moves[..., first::2], -1)
            np.put_along_axis(shift, order[..., 1:][..., first::2], moves[..., first::2], -1)
            found.append(np.moveaxis(sign * shift, -1, axis))
        return found


def _ties(gaps: Array, reach: Array) -> Array:
    """Mark the gaps that are within `reach`.

    Ties that are too common for chance, such as the zeros behind a Relu, must be decided as the source does.
    """
    ties: Array = (gaps <= reach) & np.isfinite(gaps)
    if np.count_nonzero(gaps == 0) > _EXACT_BY_CHANCE * gaps.size:
        ties = ties & (gaps != 0)
    return ties if np.count_nonzero(ties) <= max(_NEAR_BY_CHANCE * gaps.size, _FEW) else np.zeros_like(ties)


def _past(gaps: Array, size: Array) -> Array:
    """Return a shift that crosses each gap, by enough that the rounding of the sum does not undo it."""
    result: Array = gaps + 2.0**-21 * size
    return result


def instrument_decisions(model: ir.Model) -> list[Decision]:
    """Give the main graph the inputs and outputs of each decision that it takes on float32 data."""
    infer_shapes(model)
    graph = model.graph
    editor = Editor(model)
    decisions = []
    varying = varying_values(graph)
    for node in [node for node in graph if _decides(node) and varying.intersection(node.inputs)]:
        shown = [editor.add(node, "Identity", value) for value in node.inputs]
        shift = ir.val(editor.name(f"{shown[0].name}_shift"), ir.DataType.FLOAT)
        graph.inputs.append(shift)
        graph.outputs.extend(shown)
        node.replace_input_with(0, editor.add(node, "Add", shown[0], shift))
        decisions.append(Decision(node, [str(value.name) for value in shown], str(shift.name)))
    return decisions


def _decides(node: ir.Node) -> bool:
    if not is_op(node, *_STEPS, *_RANKINGS) or operand(node).dtype != ir.DataType.FLOAT:
        return False
    return not is_op(node, "Cast") or ir.DataType(attribute(node, "to")).is_integer()
