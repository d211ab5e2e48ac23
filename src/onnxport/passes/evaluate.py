"""Running a few nodes by themselves in onnxruntime, to learn what they compute."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from onnxport.errors import RunError
from onnxport.processing import Array, Tensors
from onnxport.runners.ort import ort_runner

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
