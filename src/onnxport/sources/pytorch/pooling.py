"""Adaptive average pooling in ONNX, exact at any size.

Where the bins do not divide an axis, they differ in size and overlap, and no AveragePool computes that. A product with
an averaging matrix does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

from onnxport.passes.axis_products import averaging_matrix

op: Any = opset18


def translations() -> dict[Any, Callable[..., Any]]:
    """Return our ONNX forms of torch's adaptive pools, for the exporter's table."""
    aten = torch.ops.aten
    names = ("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
    return {getattr(aten, name).default: _pool for name in (*names, "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")}


def _pool(x: Any, output_size: Sequence[int]) -> Any:
    bins, rank = list(output_size), len(x.shape)
    lengths = list(x.shape)[-len(bins) :]
    pairs = list(zip(lengths, bins, strict=True))
    if all(isinstance(count, int) and count == 1 for count in bins):
        return _batched(op.GlobalAveragePool, x, rank - len(bins))
    if all(isinstance(length, int) and isinstance(count, int) and length % count == 0 for length, count in pairs):
        kernel = [length // count for length, count in pairs]
        if max(kernel) == 1:
            return op.Identity(x)
        return _batched(lambda value: op.AveragePool(value, kernel_shape=kernel, strides=kernel), x, rank - len(bins))

    pooled = x
    for axis, (length, count) in reversed(list(enumerate(pairs, rank - len(bins)))):
        if not (isinstance(length, int) and isinstance(count, int)):
            matrix = _matrix_at_run_time(x, axis, count)
        elif length != count:
            matrix = op.Constant(value=ir.tensor(averaging_matrix(length, count).astype(x.dtype.numpy())))
        else:
            continue
        # The matrix is always the second operand, which is the only constant one that NPUs take.
        swap = list(range(rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        if axis == rank - 1:
            pooled = op.MatMul(pooled, matrix)
        else:
            pooled = op.Transpose(op.MatMul(op.Transpose(pooled, perm=swap), matrix), perm=swap)
    return pooled


def _batched(pool: Callable[[Any], Any], x: Any, leading_axes: int) -> Any:
    """Apply a pool, and add the batch axis that ONNX's pools need if PyTorch's input has none."""
    return pool(x) if leading_axes == 2 else op.Squeeze(pool(op.Unsqueeze(x, [0])), [0])


def _matrix_at_run_time(x: Any, axis: int, count: Any) -> Any:
    """`averaging_matrix` as nodes, for a dynamic dimension."""
    zero, one = op.Constant(value_int=0), op.Constant(value_int=1)
    length = op.Squeeze(op.Shape(x, start=axis, end=axis + 1))
    bins = op.Constant(value_int=count) if isinstance(count, int) else op.Squeeze(count)
    position = op.Mul(op.Unsqueeze(op.Range(zero, length, one), [1]), bins)
    start = op.Mul(op.Range(zero, bins, one), length)
    inside = op.And(op.Greater(op.Add(position, bins), start), op.Less(position, op.Add(start, length)))
    weights = op.Cast(inside, to=x.dtype)
    return op.Div(weights, op.ReduceSum(weights, [0]))


class PoolByMatrices(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """The same for the older exporter, which is shown the products in place of the pool."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        name = getattr(function, "__name__", "")
        if not name.startswith("adaptive_avg_pool") or not arguments:
            return result
        x = arguments[0]
        sizes = {axis: (int(x.shape[axis]), int(result.shape[axis])) for axis in range(-1, -1 - int(name[-2]), -1)}
        if all(length % bins == 0 for length, bins in sizes.values()):
            return result
        for axis, (length, bins) in sizes.items():
            matrix = torch.tensor(averaging_matrix(length, bins), dtype=x.dtype)
            x = x @ matrix if axis == -1 else (x.transpose(axis, -1) @ matrix).transpose(axis, -1)
        return x
