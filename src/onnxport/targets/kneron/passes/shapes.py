"""Operators that move data or reduce it, in the forms that the compiler knows."""

import itertools
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, integers, operand, static_shape
from onnxport.passes.editor import Editor, Rule, release
from onnxport.passes.graph import is_op
from onnxport.passes.opset.adapters import split_sizes
from onnxport.passes.simplify.merging import RESHAPERS, slice_operands
from onnxport.targets.kneron.chips import Chip
from onnxport.targets.kneron.limits import problem_of


def _to_reshape(node: ir.Node, editor: Editor) -> bool:
    shape = static_shape(node.outputs[0])
    if shape is None or 0 in shape or (node.op_type == "Flatten" and attribute(node, "axis", 1) == 1):
        return False
    return editor.replace_op(node, "Reshape", node.inputs[0], np.array(shape, np.int64))


def _to_flatten(node: ir.Node, editor: Editor) -> bool:
    before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    if not before or not after or len(after) != 2 or before[0] != after[0]:
        return False
    return editor.replace_op(node, "Flatten", node.inputs[0], axis=1)


def _to_slices(node: ir.Node, editor: Editor) -> bool:
    if (sizes := split_sizes(node)) is None:
        return False
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    parts = []
    for output, (start, end) in zip(node.outputs, bounds, strict=True):
        part = editor.add(
            node, "Slice", node.inputs[0], *slice_operands({attribute(node, "axis", 0): slice(start, end, 1)})
        )
        part.name, part.type, part.shape = output.name, output.type, output.shape
        output.replace_all_uses_with(part, replace_graph_outputs=True)
        parts.append(part)
    release([*node.outputs, *parts])
    return True


RULES = (
    Rule("squeeze-to-reshape", ("Squeeze", "Unsqueeze", "Flatten"), _to_reshape, "made {} into Reshape"),
    Rule("reshape-to-flatten", ("Reshape",), _to_flatten, "made {} into Flatten"),
    Rule("split-to-slices", ("Split",), _to_slices, "made {} into Slices"),
)


def _keep_axes(node: ir.Node, editor: Editor, chip: Chip) -> bool:
    """Rewrite a reduction with keepdims=1 and without the batch axis, which is the only form that the NPU has."""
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


def reduction_rules(chip: Chip) -> list[Rule]:
    reductions = ("ReduceSum", "ReduceMean", "ReduceMax")
    return [Rule("keep-reduced-axes", reductions, partial(_keep_axes, chip=chip), "gave {} keepdims=1")]
