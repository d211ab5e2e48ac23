"""onnx-ir's clean-ups: equal small constants and equal nodes become one."""

from onnx_ir.passes import common

from onnxport.passes.editor import Editor


def merge_duplicates(editor: Editor) -> int:
    """Returns how many nodes went."""
    model, before = editor.model, len(editor.model.graph)
    common.DeduplicateInitializersPass(size_limit=256)(model)
    # It would merge nodes that differ only in which optional outputs they have, and random Dropouts.
    if not any(node.op_type == "Dropout" or not all(value.name for value in node.outputs) for node in model.graph):
        common.CommonSubexpressionEliminationPass()(model)
    return max(before - len(model.graph), 0)
