"""Rules that give an operand the constant form that runtimes expect: a Reshape's shape, and a Range's bounds."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, operand, same_size, static_shape, tensor_of
from onnxport.passes.editor import Editor, Rule
from onnxport.passes.graph import is_op
from onnxport.passes.simplify.merging import absolute_shape, slices_of


def _measured(value: ir.Value) -> tuple[ir.Value, int] | None:
    """The tensor and axis whose size this one-element value is."""
    node = value.producer()
    while node is not None and is_op(node, "Unsqueeze", "Squeeze", "Reshape"):
        node = operand(node).producer()
    position = 0
    if node is not None and is_op(node, "Gather"):
        if (index := array_of(node.inputs[1])) is None or index.size != 1:
            return None
        position, node = int(index.item()), operand(node).producer()
    elif node is not None and is_op(node, "Slice"):
        if (part := (slices_of(node) or {}).get(0)) is None or part.step != 1:
            return None
        position, node = part.start, operand(node).producer()
    if node is None or not is_op(node, "Shape") or (start := attribute(node, "start", 0)) < 0 or position < 0:
        return None
    return operand(node), start + position


def _copies_input_size(piece: ir.Value, data: ir.Value, axis: int) -> bool:
    if (found := _measured(piece)) is None:
        return False
    tensor, its_axis = found
    if tensor is data and its_axis == axis:
        return True
    if tensor.shape is None or data.shape is None or its_axis >= len(tensor.shape) or axis >= len(data.shape):
        return False
    return same_size(tensor.shape[its_axis], data.shape[axis])


def _from_pieces(node: ir.Node) -> list[int] | None:
    """Read a Reshape's shape from the Concat that builds it. Return None if it cannot be written as a constant."""
    joined = operand(node, 1).producer()
    if joined is None or not is_op(joined, "Concat"):
        return None
    shape: list[int] = []
    unknown = 0
    for piece in filter(None, joined.inputs):
        if (constant := array_of(piece)) is not None:
            if attribute(node, "allowzero", 0) and not constant.all():
                return None
            shape += constant.tolist()
        elif static_shape(piece) != [1]:
            return None
        elif _copies_input_size(piece, operand(node), len(shape)):
            shape.append(0)
        else:
            shape.append(-1)
            unknown += 1
    # A copied size may be zero at run time, and then a new -1 could not be worked out.
    return shape if not unknown or (shape.count(-1) == 1 and 0 not in shape) else None


def _make_shape_constant(node: ir.Node, editor: Editor) -> bool:
    """Give a constant shape to a Reshape whose shape is put together at run time, with 0 and -1 for dynamic sizes."""
    if len(node.inputs) < 2 or tensor_of(node.inputs[1]) is not None:
        return False
    shape = absolute_shape(node.outputs[0])
    if shape is None or -1 in shape:
        shape = _from_pieces(node) or shape
    return shape is not None and editor.replace_op(node, "Reshape", node.inputs[0], np.array(shape, np.int64))


CONSTANT_RESHAPES = Rule("constant-reshapes", ("Reshape",), _make_shape_constant, "gave {} a constant shape")


def _make_bounds_scalar(node: ir.Node, editor: Editor) -> bool:
    """Make a Range's constant bounds of shape [1] scalars.

    onnxruntime runs such bounds, but refuses to load them once it sees them.
    """
    arrays = [array if (array := array_of(value, 1)) is not None and array.ndim else None for value in node.inputs]
    if all(array is None for array in arrays):
        return False
    bounds = (value if array is None else array.reshape(()) for value, array in zip(node.inputs, arrays, strict=True))
    return editor.replace_op(node, "Range", *bounds)


SCALAR_RANGES = Rule("scalar-ranges", ("Range",), _make_bounds_scalar, "gave {} scalar bounds")
