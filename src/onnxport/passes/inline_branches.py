"""If nodes as plain ones, for a target without control flow."""

import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.passes.constants import array_of, operand, static_shape
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op, node_text, remove_dead, set_interface
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.unfit_branches import is_emptied


def _inline_branches(model: Model, job: Job) -> str | None:
    """Keeps the only branch that can run. Where both can and give equal shapes, both run and a Where chooses."""
    graph, editor, changes = model.onnx.graph, Editor(model.onnx), []
    for node in [node for node in graph if is_op(node, "If")]:
        infer_shapes(model.onnx)
        branches = {side: node.attributes[f"{side}_branch"].as_graph() for side in ("then", "else")}
        sides = [side for side, branch in branches.items() if not is_emptied(branch)]
        if (known := array_of(node.inputs[0])) is not None:
            sides = ["then" if known.all() else "else"]
        if sides[1:] and not _can_choose(*branches.values()):
            continue
        for output, *values in zip(
            node.outputs, *(_hoist(branches[side], node, editor) for side in sides), strict=True
        ):
            chosen = (
                editor.add(node, "Where", operand(node), *values)
                if sides[1:]
                else editor.add(node, "Identity", *values)
            )
            chosen.name, chosen.type, chosen.shape = output.name, output.type, output.shape
            output.replace_all_uses_with(chosen, replace_graph_outputs=True)
        changes.append(f"{node_text(node)} now runs {'both branches' if sides[1:] else f'its {sides[0]} branch'}")
        remove_dead(graph)
    return "; ".join(changes) or None


def _can_choose(first: ir.Graph, second: ir.Graph) -> bool:
    """The condition may have one axis, which a scalar would gain."""
    shapes = [[*map(static_shape, branch.outputs)] for branch in (first, second)]
    return shapes[0] == shapes[1] and all(shapes[0])


def _hoist(branch: ir.Graph, before: ir.Node, editor: Editor) -> list[ir.Value]:
    """Move the branch in front of its If, and return its results."""
    graph, results, nodes, weights = (
        before.graph,
        list(branch.outputs),
        list(branch),
        list(branch.initializers.values()),
    )
    assert graph is not None
    set_interface(branch, [], [])
    branch.initializers.clear()
    branch.remove(nodes)
    for value in (*weights, *(value for node in nodes for value in node.outputs)):
        value.name = value.name and editor.name(value.name)  # Two branches may use the same names.
    for node in nodes:
        node.name = editor.name(node.name or node.op_type)
    for weight in weights:
        graph.register_initializer(weight)
    graph.insert_before(before, nodes)
    return results


INLINE_BRANCHES = Pass("inline-branches", _inline_branches)
