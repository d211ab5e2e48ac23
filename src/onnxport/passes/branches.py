"""Passes on If nodes: emptying a branch that cannot run, and replacing an If by plain nodes."""

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.errors import RunError
from onnxport.passes.constants import array_of, operand, static_shape
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op, node_text, remove_dead, set_interface, unused_name, varying_values
from onnxport.passes.observe import observe, scratch_runner
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.simplify import Simplifier

_REFUSAL = "this branch does not fit the sizes of the inputs"


def is_emptied(branch: ir.Graph) -> bool:
    """Whether `EMPTY_UNFIT_BRANCHES` has emptied this branch."""
    return any(_REFUSAL in (node.name or "") for node in branch)


def _empty_unfit_branches(model: Model, job: Job) -> str | None:
    """Empty each branch that cannot run at the sizes of --shape, such as that of a second sample rate.

    onnxruntime refuses a whole file once it sees that the shapes in one branch do not fit. What is left of such a
    branch raises an error when it is taken, as the source does.
    """
    graph = model.onnx.graph
    emptied = []
    choices = [node for node in graph if is_op(node, "If")]
    varying = varying_values(graph) if choices else set()
    for node in choices:
        if node.graph is not graph or node.inputs[0] not in varying:
            continue
        forced = {side: _forced(model, list(graph).index(node), side == "then") for side in ("then", "else")}
        failing = [side for side, copy in forced.items() if not observe(copy, [p.name for p in copy.outputs], job)]
        if len(failing) == 1 and not _loads(forced[failing[0]], job) and _empty(node, failing[0], graph):
            emptied.append(f"the {failing[0]} branch of {node_text(node)}")
            job.warn(f"The source cannot run {emptied[-1]} at these sizes. An input that takes it is an error.")
    return f"emptied {', '.join(emptied)}" if emptied else None


def _forced(model: Model, index: int, condition: bool) -> Model:
    """A copy in which the If at this index always takes one side."""
    forced = model.clone()
    graph = forced.onnx.graph
    node = graph[index]
    value = ir.Value(name=unused_name(graph, "forced"))
    _empty(node, "else" if condition else "then", graph)
    graph.insert_before(node, ir.node("Constant", [], {"value": ir.tensor(np.array(condition))}, outputs=[value]))
    node.replace_input_with(0, value)
    remove_dead(graph)
    return forced


def _loads(model: Model, job: Job) -> bool:
    """Simplify the model, and return False if onnxruntime then refuses its shapes. A run could fail for its values."""
    for step in Simplifier(job).passes():
        step.run(model, job)
    try:
        with scratch_runner(model.onnx, job).open():
            return True
    except RunError as error:
        return "ShapeInferenceError" not in error.message


def _empty(node: ir.Node, side: str, graph: ir.Graph) -> bool:
    """Replace the "then" or "else" branch by nodes that fail when run. Return False if an output is no known tensor."""
    body = node.attributes[f"{side}_branch"].as_graph()
    declared = [inner.type or outer.type for inner, outer in zip(body.outputs, node.outputs, strict=True)]
    types = [each for each in declared if isinstance(each, ir.TensorType)]
    if len(types) < len(declared):
        return False

    def add(op: str, *inputs: ir.Value, **attributes: ir.DataType | ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=unused_name(graph, "unfit"))
        body.append(ir.node(op, inputs, attributes, outputs=[value], name=f"{_REFUSAL}: {value.name}"))
        return value

    # An index that is out of range, and that no optimiser can compute beforehand.
    two = add("Constant", value=ir.tensor(np.array([2])))
    failure = add("Gather", two, add("Add", add("Cast", operand(node), to=ir.DataType.INT64), two))
    results = [add("Cast", failure, to=each.dtype) for each in types]
    for result, kind in zip(results, types, strict=True):
        result.type = kind
    set_interface(body, [], results)
    remove_dead(body)
    remove_dead(graph)
    return True


EMPTY_UNFIT_BRANCHES = Pass("empty-unfit-branches", _empty_unfit_branches)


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
