"""Finding the activation function that follows a tensor, whichever way the graph spells it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, tensor_of
from onnxport.passes.graph import is_op
from onnxport.processing import Array

Function = Callable[[Array], Array]


@dataclass(frozen=True)
class Activation:
    name: str
    """The ONNX operator, or `SiLU`."""
    nodes: tuple[ir.Node, ...]
    function: Function | None
    """None where it differs by channel, as PRelu does."""

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def sigmoid(values: Array) -> Array:
    result: Array = 0.5 + 0.5 * np.tanh(0.5 * values)
    return result


def activation_after(value: ir.Value) -> Activation | None:
    """Return the activation function that is the only reader of `value`, if there is one."""
    readers = list(value.consumers())
    if value.is_graph_output() or not readers or any(node.graph is not value.graph for node in readers):
        return None
    if len(readers) == 2:
        return _gated(value, *readers) or _gated(value, *reversed(readers))
    node = readers[0]
    if len(readers) > 1 or node.inputs[0] is not value:
        return None
    if is_op(node, "PRelu") and tensor_of(node.inputs[1]) is not None:
        return Activation("PRelu", (node,), None)
    function = function_of(node)
    return Activation(node.op_type, (node,), function) if function else None


def _gated(value: ir.Value, gate: ir.Node, product: ir.Node) -> Activation | None:
    """Match x * sigmoid(x), and x * hardsigmoid(x)."""
    opened = gate.outputs[0]
    if not is_op(gate, "Sigmoid", "HardSigmoid") or not is_op(product, "Mul") or set(product.inputs) != {value, opened}:
        return None
    if len(opened.uses()) > 1 or opened.is_graph_output() or (function := function_of(gate)) is None:
        return None
    if is_op(gate, "HardSigmoid") and not math.isclose(attribute(gate, "alpha", 0.2), 1 / 6, rel_tol=1e-4):
        return None
    return Activation("SiLU" if is_op(gate, "Sigmoid") else "HardSwish", (gate, product), lambda x: x * function(x))


def function_of(node: ir.Node) -> Function | None:
    """Return what an activation node does to each value, or None for any other node."""
    if node.domain not in ("", "ai.onnx"):
        return None
    match node.op_type:
        case "Relu":
            return lambda x: np.maximum(x, 0)
        case "LeakyRelu":
            return lambda x: np.where(x > 0, x, x * attribute(node, "alpha", 0.01))
        case "Clip" if bounds := _bounds(node):
            return lambda x: np.clip(x, *bounds)
        case "Sigmoid":
            return sigmoid
        case "Tanh":
            return np.tanh
        case "HardSigmoid":
            return lambda x: np.clip(attribute(node, "alpha", 0.2) * x + attribute(node, "beta", 0.5), 0, 1)
        case "HardSwish":
            return lambda x: x * np.clip(x / 6 + 0.5, 0, 1)
        case "Gelu":
            return lambda x: x * sigmoid(1.702 * x)  # Close enough to weigh an error.
    return None


def _bounds(clip: ir.Node) -> tuple[float, float] | None:
    """Return the limits of a Clip, or None if they are computed at run time."""
    limits = [-math.inf, math.inf]
    for index in (1, 2):
        if (value := input_of(clip, index)) is not None:
            if (array := array_of(value, 1)) is None:
                return None
            limits[index - 1] = float(array.item())
    return limits[0], limits[1]
