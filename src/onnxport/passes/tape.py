"""Building a graph with onnx-ir's `Tape`.

onnxscript's builder is called in the same way, but it needs 30 MiB more and looks up a schema for every node.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.processing import Array

Constant = Array | int | float | Sequence[int] | Sequence[float]


class OpTape(ir.tape.Tape):
    """A tape whose operators are methods: `op.Add(x, 1.0)` appends a node to the graph and returns its output.

    An input may be a literal, as for `constant`. Keywords are attributes. For several outputs, use `op_multi_out`.
    """

    def __init__(self, graph: ir.Graph, scope: str) -> None:
        super().__init__(graph)
        self.graph = graph
        self.scope = scope
        """The prefix of the next names, by which a node can be traced to its layer."""
        self._numbers = itertools.count()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.call, op_type)

    def call(self, op_type: str, *inputs: ir.Value | Constant, **attributes: Any) -> ir.Value:
        """Append a node of an operator that is only known by name, and return its output."""
        values = [each if isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        name = self._name(op_type)
        return self.op(op_type, values, attributes, name=name, output=ir.Value(name=name))

    def constant(self, literal: Constant) -> ir.Value:
        """Return the initializer with this content. Floats become float32, and Python's integers int64."""
        array = np.array(literal, order="C")
        if array.dtype.kind == "f":
            array = array.astype(np.float32, copy=False)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.initializer(ir.tensor(array), self._name("constant"))
        return self._constants[key]

    def _name(self, kind: str) -> str:
        return f"{self.scope}/{kind}_{next(self._numbers)}"


def start_graph(name: str, inputs: Sequence[ir.Value], opset: int, scope: str = "input") -> OpTape:
    """Return a tape on a new graph that has only its inputs."""
    return OpTape(ir.Graph(inputs, [], nodes=[], opset_imports={"": opset}, name=name), scope)


def zeros(op: OpTape, shape: ir.Value | Sequence[int], dtype: type[np.generic]) -> ir.Value:
    """Make a tensor of zeros at run time, so that the file does not store it."""
    return op.ConstantOfShape(shape, value=ir.tensor(np.zeros(1, dtype)))
