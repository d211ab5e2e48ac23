"""What tasks ask of a graph to tell whether it is theirs."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.passes.graph import is_op
from onnxport.processing import Cast, Reshape
from onnxport.processing.tensor import Greater, IndexOfMax, Interpolate, Transpose
from onnxport.program.images import before_steps, image_layout
from onnxport.program.ports import Dimension, Input, Interface, Output, Port

KEEPS_MEANING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def last_operation(model: Model, port: Output) -> ir.Node | None:
    """The node that computes the output, before any that only change its shape or type."""
    node = next(value for value in model.onnx.graph.outputs if value.name == port.name).producer()
    while node and is_op(node, *KEEPS_MEANING) and node.inputs[0]:
        node = node.inputs[0].producer()
    return node


def outputs_of(model: Model) -> Iterator[tuple[Output, Output]]:
    """Each of the model's own ports, beside a copy that has its shape and type."""
    return zip(model.outputs, model.interface().outputs, strict=True)


def picture_input(interface: Interface) -> Input | None:
    """The model's only input, if that takes a picture."""
    ports = [before_steps(port) for port in interface.inputs]
    return ports[0] if len(ports) == 1 and image_layout(ports[0]) else None


def after_steps(port: Output) -> Output:
    """With the shape and type of the source's own output, where processing steps lead from the file's to that."""
    shape, dtype = port.shape, port.dtype
    for step in port.score_steps:
        match step:
            case Cast():
                dtype = step.dtype
            case Greater():
                dtype = "bool"
            case Reshape():
                shape = [None if size < 0 else size for size in step.shape]
            case Transpose() if shape:
                shape = [shape[axis] for axis in step.axes]
            case Interpolate() if shape:
                shape = [*shape[:2], step.height, step.width]
            case IndexOfMax() if shape:
                shape, dtype = [*shape[: step.axis], *[1] * step.keepdims, *shape[step.axis + 1 :]], "int64"
    return port.model_copy(update={"shape": shape, "dtype": dtype}) if port.score_steps else port


def is_float(port: Port) -> bool:
    return "float" in (port.dtype or "")


def row_length(port: Output) -> Dimension:
    """For an output of one row for each input, as [N, C] or [N, C, 1, 1]. Otherwise 0."""
    shape = port.shape
    if not shape or any(size != 1 for size in shape[2:]):
        return 0
    return shape[1] if shape[1:] else shape[0]


def has_a_row_each(port: Output, interface: Interface) -> bool:
    """As opposed to a row for each box or each frame."""
    rows = (port.shape or [])[0] if (port.shape or [])[1:] else 1
    batches = [each.shape[0] for each in interface.inputs if each.shape]
    is_open = not isinstance(rows, int) and not all(isinstance(batch, int) for batch in batches)
    return rows == 1 or rows in batches or is_open
