"""Writing a graph node by node, from a checkpoint's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import StoredTensor
from onnxport.processing import Array
from onnxport.program.ports import shape_text

OPSET = 17
END = 2**62
Operand = ir.Value | Array | int | float | Sequence[int] | None
"""Python's integers become int64 constants, and its floats float32."""
Port = tuple[ir.DataType, list[int | str]]


class NotUnderstood(Exception):
    """An option or a weight that the builder has no graph for. The text names it."""


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def impose(self, graph: ir.Graph) -> None:
        """Name and type the graph's ports, by position."""
        for values, ports in ((graph.inputs, self.inputs), (graph.outputs, self.outputs)):
            for value, (name, (dtype, shape)) in zip(values, ports.items(), strict=True):
                value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)


class Graph:
    """`graph("Add", x, 1.0)` appends a node and returns its output."""

    def __init__(self, name: str, signature: Signature, weights: Mapping[str, StoredTensor], file: str) -> None:
        self.inputs = [ir.Value(name=port) for port in signature.inputs]
        self.scope = name
        """The start of the names of the next nodes."""
        self._graph = ir.Graph(self.inputs, [], nodes=[], name=name, opset_imports={"": OPSET})
        self._signature, self._file = signature, file
        self._unused = dict(weights)
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}

    def __call__(self, operator: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Operand, **attributes: Any) -> Sequence[ir.Value]:
        values = [each if each is None or isinstance(each, ir.Value) else self._constant(each) for each in inputs]
        node = ir.node(
            operator, values, attributes, num_outputs=count, name=f"{self.scope}/{operator}_{len(self._graph)}"
        )
        for index, output in enumerate(node.outputs):
            output.name = f"{node.name}:{index}"
        self._graph.append(node)
        return node.outputs

    def take(self, key: str, *shape: int) -> StoredTensor:
        """Claim a weight, which must have the shape that the config implies."""
        tensor = self._unused.pop(key, None)
        if tensor is None or tensor.shape != shape or not tensor.dtype.is_floating_point():
            found = "is missing" if tensor is None else f"is {tensor.dtype.name.lower()} {shape_text(tensor.shape)}"
            raise OnnxportError(
                f"In {self._file}, the config asks for {key} with the shape {shape_text(shape)}, and it {found}.",
                "The config and the weights are not of one model. Download or save it again.",
            )
        return tensor

    def weight(self, key: str, *shape: int, reshaped: tuple[int, ...] | None = None) -> ir.Value:
        return self.initializer(key, self.take(key, *shape).float32(reshaped))

    def initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(name, tensor.dtype, list(tensor.shape.numpy()), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def linear(self, x: ir.Value, key: str, *shape: int, bias: bool = True) -> ir.Value:
        """On rows. `shape` is the weight's: outputs, inputs and, for a pointwise convolution, 1.

        Gemm takes the weight as torch stores it, so that it is copied from file to file.
        """
        weight = self.weight(f"{key}.weight", *shape, reshaped=shape[:2])
        return self("Gemm", x, weight, *([self.weight(f"{key}.bias", shape[0])] if bias else []), transB=1)

    def layer_norm(self, x: ir.Value, key: str, width: int) -> ir.Value:
        scale, bias = self.weight(f"{key}.weight", width), self.weight(f"{key}.bias", width)
        return self("LayerNormalization", x, scale, bias, axis=-1, epsilon=1e-5)

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """As a vector of one element."""
        return self("Shape", x, start=axis, end=axis + 1)

    def vector(self, *parts: ir.Value | int) -> ir.Value:
        return self("Concat", *([part] if isinstance(part, int) else part for part in parts), axis=0)

    def slice(self, x: ir.Value, axis: int, start: ir.Value | int, end: ir.Value | int = END) -> ir.Value:
        return self("Slice", x, *([edge] if isinstance(edge, int) else edge for edge in (start, end)), [axis])

    def count(self, end: ir.Value) -> ir.Value:
        """0, 1, ... up to a size."""
        return self("Range", 0, self("Squeeze", end), 1)

    def as_float(self, x: ir.Value) -> ir.Value:
        return self("Cast", x, to=int(ir.DataType.FLOAT))

    def finish(self, *outputs: ir.Value) -> ir.Model:
        if left := [key for key in self._unused if not key.endswith(".num_batches_tracked")]:
            raise NotUnderstood(f"the weight {left[0]}" + (f" and {len(left) - 1} more" if len(left) > 1 else ""))
        self._graph.outputs.extend(outputs)
        self._signature.impose(self._graph)
        model = ir.Model(self._graph, ir_version=8, producer_name="onnxport")
        RemoveUnusedNodesPass()(model)
        return model

    def _constant(self, value: Array | int | float | Sequence[int]) -> ir.Value:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.initializer(f"constant_{len(self._constants)}", ir.tensor(array))
        return self._constants[key]
