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
    """Replace each If of the main graph by plain nodes, for a target without control flow.

    Only a branch that can run is kept. Where both can and give equal shapes, both run and a Where chooses.
    """
    graph = model.onnx.graph
    editor = Editor(model.onnx)
    changes = []
    for node in [node for node in graph if is_op(node, "If")]:
        infer_shapes(model.onnx)
        branches = {side: node.attributes[f"{side}_branch"].as_graph() for side in ("then", "else")}
        sides = [side for side, branch in branches.items() if not is_emptied(branch)]
        if (known := array_of(node.inputs[0])) is not None:
            sides = ["then" if known.all() else "else"]
        runs_both = len(sides) > 1
        if runs_both and not _can_choose(*branches.values()):
            continue
        results = [_hoist(branches[side], node, editor) for side in sides]
        for output, *values in zip(node.outputs, *results, strict=True):
            if runs_both:
                chosen = editor.add(node, "Where", operand(node), *values)
            else:
                chosen = editor.add(node, "Identity", *values)
            chosen.name, chosen.type, chosen.shape = output.name, output.type, output.shape
            output.replace_all_uses_with(chosen, replace_graph_outputs=True)
        kept = "both branches" if runs_both else f"its {sides[0]} branch"
        changes.append(f"{node_text(node)} now runs {kept}")
        remove_dead(graph)
    return "; ".join(changes) or None


def _can_choose(first: ir.Graph, second: ir.Graph) -> bool:
    """Whether both branches give the same static shapes, none of them a scalar.

    The condition may have one axis, which a scalar would gain.
    """
    shapes = [[*map(static_shape, branch.outputs)] for branch in (first, second)]
    return shapes[0] == shapes[1] and all(shapes[0])


def _hoist(branch: ir.Graph, before: ir.Node, editor: Editor) -> list[ir.Value]:
    """Move the branch in front of its If, and return its results."""
    graph = before.graph
    results = list(branch.outputs)
    nodes = list(branch)
    weights = list(branch.initializers.values())
    assert graph is not None
    set_interface(branch, [], [])
    branch.initializers.clear()
    branch.remove(nodes)
    for value in (*weights, *(value for node in nodes for value in node.outputs)):
        if value.name:
            value.name = editor.name(value.name)  # Two branches may use the same names.
    for node in nodes:
        node.name = editor.name(node.name or node.op_type)
    for weight in weights:
        graph.register_initializer(weight)
    graph.insert_before(before, nodes)
    return results


INLINE_BRANCHES = Pass("inline-branches", _inline_branches)
