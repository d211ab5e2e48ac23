"""Which cells a sparse convolution reads and writes. Everything here is known before any input is."""

from dataclasses import astuple, dataclass
from typing import Self

import numpy as np

from onnxport.processing import Array

Grid = tuple[int, ...]
NOWHERE = -1


@dataclass(frozen=True)
class Window:
    """Output cell `o` reads input cell `o * stride - padding + tap * dilation`, on each of three axes."""

    kernel: Grid
    stride: Grid = (1, 1, 1)
    padding: Grid = (0, 0, 0)
    dilation: Grid = (1, 1, 1)

    def centred(self) -> Self:
        """Return the window of a submanifold convolution with this kernel, which ignores stride and padding."""
        padding = tuple(k // 2 * d for k, d in zip(self.kernel, self.dilation, strict=True))
        return type(self)(self.kernel, (1, 1, 1), padding, self.dilation)

    def reversed(self) -> Self:
        """Return the window with its axes in the opposite order."""
        return type(self)(*(part[::-1] for part in astuple(self)))

    def output_grid(self, grid: Grid) -> Grid:
        return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(grid, *astuple(self), strict=True))

    def inputs_read(self, axis: int, inputs: int, outputs: int) -> Array:
        """[outputs, taps]: the input cell under each tap, or NOWHERE."""
        cells = np.arange(outputs)[:, None] * self.stride[axis] + self._offsets(axis)
        return np.where((cells >= 0) & (cells < inputs), cells, NOWHERE)

    def outputs_reached(self, axis: int, inputs: int, outputs: int) -> Array:
        """[inputs, taps]: the output cell that has this input under each tap, or NOWHERE."""
        cells, rest = np.divmod(np.arange(inputs)[:, None] - self._offsets(axis), self.stride[axis])
        return np.where((rest == 0) & (cells >= 0) & (cells < outputs), cells, NOWHERE)

    def _offsets(self, axis: int) -> Array:
        return np.arange(self.kernel[axis]) * self.dilation[axis] - self.padding[axis]


@dataclass(frozen=True)
class Sites:
    """A set of active cells: the input's, or all that `window` reaches from `parent`."""

    grid: Grid
    parent: "Sites | None" = None
    window: Window | None = None

    def candidates(self, axis: int) -> Array:
        """[parent's cells, as few columns as it takes]: the cells that each one makes active, or NOWHERE."""
        assert self.parent
        assert self.window
        reached = np.sort(self.window.outputs_reached(axis, self.parent.grid[axis], self.grid[axis]), axis=1)
        return reached[:, -max(1, int((reached != NOWHERE).sum(1).max())) :]


@dataclass(frozen=True)
class Rulebook:
    """Convolutions with equal rulebooks pair the same rows, and share the search for them."""

    source: Sites
    target: Sites
    window: Window
    inverse: bool = False

    def taps(self, axis: int) -> Array:
        """[target's cells, taps]: the source's cell under each tap, or NOWHERE."""
        source, target = self.source.grid[axis], self.target.grid[axis]
        if self.inverse:
            return self.window.outputs_reached(axis, target, source)
        return self.window.inputs_read(axis, source, target)

    @property
    def is_pointwise(self) -> bool:
        return self.source == self.target and self.window.kernel == (1, 1, 1)

    @property
    def axes(self) -> tuple[int, int, int]:
        """The grid's axes from the shortest, which is the height, to the longest.

        Surfaces run along the longest, so the taps of one line along it tend to be present or absent together.
        """
        height, across, along = sorted(range(3), key=lambda axis: self.source.grid[axis])
        return height, across, along

    def line_matrices(self, weight: Array) -> Array:
        """Rearrange a weight of [out, k0, k1, k2, in] as one matrix for each line of taps: [lines, taps * in, out]."""
        ordered = weight.transpose(*(axis + 1 for axis in self.axes), 4, 0)
        return np.ascontiguousarray(ordered.reshape(ordered.shape[0] * ordered.shape[1], -1, len(weight)), np.float32)
