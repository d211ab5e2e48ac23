"""Writing standard operators one after the other."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

OPSET = 18


def empty_graph(inputs: list[ir.Value], name: str, opset: int = OPSET) -> ir.Graph:
    return ir.Graph(inputs, [], nodes=[], opset_imports={"": opset}, name=name)


class Builder:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.scope = "input"
        """Starts the name of what is written next, so that a node can be traced to its layer."""
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}
        self._count = 0

    def __call__(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(op, inputs, attributes, name=self._name(op))
        node.outputs[0].name = node.name
        self.graph.append(node)
        return node.outputs[0]

    def constant(self, values: Any, dtype: DTypeLike = np.int64) -> ir.Value:
        array = np.array(values, dtype, order="C")
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = ir.val(self._name("constant"), const_value=ir.tensor(array))
            self.graph.register_initializer(self._constants[key])
        return self._constants[key]

    def zeros(self, shape: ir.Value, dtype: DTypeLike) -> ir.Value:
        return self("ConstantOfShape", shape, value=ir.tensor(np.zeros(1, dtype)))

    def behind_zero_row(self, matrix: ir.Value) -> ir.Value:
        return self("Pad", matrix, self.constant([1, 0, 0, 0]))

    def _name(self, what: str) -> str:
        self._count += 1
        return f"{self.scope}/{what}_{self._count}"
