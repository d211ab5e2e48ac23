"""The magnitude of a spectrum, sqrt(a^2 + b^2), in a form that fp16 can compute.

Squares have twice the range of their bases. Those of quiet audio are lost below 6e-8, and those above 256 overflow.
"""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, operand
from onnxport.passes.editor import Editor, Rule
from onnxport.passes.graph import is_op


def _base_of_square(value: ir.Value | None) -> ir.Value | None:
    node = value.producer() if value else None
    if node and is_op(node, "Mul") and node.inputs[0] is node.inputs[1]:
        return node.inputs[0]
    exponent = array_of(node.inputs[1]) if node and is_op(node, "Pow") else None
    is_square = exponent is not None and exponent.size == 1 and exponent.ndim <= 1 and exponent.item() == 2
    return node.inputs[0] if node and is_square else None


def _scale_magnitude(root: ir.Node, editor: Editor) -> bool:
    """Write it as m * sqrt((a / m)^2 + (b / m)^2), where m is |a| + |b| and the smallest normal number of fp16."""
    total = operand(root).producer()
    if total is None or not is_op(total, "Add") or root.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    first, second = map(_base_of_square, total.inputs)
    if first is None or second is None:
        return False
    # An NPU has LeakyRelu, and may lack Abs.
    sizes = [editor.add(root, "LeakyRelu", part, alpha=-1.0) for part in (first, second)]
    scale = editor.add(root, "Add", editor.add(root, "Add", *sizes), np.array(np.finfo(np.float16).tiny, np.float32))
    shares = [editor.add(root, "Div", part, scale) for part in (first, second)]
    squares = editor.add(root, "Add", *(editor.add(root, "Mul", share, share) for share in shares))
    return editor.replace_op(root, "Mul", editor.add(root, "Sqrt", squares), scale)


SCALE_MAGNITUDES = Rule(
    "scale-magnitudes", ("Sqrt",), _scale_magnitude, "scaled {} root(s) of a sum of squares into the range of fp16"
).as_pass()
