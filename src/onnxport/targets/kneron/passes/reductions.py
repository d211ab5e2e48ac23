"""The NPU reduces only with keepdims=1, and never the batch."""

from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, integers, operand, static_shape
from onnxport.passes.editor import Editor, Rule, release
from onnxport.passes.graph import is_op
from onnxport.passes.simplify.merging import RESHAPERS
from onnxport.targets.kneron.chips import Chip
from onnxport.targets.kneron.conditions import problem_of


def _keep_axes(node: ir.Node, editor: Editor, chip: Chip) -> bool:
    before, after, given = static_shape(operand(node)), static_shape(node.outputs[0]), integers(node, "axes", 1, [])
    if not before or after is None or given is None or 0 in before or problem_of(node, chip) is None:
        return False
    if not given and attribute(node, "noop_with_empty_axes", 0):
        return False
    axes = sorted({axis % len(before) for axis in given or range(len(before))})
    if before[0] == 1 and axes[0] == 0 and axes[1:]:
        axes = axes[1:]
    inputs, attributes = editor.with_axes(node.op_type, operand(node), axes)
    kept = editor.add(node, node.op_type, *inputs, keepdims=1, **attributes)
    if (reduction := kept.producer()) is None or problem_of(reduction, chip):
        release([kept])
        return False
    if static_shape(kept) == after:
        return editor.replace_with_producer(node, kept)
    editor.replace_op(node, "Reshape", kept, np.array(after, np.int64))
    for reader in node.successors():
        reshapes_it = is_op(reader, *RESHAPERS) and reader.inputs[0] is node.outputs[0]
        if reshapes_it and static_shape(reader.outputs[0]) == static_shape(kept):
            editor.bypass(reader, kept)  # It only puts the axes back.
    return True


def rules(chip: Chip) -> list[Rule]:
    reductions = ("ReduceSum", "ReduceMean", "ReduceMax")
    return [Rule("keep-reduced-axes", reductions, partial(_keep_axes, chip=chip), "gave {} keepdims=1")]
