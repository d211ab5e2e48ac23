"""One ONNX node, with its inputs as LiteRT holds them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, operand
from onnxport.passes.graph import is_op, is_used
from onnxport.processing import Array
from onnxport.targets.litert.graph import Grid, Unsupported
from onnxport.targets.litert.views import View

_OFFSETS = {"int8": 0, "uint8": 128}


def grid_of(node: ir.Node) -> Grid:
    """Return the int8 grid of a QuantizeLinear. uint8 is the same with another zero point."""
    scale = array_of(node.inputs[1], 1)
    if input_of(node, 2):
        zero_point = array_of(node.inputs[2], 1)
    else:
        zero_point = np.zeros(1, ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8).numpy())
    if scale is None or zero_point is None or zero_point.dtype.name not in _OFFSETS:
        raise Unsupported("a quantised tensor must have 8 bits and one fixed scale")
    return Grid(float(scale.item()), int(zero_point.item()) - _OFFSETS[zero_point.dtype.name])


def _grid_after(value: ir.Value) -> Grid | None:
    """Return the grid to which every reader rounds the value, at once or after a Relu or a Clip."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output():
        return None
    if is_op(readers[0], "Relu", "Clip"):
        return _grid_after(readers[0].outputs[0])
    return grid_of(readers[0]) if is_op(readers[0], "QuantizeLinear") else None


@dataclass
class Site:
    node: ir.Node
    views: Mapping[ir.Value, View]
    half_weights: bool
    """Whether the weights of layers are stored in fp16."""

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def has(self, index: int) -> bool:
        return input_of(self.node, index) is not None

    def view(self, index: int = 0) -> View:
        """Return an input as it is. For an operator that only moves values."""
        return self.views[operand(self.node, index)]

    def floats(self, index: int = 0) -> View:
        """Return an input that is not quantised. For an operator that has no int8 kernel."""
        return self.view(index).on_grid(None)

    def operand(self, index: int = 0) -> View:
        """Return an input in int8 if the node has a `grid`, and else in float."""
        return self.view(index) if self.grid else self.floats(index)

    @cached_property
    def grid(self) -> Grid | None:
        """That of the output, if the graph rounds it, and also every float input that is no constant."""
        tensors = [self.views[value].tensor for value in self.node.inputs if value]
        is_float = any(tensor.dtype == np.float32 and tensor.data is None for tensor in tensors)
        return None if is_float else _grid_after(self.node.outputs[0])

    def is_constant(self, index: int) -> bool:
        return self.view(index).tensor.data is not None

    def array(self, index: int, what: str) -> Array:
        """Return an input that must be a constant. `what` names it for the message."""
        data = self.floats(index).arranged().tensor.data
        if data is None:
            raise Unsupported(f"its {what} must be constant")
        return data

    def integers(self, index: int, what: str, default: Sequence[int] = ()) -> list[int]:
        return [int(each) for each in (self.array(index, what).ravel() if self.has(index) else default)]

    def require_one_output(self) -> None:
        if any(map(is_used, self.node.outputs[1:])):
            raise Unsupported("only its first output may be used")


Converter = Callable[[Site], View | Sequence[View]]
"""Adds the operators for a node, and returns its outputs."""
