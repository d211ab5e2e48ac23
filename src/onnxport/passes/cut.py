"""Cutting a graph at named tensors."""

from onnx_ir import Value

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.passes.graph import find_values, is_used, remove_dead, set_interface
from onnxport.passes.observe import complete_types
from onnxport.passes.shapes import infer_shapes


def cut(model: Model, inputs: list[str], outputs: list[str], job: Job) -> str:
    """Keep the part of the graph between the tensors `inputs` and `outputs`, and return a description of the change.

    Original inputs stay if that part still needs them. Without `outputs`, the original outputs stay.
    """
    graph = model.onnx.graph
    starts = find_values(graph, inputs, "--inputs")
    ends = find_values(graph, outputs, "--outputs") or list(graph.outputs)
    for value in starts:
        if value in ends:
            raise OnnxportError(f"{value.name!r} would be both an input and an output.", "Cut at two places.")
    infer_shapes(model.onnx)
    complete_types(model, [*starts, *ends], job)

    fed = [value if value.is_graph_input() else _detached(value) for value in starts]
    others = [value for value in graph.inputs if value not in fed]
    set_interface(graph, fed + others, ends)
    removed = remove_dead(graph)
    for value in fed:
        if not is_used(value):
            raise OnnxportError(
                f"--inputs {value.name}: no output depends on that tensor.",
                "Name a tensor before the outputs.",
            )
    still_needed = [value for value in others if is_used(value)]
    if starts and still_needed:
        names = ", ".join(str(value.name) for value in still_needed)
        job.warn(f"The cut graph also needs the original input {names}.")
    set_interface(graph, fed + still_needed, ends)

    plain = Model.of(model.onnx)
    kept_inputs = {port.name: port for port in model.inputs}
    kept_outputs = {port.name: port for port in model.outputs}
    model.inputs = [kept_inputs.get(port.name, port) for port in plain.inputs]
    model.outputs = [kept_outputs.get(port.name, port) for port in plain.outputs]
    first = ", ".join(port.name for port in model.inputs)
    last = ", ".join(port.name for port in model.outputs)
    return f"kept the graph from {first} to {last}, removing {removed} nodes"


def _detached(value: Value) -> Value:
    """A value that takes over the name and the readers of `value`, and has no producer."""
    replacement = Value(name=value.name, type=value.type, shape=value.shape)
    value.replace_all_uses_with(replacement)
    value.name = f"{value.name}_unused"  # Its node survives if it has a second output.
    return replacement
