"""Two Transposes into one, and a Transpose into the Gemm that reads it."""

import onnx_ir as ir

from onnxport.passes.constants import attribute, operand, rank_of
from onnxport.passes.editor import Editor, Rule, attributes_of
from onnxport.passes.graph import is_op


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
