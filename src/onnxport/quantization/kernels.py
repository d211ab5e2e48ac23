"""Functions that exporters write as several nodes, and that a runtime finds again and computes as one kernel."""

from itertools import takewhile

import onnx_ir as ir

from onnxport.passes.constants import operand, tensor_of
from onnxport.passes.graph import is_op


def inside_gelu(erf: ir.Node) -> list[ir.Value]:
    """Return the inner tensors of `0.5 * x * (1 + erf(x / sqrt(2)))`. Without that form around `erf`, there is none."""
    scaling = operand(erf).producer() if is_op(erf, "Erf") else None
    if scaling is None or not is_op(scaling, "Div", "Mul") or len(arguments := _variables(scaling)) != 1:
        return []
    nodes = [scaling, *_followed_by(scaling, "Erf", "Add", "Mul")]
    if len(nodes) < 4 or len(_variables(nodes[2])) != 1:
        return []
    inside = [node.outputs[0] for node in nodes[:3]]
    others = [value for value in _variables(nodes[3]) if value is not inside[-1]]
    if others == arguments:  # The half comes last.
        return [*inside, nodes[3].outputs[0]] if _constant_steps(nodes[3], "Mul") else []
    half = others[0].producer() if others else None
    return [*inside, *others] if half and is_op(half, "Mul") and _variables(half) == arguments else []


def inside_layer_norm(mean: ir.Node) -> list[ir.Value]:
    """Return the inner tensors of a layer normalisation that starts with the ReduceMean `mean`, if there is one."""
    centring = _followed_by(mean, "Sub") if is_op(mean, "ReduceMean") else []
    if not centring or operand(centring[0]) is not operand(mean):
        return []
    centred = centring[0].outputs[0]
    square = next((node for node in centred.consumers() if is_op(node, "Pow", "Mul")), None)
    rest = _followed_by(square, "ReduceMean", "Add", "Sqrt", "Div") if square else []
    if square is None or len(rest) < 4 or set(centred.consumers()) != {square, rest[-1]}:
        return []
    nodes = [mean, *centring, square, *rest, *_constant_steps(rest[-1], "Mul", "Add")]
    return [node.outputs[0] for node in nodes[:-1]]


def layer_norm_readers(mean: ir.Node) -> list[ir.Node]:
    """Return the two nodes that read the input of a layer normalisation that starts with `mean`, if there is one."""
    return [mean, *_followed_by(mean, "Sub")] if inside_layer_norm(mean) else []


def _variables(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value and tensor_of(value) is None]


def _followed_by(node: ir.Node, *op_types: str) -> list[ir.Node]:
    """Return the nodes after `node`, for as long as each has the next of these types and is the only reader."""
    found = []
    for op_type in op_types:
        readers = node.outputs[0].consumers()
        if len(readers) != 1 or node.outputs[0].is_graph_output() or not is_op(readers[0], op_type):
            break
        node = readers[0]
        found.append(node)
    return found


def _constant_steps(node: ir.Node, *op_types: str) -> list[ir.Node]:
    """As `_followed_by`, for nodes whose other operand is a constant."""
    return list(takewhile(lambda each: len(_variables(each)) == 1, _followed_by(node, *op_types)))
