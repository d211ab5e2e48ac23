"""Operators that only move data, in the forms that the compiler knows."""

import itertools

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, static_shape
from onnxport.passes.editor import Editor, Rule, release
from onnxport.passes.opset.adapters import split_sizes
from onnxport.passes.simplify.merging import slice_operands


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
