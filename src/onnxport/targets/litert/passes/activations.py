"""Finding the activation functions that an exporter wrote as several nodes. LiteRT has one kernel for each.

Exporters spell them in many ways, so the nodes are known by what they compute.
"""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, rank_of, tensor_of
from onnxport.passes.editor import Editor, Rule
from onnxport.passes.graph import is_op
from onnxport.passes.observe import evaluate, evaluate_operator

_PARTS = ("Add", "Clip", "Div", "Erf", "HardSigmoid", "Mul", "Pow", "Tanh")
_CURVES = ("Clip", "Erf", "HardSigmoid", "Tanh")
_MAX_NODES = 10
_FUNCTIONS: tuple[tuple[str, dict[str, object]], ...] = (
    ("HardSwish", {}),
    ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
    ("Gelu", {}),
    ("Gelu", {"approximate": "tanh"}),
)
_SIZES = np.concatenate([np.linspace(0, 8, 257), np.geomspace(8, 1e9, 32)])
_POINTS = np.concatenate([-_SIZES, _SIZES]).astype(np.float32)
_ROUNDING = 1e-6


def _function_that_ends_in(last: ir.Node) -> tuple[ir.Value, list[ir.Node]] | None:
    """Return a tensor and the fewest nodes that make the output of `last` from it alone, with a curve among them."""
    nodes = [last]
    while len(nodes) <= _MAX_NODES:
        made = {node.outputs[0] for node in nodes}
        read = list({v: None for node in nodes for v in node.inputs if v and v not in made and tensor_of(v) is None})
        if len(read) == 1 and any(is_op(node, *_CURVES) for node in nodes):
            return read[0], nodes[::-1]
        inner = [v.producer() for v in read if set(v.consumers()) <= set(nodes) and not v.is_graph_output()]
        if (earlier := next((node for node in inner if is_op(node, *_PARTS)), None)) is None:
            return None
        nodes.append(earlier)
    return None


def _fuse(node: ir.Node, editor: Editor) -> bool:
    if (found := _function_that_ends_in(node)) is None or found[0].dtype != ir.DataType.FLOAT:
        return False
    argument, nodes = found
    feeds = {argument: _POINTS}
    for value in (value for each in nodes for value in each.inputs if value and tensor_of(value) is not None):
        scalar = array_of(value, 1)
        if scalar is None or scalar.ndim > (rank_of(argument) or 0):
            return False
        feeds[value] = scalar.reshape(())
    if (actual := evaluate(nodes, feeds, editor.opset)) is None:
        return False
    for op_type, attributes in _FUNCTIONS:
        expected = evaluate_operator(op_type, [_POINTS], attributes, editor.opset)
        if expected is not None and np.allclose(actual, expected, rtol=_ROUNDING, atol=_ROUNDING):
            return editor.replace_op(node, op_type, argument, **attributes)
    return False


FUSE_ACTIVATIONS = Rule("fuse-activations", ("Mul", "Div"), _fuse, "wrote {} activation function(s) as one node each")
