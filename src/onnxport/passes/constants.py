"""Reading what is constant about a node, whichever way its opset writes it."""

from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.processing import Array


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    """Return an optional input of the node, or None if it is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Return an input that the node must have."""
    value = node.inputs[index]
    assert value is not None
    return value


def tensor_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the weight behind a value without reading it, or None if the value is not constant."""
    if value is None or value.is_graph_input():
        return None
    node = value.producer()
    if node is None:
        return value.const_value
    return ir.convenience.get_const_tensor(value) if node.op_type == "Constant" else None


def array_of(value: ir.Value | None, largest: int = 1 << 16) -> Array | None:
    """Return the contents of a constant with at most `largest` elements, or else None.

    The default admits parameters, and no weight matrices.
    """
    tensor = tensor_of(value)
    return _read(tensor) if tensor is not None and tensor.size <= largest else None  # type: ignore[arg-type]


@lru_cache(maxsize=64)
def _read(tensor: ir.TensorProtocol) -> Array:
    """Read a tensor, with a cache, since one constant may have thousands of readers."""
    return tensor.numpy()


def integers(node: ir.Node, name: str, index: int, default: list[int] | None = None) -> list[int] | None:
    """Read a list that is the attribute `name` in old opsets, and the input at `index` in new ones.

    Return `default` if the node has neither, and None if the list is computed at run time.
    """
    if name in node.attributes:
        return list(node.attributes[name].as_ints())
    if (value := input_of(node, index)) is None:
        return default
    array = array_of(value)
    return None if array is None else [int(number) for number in np.ravel(array)]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return the value of an attribute, with a sequence as a list."""
    value = node.attributes[name].value if name in node.attributes else default
    return list(value) if isinstance(value, tuple) else value


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def static_shape(value: ir.Value | None) -> list[int] | None:
    """Return the value's shape if every size is known, or else None."""
    if value is None or value.shape is None:
        return None
    sizes = [size for size in value.shape if isinstance(size, int) and size >= 0]
    return sizes if len(sizes) == len(value.shape) else None


def size_along(value: ir.Value | None, axis: int) -> int | None:
    """Return the value's size along an axis, or None if that is not known."""
    if value is None or value.shape is None or not -len(value.shape) <= axis < len(value.shape):
        return None
    size = value.shape[axis]
    return size if isinstance(size, int) and size >= 0 else None


def same_size(first: int | ir.SymbolicDim, second: int | ir.SymbolicDim) -> bool:
    """Whether two sizes are known to be equal."""
    if isinstance(first, int) or isinstance(second, int):
        return isinstance(first, int) and isinstance(second, int) and first == second >= 0
    return first.value not in (None, "?") and first.value == second.value


def per_channel(array: Array, rank: int, channels: int) -> Array | None:
    """Return the array as one float64 for each channel, if that is all that broadcasting makes of it."""
    shape = (1,) * (rank - array.ndim) + array.shape
    if len(shape) != rank or rank < 2 or shape[1] not in (1, channels) or array.size != shape[1]:
        return None
    return np.broadcast_to(array.reshape(-1), channels).astype(np.float64)
