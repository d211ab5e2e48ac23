"""Running a model, or a few of its nodes, to see what inference cannot tell."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.running import Runner
from onnxport.data.tensor import TensorReader
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.onnx import write_onnx
from onnxport.passes.domains import input_domains
from onnxport.passes.graph import remove_dead, set_interface, values_by_name
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Interface
from onnxport.runners.ort import ort_runner


def scratch_runner(onnx: ir.Model, job: Job) -> Runner:
    """Return a runner of the model as it is now, whatever is done to it later."""
    path = Path(tempfile.mkdtemp(dir=job.scratch)) / "model.onnx"
    write_onnx(onnx, path)
    return ort_runner(path)


def without_output_shapes(onnx: ir.Model) -> ir.Model:
    """Return a copy of the model whose outputs declare no shapes.

    Exporters give unequal sizes one name, which misleads onnxruntime inside a graph.
    """
    copy = onnx.clone()
    for value in copy.graph.outputs:
        if not value.is_graph_input():
            value.shape = None
    return copy


def ending_at(onnx: ir.Model, names: Sequence[str]) -> ir.Model:
    """A copy with these tensors as its outputs. It takes the same inputs."""
    copy = without_output_shapes(onnx)
    values = values_by_name(copy.graph)
    set_interface(copy.graph, list(copy.graph.inputs), [values[name] for name in dict.fromkeys(names)])
    remove_dead(copy.graph)
    return copy


def observe(model: Model, names: Sequence[str], job: Job) -> list[Tensors]:
    """Run the model on a few inputs, and return the named tensors for each. The list is empty if it does not run."""
    if model.stream:  # The user's samples are sequences, and the graph is one step.
        job = job.without_samples()
    inputs = model.interface().inputs
    exposed = Model.of(ending_at(model.onnx, names))
    runner = scratch_runner(exposed.onnx, job).through(Interface(inputs=inputs, outputs=exposed.outputs))
    seen = []
    with suppress(OnnxportError), runner.open() as run:
        reader = TensorReader(inputs, job, input_domains(model))
        given = (sample for entry in reader.entries(job.data.samples) for sample in reader.read(entry))
        for sample in islice(given if job.data.samples else reader.samples(), 4):
            with suppress(RunError):
                seen.append(run(sample.values))
    return seen


def complete_types(model: Model, values: Sequence[ir.Value], job: Job) -> None:
    """Give a type and a rank to the values that lack one: ONNX needs both at a graph's ends."""
    unknown = [value for value in values if value.type is None or value.shape is None]
    if not unknown:
        return
    runs = observe(model, [str(value.name) for value in unknown], job)
    if runs:
        for value in unknown:
            array = runs[0][str(value.name)]
            value.type = value.type or ir.TensorType(ir.DataType.from_numpy(array.dtype))
            if value.shape is None and isinstance(value.type, ir.TensorType):
                value.shape = ir.Shape([None] * array.ndim)
    for value in unknown:
        if value.type is None:
            raise OnnxportError(
                f"The type of {value.name!r} is unknown, so the graph cannot be cut there.",
                "Choose another tensor, or give --samples on which the model runs.",
            )


_IR_VERSION = 10


def evaluate(nodes: Sequence[ir.Node], feeds: Mapping[ir.Value, Array], opset: int) -> Array | None:
    """Run a few nodes by themselves in onnxruntime, and return the last one's output, or None if they do not run.

    `feeds` has all that they read, constants included.
    """
    arrays = {str(value.name): np.asarray(array) for value, array in feeds.items()}
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    result = str(nodes[-1].outputs[0].name)
    protos = [ir.serde.serialize_node(node) for node in nodes]
    graph = onnx.helper.make_graph(protos, "part", inputs, [onnx.ValueInfoProto(name=result)])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=_IR_VERSION)
    with suppress(RunError), ort_runner(model.SerializeToString()).open() as run:
        return run(Tensors(arrays.items()))[result]
    return None


def evaluate_operator(
    op_type: str, operands: Sequence[Array | None], attributes: Mapping[str, object], opset: int
) -> Array | None:
    """Run one operator on arrays, as `evaluate` does. None among `operands` leaves an input out."""
    inputs = [None if array is None else ir.Value(name=f"x{index}") for index, array in enumerate(operands)]
    node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name="y")])  # type: ignore[arg-type]
    feeds = {value: array for value, array in zip(inputs, operands, strict=True) if value and array is not None}
    return evaluate([node], feeds, opset)
