"""Exact rewrites that steer round bugs in the toolkit."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import operand
from onnxport.passes.editor import Editor, Rule
from onnxport.passes.graph import is_op


def _square_as_power(node: ir.Node, editor: Editor) -> bool:
    """Toolkit 2.5.0 fuses a Mul into the MatMul before it, and never returns if both factors are that MatMul."""
    base = operand(node)
    if base is not node.inputs[1] or not is_op(base.producer(), "MatMul", "Gemm"):
        return False
    return editor.become(node, "Pow", base, np.array(2, (base.dtype or ir.DataType.FLOAT).numpy()))


SQUARE_AS_POWER = Rule("square-as-power", ("Mul",), _square_as_power, "{} squared matrix product(s) now use Pow")
