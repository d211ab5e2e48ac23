"""Two Slices into one: on different axes always, and on the same axis where both go forwards."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import integers, rank_of, size_along
from onnxport.passes.editor import Editor, Operand, Rule, sole_producer

TO_THE_END = 2**63 - 1


def slices_of(node: ir.Node) -> dict[int, slice] | None:
    """What a Slice takes along each axis that it names, if that is constant."""
    starts, ends = integers(node, "starts", 1), integers(node, "ends", 2)
    if starts is None or ends is None:
        return None
    axes = integers(node, "axes", 3, list(range(len(starts))))
    steps = integers(node, "steps", 4, [1] * len(starts))
    rank = rank_of(node.inputs[0])
    if not axes or steps is None or (rank is None and min(axes) < 0):
        return None
    return {
        axis % rank if rank else axis: slice(start, end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }


def slice_operands(parts: dict[int, slice]) -> list[Operand]:
    """Return the starts, ends, axes and steps of a Slice that takes `parts`, which are by axis."""
    columns = zip(*((part.start, part.stop, axis, part.step) for axis, part in sorted(parts.items())), strict=True)
    return [np.array(column, np.int64) for column in columns]


def _composed(first: slice, second: slice, size: int | None) -> slice | None:
    if first.step < 1 or second.step < 1:
        return None
    if size is None and min(first.start, first.stop, second.start, second.stop) < 0:
        return None
    kept = range(TO_THE_END if size is None else size)[first][second]
    return slice(*(min(number, TO_THE_END) for number in (kept.start, kept.stop, kept.step)))


def _merge_slices(node: ir.Node, editor: Editor) -> bool:
    """Merge two Slices into one: on different axes always, and on the same axis where both go forwards."""
    earlier = sole_producer(node, 0, "Slice")
    if earlier is None or editor.opset < 10:
        return False
    first, second = slices_of(earlier), slices_of(node)
    if first is None or second is None:
        return False
    merged = first | second
    for axis in first.keys() & second.keys():
        if (both := _composed(first[axis], second[axis], size_along(earlier.inputs[0], axis))) is None:
            return False
        merged[axis] = both
    return editor.replace_op(node, "Slice", earlier.inputs[0], *slice_operands(merged))


MERGE_SLICES = Rule("merge-slices", ("Slice",), _merge_slices, "merged {}")
