"""Scalar bounds for Range. onnxruntime runs bounds of shape [1], but refuses to load them once it sees them."""

import onnx_ir as ir

from onnxport.passes.constants import array_of
from onnxport.passes.editor import Editor, Rule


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
