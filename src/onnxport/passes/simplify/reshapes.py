"""A chain of operators that only change the shape into one Reshape."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, integers
from onnxport.passes.editor import Editor, Rule, attributes_of, sole_producer

RESHAPERS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def absolute_shape(value: ir.Value) -> list[int] | None:
    """A shape for Reshape that gives this value whatever the input's shape was: no zero, and one -1 at most."""
    if value.shape is None:
        return None
    sizes = [size if isinstance(size, int) else -1 for size in value.shape]
    return sizes if sizes.count(-1) <= 1 and 0 not in sizes else None


def _merge_reshapes(node: ir.Node, editor: Editor) -> bool:
    """Merge two operators that only change the shape into one Reshape, where nothing else reads the first."""
    if (earlier := sole_producer(node, 0, *RESHAPERS)) is None:
        return False
    if node.op_type == "Reshape":
        shape = integers(node, "shape", 1)
        if attribute(node, "allowzero", 0) or (shape is not None and 0 not in shape):  # 0 copies an input size.
            return editor.replace_op(node, "Reshape", earlier.inputs[0], node.inputs[1], **attributes_of(node))
    shape = absolute_shape(node.outputs[0])
    return shape is not None and editor.replace_op(node, "Reshape", earlier.inputs[0], np.array(shape, np.int64))


MERGE_RESHAPES = Rule("merge-reshapes", RESHAPERS, _merge_reshapes, "merged {}")
