"""Changing the opset, node by node. The result has the opset that was asked for, or there is an error.

Most new versions of an operator only allow more, and such a node stays as it is once it is found valid.
"""

import onnx
import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.errors import OnnxportError, RunError
from onnxport.passes.editor import Editor
from onnxport.passes.graph import node_text
from onnxport.passes.opset.adapters import ADAPTERS, convert_with_onnx
from onnxport.passes.opset.decompose import DECOMPOSITIONS
from onnxport.passes.opset.schemas import NotConvertible, conform, crosses, schema_of
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.tidy import inline_functions, lift_constants

# The versions at which an operator changed in a way that onnx's converter handles.
_LEFT_TO_ONNX = {
    "Clip": 11,
    "Scatter": 11,
    "Slice": 10,
    "TopK": 10,
    "Scan": 9,
    "RoiAlign": 16,
    "GridSample": 20,
    "DFT": 20,
    "GroupNormalization": 21,
}


def convert_opset(model: Model, wanted: int) -> str | None:
    """Convert every graph to the opset `wanted`, and describe the change. Return None if all have it already."""
    if wanted > onnx.defs.onnx_opset_version():
        raise OnnxportError(f"There is no opset {wanted}.", f"The newest is {onnx.defs.onnx_opset_version()}.")
    changes = {_convert(graph, wanted) for graph in model.graphs.values()}
    return ", ".join(sorted(filter(None, changes))) or None


def _convert(model: ir.Model, wanted: int) -> str | None:
    current = model.opset_imports.get("", wanted)
    if current == wanted:
        return None
    if not inline_functions(model) and model.functions:
        raise RunError("The opset cannot be changed, because the model's functions have opsets of their own.")
    lift_constants(Editor(model))
    infer_shapes(model)
    editor = Editor(model, wanted)
    for node in list(model.graph.all_nodes()):
        if node.graph is None or node.domain not in ("", "ai.onnx"):
            continue
        text = node_text(node)
        try:
            _convert_node(node, editor, current)
        except NotConvertible as cause:
            raise RunError(
                f"{text} cannot go from opset {current} to {wanted}, because {cause}.",
                "Choose another --opset, or cut the node off with --outputs.",
            ) from None
        node.version = None
    model.opset_imports[""] = wanted
    return f"{current} to {wanted}"


def _convert_node(node: ir.Node, editor: Editor, current: int) -> None:
    old, new = schema_of(node.op_type, current), schema_of(node.op_type, editor.opset)
    if old and new and old.since_version == new.since_version:
        return
    if new is None and node.op_type in DECOMPOSITIONS:
        DECOMPOSITIONS[node.op_type](node, editor)
    elif (new or current < editor.opset) and crosses(_LEFT_TO_ONNX.get(node.op_type, 0), current, editor.opset):
        convert_with_onnx(node, editor, current)
    elif node.op_type in ADAPTERS:
        ADAPTERS[node.op_type](node, editor, current)
    conform(node, current, editor.opset)
