"""Before opset 13, Softmax and its kin work on all the axes from `axis` on. Since then, on that axis alone."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, operand, static_shape
from onnxport.passes.editor import Editor
from onnxport.passes.opset.adapt import Adapter, crosses, known_rank


def _softmax(node: ir.Node, editor: Editor, current: int) -> object:
    """Adapt Softmax and its kin. Before opset 13 they work on all axes from `axis` on, and since then on that alone."""
    if not crosses(13, current, editor.opset):
        return None
    x = operand(node)
    op = node.op_type
    axis = attribute(node, "axis", -1 if current >= 13 else 1)
    if axis == -1 or (x.shape is not None and all(size == 1 for size in x.shape[axis % len(x.shape) + 1 :])):
        return editor.replace_op(node, op, x, axis=axis if x.shape is None else axis % len(x.shape))
    if current < 13:
        rows = editor.add(node, op, editor.add(node, "Flatten", x, axis=axis), axis=1)
        shape = static_shape(x)
        return editor.replace_op(
            node, "Reshape", rows, np.array(shape, np.int64) if shape else editor.add(node, "Shape", x)
        )
    swap = list(range(known_rank(x)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    last = editor.add(node, op, editor.add(node, "Transpose", x, perm=swap), axis=len(swap) - 1)
    return editor.replace_op(node, "Transpose", last, perm=swap)


ADAPTERS: dict[str, Adapter] = dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax)
