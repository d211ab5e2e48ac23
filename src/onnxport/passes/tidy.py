"""Bringing a graph into the plain form that the rules expect: no functions, and constants as initializers."""

import onnx_ir as ir
from onnx_ir.passes import common

from onnxport.core.traversal import all_graphs
from onnxport.passes.constants import operand, tensor_of
from onnxport.passes.editor import Editor


def inline_functions(model: ir.Model) -> int:
    """Inline the model's functions, and return their count. None is inlined if one has another opset than the model."""
    count = len(model.functions)
    opsets = dict(model.opset_imports)
    for function in model.functions.values():
        if any(opsets.setdefault(domain, version) != version for domain, version in function.opset_imports.items()):
            return 0
    if count:
        common.InlinePass()(model)
        common.RemoveUnusedOpsetsPass()(model)
    return count


def lift_constants(editor: Editor) -> int:
    """Make each Constant node an initializer, and return their count."""
    count = 0
    for node in editor.nodes("Constant"):
        if (tensor := tensor_of(node.outputs[0])) is not None:
            node.outputs[0].const_value = None
            editor.replace_op(node, "Identity", tensor)
            count += editor.bypass(node, operand(node))
    return count


def produce_outputs(editor: Editor) -> None:
    """Give each output a node of its own graph. Folding may leave a weight or an outer tensor there."""
    for graph in all_graphs(editor.model.graph):
        for index, value in enumerate(graph.outputs):
            node = value.producer()
            if value.is_graph_input() or (node is not None and node.graph is graph):
                continue
            name = str(value.name)
            if graph is editor.model.graph:
                value.name = editor.name(f"{name}_constant")
            else:
                name = editor.name(name)
            graph.outputs[index] = copy = ir.Value(name=name, type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=editor.name(f"{name}_identity")))
