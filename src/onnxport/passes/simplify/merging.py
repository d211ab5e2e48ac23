"""Rules that merge two neighbouring nodes of one kind: Casts, reshapes, Transposes and Slices."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType as Type

from onnxport.passes.constants import attribute, integers, operand, rank_of, size_along
from onnxport.passes.editor import Editor, Operand, Rule, attributes_of, sole_producer
from onnxport.passes.graph import is_op

_FLOATS = (Type.FLOAT16, Type.FLOAT, Type.DOUBLE)
_INTEGERS = (Type.INT8, Type.INT16, Type.INT32, Type.INT64)
PLAIN_TYPES = (Type.BOOL, Type.UINT8, *_INTEGERS, *_FLOATS)
# Within one family only: an integer that went through a float no longer wraps round when it is narrowed.
_HOLDS_EVERY_VALUE = {
    Type.BOOL: PLAIN_TYPES,
    Type.UINT8: _INTEGERS[1:],
    **{narrow: family[index:] for family in (_FLOATS, _INTEGERS) for index, narrow in enumerate(family)},
}


def _merge_casts(node: ir.Node, editor: Editor) -> bool:
    """Merge two Casts into one, where the first loses nothing."""
    earlier = operand(node).producer()
    if earlier is None or not is_op(earlier, "Cast") or attribute(node, "to") not in PLAIN_TYPES:
        return False
    source = operand(earlier)
    if source.dtype is None or attribute(earlier, "to") not in _HOLDS_EVERY_VALUE.get(source.dtype, ()):
        return False
    return editor.replace_op(node, "Cast", source, **attributes_of(node))


MERGE_CASTS = Rule("merge-casts", ("Cast",), _merge_casts, "merged {}")


RESHAPERS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def absolute_shape(value: ir.Value) -> list[int] | None:
    """A shape for Reshape that gives this value whatever the input's shape was: no zero, and one -1 at most."""
    if value.shape is None:
        return None
    sizes = [size if isinstance(size, int) else -1 for size in value.shape]
    return sizes if sizes.count(-1) <= 1 and 0 not in sizes else None


def _merge_reshapes(node: ir.Node, editor: Editor) -> bool:
    """Merge two operators that only change the shape into one Reshape, where nothing else reads the first."""
    if (earlier := sole_producer(node, 0, *RESHAPERS)) is None:
        return False
    if node.op_type == "Reshape":
        shape = integers(node, "shape", 1)
        if attribute(node, "allowzero", 0) or (shape is not None and 0 not in shape):  # 0 copies an input size.
            return editor.replace_op(node, "Reshape", earlier.inputs[0], node.inputs[1], **attributes_of(node))
    shape = absolute_shape(node.outputs[0])
    return shape is not None and editor.replace_op(node, "Reshape", earlier.inputs[0], np.array(shape, np.int64))


MERGE_RESHAPES = Rule("merge-reshapes", RESHAPERS, _merge_reshapes, "merged {}")


def permutation(node: ir.Node | None) -> list[int] | None:
    """Return the order of a Transpose's axes, or None for another node or an unknown order."""
    if node is None or not is_op(node, "Transpose"):
        return None
    rank = rank_of(node.inputs[0])
    order: list[int] | None = attribute(node, "perm", None if rank is None else list(range(rank))[::-1])
    return order


def _merge_transposes(node: ir.Node, editor: Editor) -> bool:
    """Merge two Transposes into one, or a Transpose into the Gemm that reads it."""
    if node.op_type == "Gemm":
        return _into_gemm(node, editor)
    earlier = operand(node).producer()
    first, second = permutation(earlier), permutation(node)
    if earlier is None or not first or not second:
        return False
    return editor.replace_op(node, "Transpose", earlier.inputs[0], perm=[first[axis] for axis in second])


def _into_gemm(node: ir.Node, editor: Editor) -> bool:
    inputs = list(node.inputs)
    flags = {}
    for index, flag in enumerate(("transA", "transB")):
        if (earlier := operand(node, index).producer()) and permutation(earlier) == [1, 0]:
            inputs[index] = earlier.inputs[0]
            flags[flag] = int(not attribute(node, flag, 0))
    if not flags:
        return False
    return editor.replace_op(node, "Gemm", *inputs, **{**attributes_of(node), **flags})


MERGE_TRANSPOSES = Rule("merge-transposes", ("Transpose", "Gemm"), _merge_transposes, "merged {}")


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
