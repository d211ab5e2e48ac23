"""Emptying the branches that cannot run at the sizes of --shape, such as that of a second sample rate.

onnxruntime refuses a whole file once it sees that the shapes in one branch do not fit. What is left of
such a branch raises an error when it is taken, as the source does.
"""

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.errors import RunError
from onnxport.passes.constants import operand
from onnxport.passes.graph import is_op, node_text, remove_dead, set_interface, unused_name, varying_values
from onnxport.passes.observe import observe, scratch_runner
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
