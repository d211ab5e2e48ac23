"""Constant folding for large weights. The result is computed when it is written, one weight at a time."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, static_shape, tensor_of
from onnxport.passes.editor import Editor, Rule
from onnxport.passes.simplify.fold_constants import MAX_FOLDED_INPUT
from onnxport.passes.simplify.reshapes import RESHAPERS
from onnxport.passes.simplify.slices import slices_of
from onnxport.passes.simplify.transposes import permutation
from onnxport.processing import Array

_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
}
_MAX_FOLD_DEPTH = 8
"""Each fold calls the one before, so a long chain would run out of stack."""


def _numpy_function(node: ir.Node, dtype: ir.DataType, shape: Sequence[int]) -> Callable[..., Array] | None:
    if node.op_type in RESHAPERS:
        return lambda data, *rest: data.reshape(shape)
    if node.op_type == "Transpose":
        order = permutation(node)
        return lambda data: data.transpose(order)
    if node.op_type == "Concat":
        axis = attribute(node, "axis")
        return lambda *parts: np.concatenate(parts, axis)
    if node.op_type == "Slice":
        parts = slices_of(node)
        if not parts or any(part.step < 1 for part in parts.values()):
            return None
        return lambda data, *rest: data[tuple(parts.get(axis, slice(None)) for axis in range(data.ndim))]
    return _ARITHMETIC[node.op_type] if dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE) else None


def _fold_weight(node: ir.Node, editor: Editor) -> bool:
    """Fold an operation whose inputs are all weights, one of them large, unless the file would grow.

    The result is computed when it is written, one weight at a time.
    """
    inputs = [value for value in node.inputs if value is not None]
    if not all(value.is_initializer() for value in inputs) or (shape := static_shape(node.outputs[0])) is None:
        return False
    tensors = [tensor for value in inputs if (tensor := tensor_of(value)) is not None]
    large = [value for value, tensor in zip(inputs, tensors, strict=False) if tensor.size > MAX_FOLDED_INPUT]
    if len(tensors) < len(inputs) or not large or math.prod(shape) > sum(tensor.size for tensor in tensors):
        return False
    dtype = tensors[0].dtype
    depth = 1 + max(tensor.meta.get("folds", 0) for tensor in tensors)
    if depth > _MAX_FOLD_DEPTH or dtype == ir.DataType.STRING or dtype.bitwidth < 8 or not all(map(_is_freed, large)):
        return False
    if (function := _numpy_function(node, dtype, shape)) is None:
        return False

    def compute() -> ir.TensorProtocol:
        with np.errstate(all="ignore"):
            return ir.Tensor(np.ascontiguousarray(function(*(tensor.numpy() for tensor in tensors))), dtype)

    folded = ir.LazyTensor(compute, dtype, ir.Shape(shape))
    folded.meta["folds"] = depth
    return editor.replace_op(node, "Identity", folded)


def _is_freed(weight: ir.Value) -> bool:
    """Whether the file ends up no larger: the weight has one reader, or is only cut into parts."""
    readers = weight.consumers()
    if len(readers) == 1:
        return True
    parts = [static_shape(reader.outputs[0]) if reader.op_type == "Slice" else None for reader in readers]
    return None not in parts and sum(math.prod(part or []) for part in parts) <= math.prod(static_shape(weight) or [0])


FOLD_WEIGHTS = Rule(
    "fold-weights",
    (*RESHAPERS, "Transpose", "Concat", "Slice", *_ARITHMETIC),
    _fold_weight,
    "folded {} operation(s) on weights",
)
