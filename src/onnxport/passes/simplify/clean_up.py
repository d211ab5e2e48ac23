"""onnx-ir's clean-ups: equal small constants and equal nodes become one."""

import onnx_ir as ir
from onnx_ir.passes import common

from onnxport.passes.editor import Editor
from onnxport.passes.simplify.fold_constants import FOLDED

_MAX_DEDUPLICATED_SIZE = 256


def merge_duplicates(editor: Editor) -> int:
    """Merge equal small constants and equal nodes, with onnx-ir's passes. Return how many nodes were removed."""
    model = editor.model
    before = len(model.graph)
    common.DeduplicateInitializersPass(size_limit=_MAX_DEDUPLICATED_SIZE)(model)
    _merge_folded_constants(model.graph)
    # It would merge nodes that differ only in which optional outputs they have, and random Dropouts.
    if _may_have_twins(model.graph) and not any(
        node.op_type == "Dropout" or not all(value.name for value in node.outputs) for node in model.graph
    ):
        common.CommonSubexpressionEliminationPass()(model)
    return max(before - len(model.graph), 0)


def _merge_folded_constants(graph: ir.Graph) -> None:
    """Merge the equal results of folding, whatever their size.

    Folding computes the same table once for each block of a model.
    """
    first: dict[tuple[ir.DataType, tuple[int, ...], bytes], ir.Value] = {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or not value.meta.get(FOLDED) or value.is_graph_output():
            continue
        content = (tensor.dtype, tuple(tensor.shape.numpy()), tensor.tobytes())
        same = first.setdefault(content, value)
        if same is not value:
            value.replace_all_uses_with(same)
            del graph.initializers[name]


def _may_have_twins(graph: ir.Graph) -> bool:
    return len({(node.op_type, node.inputs) for node in graph}) < len(graph)
