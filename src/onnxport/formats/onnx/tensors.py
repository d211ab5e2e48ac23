"""Weights that stay in the file they came from, and a model without them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxport.core.traversal import all_graphs
from onnxport.errors import OnnxportError
from onnxport.formats.files import copy_range
from onnxport.processing import Array

_HOLD_TENSORS = (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS)
SMALL = 1024
"""Tensors below this many bytes stay in memory, where shape inference can read them."""


class FileTensor(ir.ExternalTensor):
    """A little-endian, C-ordered slice of any file, read afresh on each use.

    onnx-ir's own class keeps the file mapped, so that every weight that was looked at stays in the
    process, and it refuses links. The caller has checked that `path` may be read.
    """

    __slots__ = ()

    def __init__(self, path: Path, offset: int, dtype: ir.DataType, shape: ir.Shape, name: str = "") -> None:
        super().__init__(path.name, offset, None, dtype, shape=shape, name=name, base_dir=path.parent)

    def _check_path_containment(self) -> None:
        """onnx-ir's passes call this too, and it would refuse a model that is a link, as in Hugging Face's cache."""

    def numpy(self) -> Array:
        if self.dtype.bitwidth < 8:
            return in_memory(self).numpy()
        return np.frombuffer(self.tobytes(), self.dtype.numpy()).reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.offset or 0)
            data = file.read(self.nbytes)
        if len(data) < self.nbytes:
            raise OnnxportError(f"{self.path} became shorter while it was being read.", "Try again.")
        return data

    def tofile(self, file: Any) -> None:
        copy_range(Path(self.path), self.offset or 0, self.nbytes, file)


def in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return a copy of the tensor that no longer needs its file."""
    proto = onnx.TensorProto(
        name=tensor.name, data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=tensor.tobytes()
    )
    return ir.TensorProtoTensor(proto)


def graphs_of(model: ir.Model) -> list[ir.Graph]:
    """Return the main graph, the bodies of the functions, and all their subgraphs."""
    roots = (model.graph, *(function.graph for function in model.functions.values()))
    return [graph for root in roots for graph in all_graphs(root)]


def swap_tensors(model: ir.Model, swap: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> Callable[[], None]:
    """Replace every tensor, in initializers and in attributes, by `swap(tensor)`. Returns the way to undo that."""
    weights: list[tuple[ir.Value, ir.TensorProtocol]] = []
    attributes: list[tuple[ir.Node, ir.Attr]] = []
    for graph in graphs_of(model):
        weights += [
            (value, value.const_value) for value in graph.initializers.values() if value.const_value is not None
        ]
        attributes += [
            (node, each)
            for node in graph
            for each in node.attributes.data.values()
            if each.type in _HOLD_TENSORS and not each.is_ref()
        ]
    for value, tensor in weights:
        value.const_value = swap(tensor)
    for node, each in attributes:
        swapped = swap(each.value) if each.type == ir.AttributeType.TENSOR else [*map(swap, each.value)]
        node.attributes[each.name] = ir.Attr(each.name, each.type, swapped)

    def undo() -> None:
        for value, tensor in weights:
            value.const_value = tensor
        for node, each in attributes:
            node.attributes[each.name] = each

    return undo


MARK = "onnxport-weight:"


class Skeleton:
    """A model as a protobuf without its weights, for the parts of onnx that take nothing else.

    `proto` refers to each large tensor by its index in `weights`.
    """

    def __init__(self, model: ir.Model) -> None:
        self.weights: list[ir.TensorProtocol] = []
        undo = swap_tensors(model, self._take_out)
        try:
            self.proto = ir.serde.serialize_model(model)
        finally:
            undo()

    def weight_of(self, tensor: onnx.TensorProto) -> ir.TensorProtocol | None:
        """Return the weight that a tensor of `proto` stands for, or None if it holds its own data."""
        location = tensor.external_data[0].value if tensor.external_data else ""
        return self.weights[int(location.removeprefix(MARK))] if location.startswith(MARK) else None

    def _take_out(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        if tensor.nbytes < SMALL:
            external = isinstance(tensor, ir.ExternalTensor)
            return ir.tensor(tensor.numpy().copy(), tensor.dtype, tensor.name) if external else tensor
        self.weights.append(tensor)
        location = f"{MARK}{len(self.weights) - 1}"
        shape = ir.Shape(tensor.shape.numpy())
        return ir.ExternalTensor(location, None, None, tensor.dtype, shape=shape, name=tensor.name or "")
