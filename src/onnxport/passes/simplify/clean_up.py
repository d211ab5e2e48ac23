"""onnx-ir's clean-ups: equal small constants and equal nodes become one."""

import onnx_ir as ir
from onnx_ir.passes import common

from onnxport.passes.editor import Editor


def merge_duplicates(editor: Editor) -> int:
    """Returns how many nodes went."""
    model, before = editor.model, len(editor.model.graph)
    common.DeduplicateInitializersPass(size_limit=256)(model)
    # It would merge nodes that differ only in which optional outputs they have, and random Dropouts.
    if _may_have_twins(model.graph) and not any(
        node.op_type == "Dropout" or not all(value.name for value in node.outputs) for node in model.graph
    ):
        common.CommonSubexpressionEliminationPass()(model)
    return max(before - len(model.graph), 0)


def _may_have_twins(graph: ir.Graph) -> bool:
    return len({(node.op_type, node.inputs) for node in graph}) < len(graph)
