"""ONNX's tensors as LiteRT holds them: with the same axes, in any order.

Convolutions want their channels last. Most other operators take any order, so values move only where they must.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from onnxport.targets.litert.graph import (
    MAX_RANK,
    Grid,
    Operator,
    Shape,
    Tensor,
    cast,
    constant,
    on_grid,
    on_own_grid,
    reshape,
    transpose,
)

Order = tuple[int, ...]
FUSES_ACTIVATION = ("ADD", "SUB", "MUL", "DIV")


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class View:
    tensor: Tensor
    order: Order
    """For each axis of `tensor`, the ONNX axis that it holds."""

    @classmethod
    def plain(cls, tensor: Tensor) -> Self:
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def shape(self) -> Shape:
        """As ONNX has it."""
        return tuple(self.tensor.shape[self.place(axis)] for axis in range(self.rank))

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def grid(self) -> Grid | None:
        return self.tensor.grid

    def place(self, axis: int) -> int:
        """Return the axis of `tensor` that holds this ONNX axis, which may be negative."""
        return self.order.index(axis % self.rank)

    def holding(self, tensor: Tensor) -> "View":
        """Return the view of another tensor whose axes are in the same order."""
        return View(tensor, self.order)

    def on_grid(self, grid: Grid | None) -> "View":
        return self.holding(on_grid(self.tensor, grid))

    def cast(self, dtype: DTypeLike) -> "View":
        return self.holding(cast(self.tensor, dtype))

    def is_in(self, order: Sequence[int]) -> bool:
        """Whether the values lie as they would in this order. Axes of size 1 make no difference."""
        shape = self.shape
        return [axis for axis in order if shape[axis] != 1] == [axis for axis in self.order if shape[axis] != 1]

    def arranged(self, order: Sequence[int] | None = None) -> "View":
        """Return the same values, held in this order. The default is ONNX's own."""
        order = tuple(range(self.rank) if order is None else order)
        return View(transpose(self.tensor, [self.place(axis) for axis in order]), order)

    def with_last(self, axis: int) -> "View":
        axis %= self.rank
        return self.arranged([*(other for other in self.order if other != axis), axis])

    def transposed(self, permutation: Sequence[int]) -> "View":
        """ONNX's Transpose. It only renames the axes."""
        return View(self.tensor, tuple(list(permutation).index(axis) for axis in self.order))

    def reshaped(self, shape: Sequence[int]) -> "View":
        """ONNX's Reshape. Values move only if axes that become one do not lie side by side."""
        if 0 in shape or tuple(shape) == self.shape:
            return View.plain(reshape(self.tensor, shape)) if 0 in shape else self
        groups = sorted(_matching_axes(self.shape, shape), key=lambda group: min(map(self.place, group[0])))
        before = [*_unit_axes(self.shape), *(axis for old, _ in groups for axis in old)]
        after = (*_unit_axes(shape), *(axis for _, new in groups for axis in new))
        return View(reshape(self.arranged(before).tensor, [shape[axis] for axis in after]), after)

    def with_rank(self, rank: int) -> "View":
        """Put axes of size 1 in front, as broadcasting does."""
        return self.reshaped((1,) * (rank - self.rank) + self.shape)


def _unit_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size == 1]


def _matching_axes(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Divide the axes of both shapes into the smallest groups that hold the same values."""
    old_ends, new_ends = (
        {math.prod(s[: axis + 1]): axis for axis in range(len(s)) if s[axis] != 1} for s in (old, new)
    )
    groups: list[tuple[list[int], list[int]]] = [([], [])]
    for end in sorted({*old_ends, *new_ends}):
        for axes, ends in zip(groups[-1], (old_ends, new_ends), strict=True):
            if end in ends:
                axes.append(ends[end])
        if end in old_ends and end in new_ends:
            groups.append(([], []))
    return groups[:-1]


def number(value: float, like: View) -> View:
    """Return a constant that can be an operand beside `like`."""
    return View.plain(constant(value, np.float32 if like.grid else like.tensor.dtype))


def aligned(views: Sequence[View]) -> list[View]:
    """Give the views one rank and one order: that of the largest, and channels last if there is a choice."""
    rank = max(view.rank for view in views)
    views = [view.with_rank(rank) for view in views]

    def weight(view: View) -> tuple[bool, int, bool]:
        return view.tensor.data is None, math.prod(view.shape), view.order == channels_last(rank)

    order = max(views, key=weight).order
    return [view.arranged(order) for view in views]


def elementwise(
    code: str, views: Sequence[View], grid: Grid | None = None, dtype: DTypeLike | None = None, **options: Any
) -> View:
    """Add an operator that broadcasts its inputs. With `grid`, float constants become int8 too.

    The default of `dtype` is the type of the last input.
    """
    views = aligned(views)
    tensors = [on_own_grid(view.tensor) if grid else view.tensor for view in views]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    if len(shape) > MAX_RANK and len(tensors) > 1:
        tensors = _with_merged_axes(tensors)
    if code in FUSES_ACTIVATION:
        options.setdefault("fusedActivationFunction", 0)
    merged = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    result = Operator(code, tensors, options).output(merged, dtype or tensors[-1].dtype, grid)
    return views[0].holding(reshape(result, shape))


def _with_merged_axes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Merge neighbouring axes along which the same inputs are repeated."""
    columns: list[list[int]] = []
    for sizes in zip(*(tensor.shape for tensor in tensors), strict=True):
        if columns and (set(sizes) == {1} or [size == 1 for size in sizes] == [size == 1 for size in columns[-1]]):
            columns[-1] = [first * second for first, second in zip(columns[-1], sizes, strict=True)]
        elif set(sizes) != {1} or not columns:
            columns.append(list(sizes))
    return [reshape(tensor, shape) for tensor, shape in zip(tensors, zip(*columns, strict=True), strict=True)]
