"""Exact rewrites that steer round bugs in the toolkit."""

import numpy as np
import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.core.route import Job, Pass
from onnxport.passes.graph import is_op, unused_name


def _square_as_power(model: Model, job: Job) -> str | None:
    """Toolkit 2.5.0 fuses a Mul into the MatMul before it, and never returns if both factors are that MatMul."""
    graph, count = model.onnx.graph, 0
    for node in graph:
        base = node.inputs[0] if is_op(node, "Mul") and node.inputs[0] is node.inputs[1] else None
        if base is not None and is_op(base.producer(), "MatMul", "Gemm"):
            two = ir.tensor(np.array(2, (base.dtype or ir.DataType.FLOAT).numpy()))
            exponent = ir.val(unused_name(graph, "two"), const_value=two)
            graph.register_initializer(exponent)
            node.op_type = "Pow"
            node.replace_input_with(1, exponent)
            count += 1
    return f"{count} squared matrix product(s) now use Pow" if count else None


SQUARE_AS_POWER = Pass("square-as-power", _square_as_power)
