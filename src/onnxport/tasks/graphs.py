"""What tasks ask of a graph to tell whether it is theirs."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxport.core.images import before_steps, image_layout
from onnxport.core.interface import Dimension, Input, Interface, Output, Port
from onnxport.core.model import Model
from onnxport.passes.graph import is_op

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
