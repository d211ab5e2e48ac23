"""LSTM, GRU and RNN, written out step by step. The steps share their weights in the file."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.errors import RunError
from onnxport.passes.constants import array_of, attribute, input_of, operand, static_shape
from onnxport.passes.editor import Editor, Rule, release
from onnxport.passes.graph import is_used, node_text
from onnxport.processing import Array
from onnxport.targets.litert.passes.layers import reshaped

MAX_STEPS = 512
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
State = list[ir.Value]
"""The hidden state, and for an LSTM the cell. Each is [batch, hidden]."""


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Each list has an entry for each gate, in ONNX's order."""

    op: Callable[..., ir.Value]
    weights: list[ir.Value]
    biases: list[ir.Value]
    """With `weights`, those for the hidden state."""
    resets_after_product: bool

    def product(self, gate: int, hidden: ir.Value) -> ir.Value:
        return self.op("Gemm", hidden, self.weights[gate], self.biases[gate], transB=1)

    def gate(self, function: str, gate: int, fed: list[ir.Value], hidden: ir.Value) -> ir.Value:
        return self.op(function, self.op("Add", fed[gate], self.product(gate, hidden)))

    def rnn(self, fed: list[ir.Value], state: State) -> State:
        return [self.gate("Tanh", 0, fed, state[0])]

    def gru(self, fed: list[ir.Value], state: State) -> State:
        op, (hidden,) = self.op, state
        update, reset = (self.gate("Sigmoid", gate, fed, hidden) for gate in range(2))
        if self.resets_after_product:
            new = op("Tanh", op("Add", fed[2], op("Mul", reset, self.product(2, hidden))))
        else:
            new = self.gate("Tanh", 2, fed, op("Mul", reset, hidden))
        return [op("Add", new, op("Mul", update, op("Sub", hidden, new)))]

    def lstm(self, fed: list[ir.Value], state: State) -> State:
        op, (hidden, cell) = self.op, state
        writing, reading, keeping = (self.gate("Sigmoid", gate, fed, hidden) for gate in range(3))
        cell = op("Add", op("Mul", keeping, cell), op("Mul", writing, self.gate("Tanh", 3, fed, hidden)))
        return [op("Mul", reading, op("Tanh", cell)), cell]


def _is_plain(node: ir.Node, steps: int, directions: int) -> bool:
    usual = _ACTIVATIONS[node.op_type] * directions
    lengths = array_of(input_of(node, 4)) if input_of(node, 4) else np.array(steps)
    has_settings = any(attribute(node, name) for name in ("clip", "input_forget", "layout")) or input_of(node, 7)
    is_whole = lengths is not None and bool((lengths == steps).all())
    return is_whole and not has_settings and attribute(node, "activations", usual) == usual


def _direction(node: ir.Node, editor: Editor, weights: list[Array], side: int) -> tuple[list[ir.Value], State]:
    """Add the steps of one direction. Return the hidden state after each step of the input, and the last state."""
    op = partial(editor.add, node)
    steps, batch, features = static_shape(operand(node)) or []
    hidden = weights[1].shape[2]
    own, recurrent = (each[side].reshape(-1, hidden, each.shape[2]) for each in weights[:2])
    own_biases, biases = weights[2][side].reshape(2, -1, hidden)
    rows = reshaped(node, editor, operand(node), -1, features)
    fed = [op("Gemm", rows, *gate, transB=1) for gate in zip(own, own_biases, strict=True)]
    constants = ([editor.constant(node, each) for each in arrays] for arrays in (recurrent, biases))
    cell = _Cell(op, next(constants), next(constants), bool(attribute(node, "linear_before_reset")))
    zeros = editor.constant(node, np.zeros((batch, hidden), own.dtype))
    given = [input_of(node, index) for index in ((5, 6) if node.op_type == "LSTM" else (5,))]
    state = [op("Gather", value, np.array(side)) if value else zeros for value in given]
    is_reversed = side == 1 or attribute(node, "direction") == "reverse"
    results = {}
    for step in range(steps)[:: -1 if is_reversed else 1]:
        bounds = np.array([step * batch]), np.array([(step + 1) * batch])
        state = getattr(cell, node.op_type.lower())([op("Slice", each, *bounds) for each in fed], state)
        results[step] = state[0]
    return [results[step] for step in range(steps)], state


def _unroll(node: ir.Node, editor: Editor) -> bool:
    shape = static_shape(operand(node))
    weights = [array for value in node.inputs[1:4] if (array := array_of(value, sys.maxsize)) is not None]
    if not shape or len(weights) < 2 + bool(input_of(node, 3)) or not _is_plain(node, shape[0], len(weights[0])):
        return False
    steps, batch, _ = shape
    directions, gates, hidden = weights[1].shape
    if steps > MAX_STEPS:
        raise RunError(
            f"{node_text(node)} has {steps} steps, and for LiteRT it may have {MAX_STEPS}.",
            "Give a shorter input with --shape.",
        )
    weights.append(np.zeros((directions, 2 * gates), weights[0].dtype))
    sequences, states = zip(*(_direction(node, editor, weights, side) for side in range(directions)), strict=True)
    parts = [[value for step in zip(*sequences, strict=True) for value in step], *zip(*states, strict=True)]
    for index, (output, values) in enumerate(zip(node.outputs, parts, strict=False)):
        if is_used(output):
            sizes = (directions, batch, hidden) if index else (steps, directions, batch, hidden)
            result = reshaped(node, editor, editor.add(node, "Concat", *values, axis=0), *sizes)
            result.name, output.name = output.name, result.name
            output.replace_all_uses_with(result, replace_graph_outputs=True)
    release(node.outputs)
    return True


UNROLL = Rule("unroll", tuple(_ACTIVATIONS), _unroll, "wrote out the steps of {} recurrent layer(s)")
