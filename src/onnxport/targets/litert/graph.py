"""A LiteRT graph. Each tensor knows its operator, so the outputs stand for the whole, and unused work drops out."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from onnxport.processing import Array

Shape = tuple[int, ...]
MAX_RANK = 4
"""Every kernel and every NPU takes this many axes. Axes are merged for an operator that would have more."""
_numbers = itertools.count()


class Unsupported(Exception):
    """LiteRT's built-in operators cannot do what a node does. The argument completes "because ..."."""


@dataclass(frozen=True)
class Grid:
    """An integer q stands for (q - zero_point) * scale."""

    scale: float
    zero_point: int

    @classmethod
    def covering(cls, values: Array) -> Self:
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        scale = float(np.float32((high - low) / 255)) or 1.0
        return cls(scale, round(-128 - low / scale))

    @property
    def range(self) -> tuple[float, float]:
        return (-128 - self.zero_point) * self.scale, (127 - self.zero_point) * self.scale

    def times(self, factor: float) -> Self:
        """Return the grid on which a product with a positive factor keeps its integers."""
        return replace(self, scale=float(np.float32(self.scale * factor)))

    def levels(self, values: Array | float) -> Array:
        levels = np.rint(np.asarray(values, np.float64) / self.scale) + self.zero_point
        return np.asarray(levels.clip(-128, 127), np.int8)


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: np.dtype[Any]
    grid: Grid | None = None
    data: Array | None = None
    """Only a constant has it."""
    channel_scales: tuple[int, Array] | None = None
    """For integer weights: an axis, and a scale for each place along it."""
    producer: "Operator | None" = None


@dataclass(eq=False)
class Operator:
    code: str
    """Its name in the schema's `BuiltinOperator`."""
    inputs: Sequence[Tensor]
    options: dict[str, Any]
    """By the names of the schema's fields."""
    outputs: list[Tensor] = field(default_factory=list)
    node: str | None = None
    """The source's name for the node that it belongs to."""
    number: int = field(default_factory=lambda: next(_numbers))

    def output(self, shape: Sequence[int], dtype: DTypeLike, grid: Grid | None = None) -> Tensor:
        """Add an output, and return it."""
        self.outputs.append(Tensor(tuple(map(int, shape)), np.dtype(dtype), grid, producer=self))
        return self.outputs[-1]


def operators_behind(outputs: Sequence[Tensor]) -> list[Operator]:
    """Return the operators that these tensors need, in an order in which they can run."""
    found: set[Operator] = set()
    waiting = list(outputs)
    while waiting:
        operator = waiting.pop().producer
        if operator and operator not in found:
            found.add(operator)
            waiting += operator.inputs
    return sorted(found, key=lambda operator: operator.number)


def constant(values: Any, dtype: DTypeLike | None = None, grid: Grid | None = None) -> Tensor:
    array = np.asarray(values, dtype)
    return Tensor(array.shape, array.dtype, grid, array)


def indices(values: Any) -> Tensor:
    return constant(values, np.int32)


def compute(
    code: str, inputs: Sequence[Tensor], shape: Sequence[int], grid: Grid | None = None, /, **options: Any
) -> Tensor:
    """Add an operator whose output has the type of its first input. Without `grid`, it keeps that input's grid."""
    return Operator(code, inputs, options).output(shape, inputs[0].dtype, grid or inputs[0].grid)


def made_by(tensor: Tensor, *codes: str) -> Operator | None:
    return tensor.producer if tensor.producer and tensor.producer.code in codes else None


def copy(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a new tensor with the same values, in the same order."""
    # A constant without values would count as an input, so a scalar's shape is only in the options.
    return compute("RESHAPE", [tensor, indices(shape)] if shape else [tensor], shape, newShape=list(shape))


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if tensor.shape == tuple(shape):
        return tensor
    if tensor.data is not None:
        return constant(tensor.data.reshape(shape), grid=tensor.grid)
    earlier = made_by(tensor, "RESHAPE")
    return reshape(earlier.inputs[0], shape) if earlier else copy(tensor, shape)


def transpose(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Return the tensor with its axes in this order. Where no value moves, that is only a new shape."""
    if tensor.data is not None:
        return constant(tensor.data.transpose(order), grid=tensor.grid)
    shape = [tensor.shape[axis] for axis in order]
    long_axes = [axis for axis, size in enumerate(tensor.shape) if size != 1]
    runs: list[list[int]] = []
    for place in (long_axes.index(axis) for axis in order if axis in long_axes):
        if runs and runs[-1][-1] + 1 == place:
            runs[-1].append(place)
        else:
            runs.append([place])
    if len(runs) < 2:
        return reshape(tensor, shape)
    if len(order) > MAX_RANK:
        sizes = [math.prod(tensor.shape[long_axes[place]] for place in run) for run in sorted(runs)]
        tensor, order = reshape(tensor, sizes), [sorted(runs).index(run) for run in runs]
    return reshape(compute("TRANSPOSE", [tensor, indices(order)], [tensor.shape[axis] for axis in order]), shape)


def cast(tensor: Tensor, dtype: DTypeLike) -> Tensor:
    tensor = in_float(tensor)
    if tensor.dtype == dtype:
        return tensor
    if tensor.data is not None:
        return constant(tensor.data.astype(dtype))
    return Operator("CAST", [tensor], {}).output(tensor.shape, dtype)


def in_float(tensor: Tensor) -> Tensor:
    """Return the real values of a quantised tensor, and any other tensor as it is."""
    if tensor.grid is None:
        return tensor
    if tensor.data is not None:
        return constant((tensor.data.astype(np.float32) - tensor.grid.zero_point) * tensor.grid.scale, np.float32)
    return Operator("DEQUANTIZE", [tensor], {}).output(tensor.shape, np.float32)


def on_grid(tensor: Tensor, grid: Grid | None) -> Tensor:
    """Return the tensor in int8 on this grid, or with None as `in_float` does."""
    if grid is None or tensor.grid == grid:
        return tensor if grid else in_float(tensor)
    if (values := in_float(tensor).data) is not None:
        return constant(grid.levels(values), grid=grid)
    return Operator("QUANTIZE", [tensor], {}).output(tensor.shape, np.int8, grid)


def on_own_grid(tensor: Tensor) -> Tensor:
    """Return a float constant in int8, on the grid that covers it. Any other tensor stays as it is."""
    if tensor.data is None or tensor.dtype != np.float32:
        return tensor
    return on_grid(tensor, Grid.covering(np.nan_to_num(tensor.data)))


def in_half(weights: Tensor) -> Tensor | None:
    """Return a float constant as one that is stored in fp16, or None if fp16 cannot hold it."""
    assert weights.data is not None
    if np.abs(weights.data).max() > np.finfo(np.float16).max:
        return None
    return Operator("DEQUANTIZE", [constant(weights.data, np.float16)], {}).output(weights.shape, np.float32)
