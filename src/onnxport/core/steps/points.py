"""Steps on point clouds, and on the maps made from them."""

from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from onnxport.core.steps.base import Array, Step

MAX_GRID = 1 << 16
"""Cells along one axis."""


class Voxels(NamedTuple):
    features: Array
    cells: Array
    """int32 [N, 3], as z, y, x."""
    outside: int = 0
    """Points that lay outside the range, or were not finite."""
    dropped: int = 0
    """Voxels beyond the limit."""

    def packed(self) -> Array:
        """One array that can stand for a cloud: `Voxelize` takes it as it is."""
        records = np.empty(len(self.cells), [("features", "f4", self.features.shape[1:]), ("cells", "i4", (3,))])
        records["features"], records["cells"] = self.features, self.cells
        return records


class Voxelize(Step):
    """Hard voxelisation with mean features, as spconv does it: the first points and the first voxels are kept."""

    op: Literal["voxelize"] = "voxelize"
    take: Literal["features", "coords"] = "features"
    range: tuple[float, float, float, float, float, float]
    voxel_size: tuple[Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0)]]
    max_points: PositiveInt
    max_voxels: PositiveInt
    channels: PositiveInt
    order: Literal["zyx", "xyz"] = "zyx"

    @model_validator(mode="after")
    def _has_a_grid(self) -> Self:
        if not all(0.5 < cells < MAX_GRID for cells in self._extent):
            raise ValueError(f"the range must be from 1 to {MAX_GRID - 1} voxels long on each axis")
        return self

    @property
    def _extent(self) -> list[float]:
        return [(self.range[axis + 3] - self.range[axis]) / self.voxel_size[axis] for axis in (2, 1, 0)]

    @property
    def grid(self) -> tuple[int, ...]:
        """Cells along z, y and x."""
        return tuple(map(round, self._extent))

    def apply(self, value: Array) -> Array:
        voxels = self.voxels(value)
        if self.take == "features":
            return voxels.features
        return np.pad(voxels.cells if self.order == "zyx" else voxels.cells[:, ::-1], ((0, 0), (1, 0)))

    def voxels(self, cloud: Array) -> Voxels:
        if cloud.dtype.names:
            return Voxels(np.ascontiguousarray(cloud["features"]), cloud["cells"])
        # In float32, as in spconv: the precision decides the cell of a point on a border.
        with np.errstate(all="ignore"):
            points = cloud[:, : max(self.channels, 3)].astype(np.float32)
            low, size = np.array([self.range[:3], self.voxel_size], np.float32)
            cells = np.floor((points[:, :3] - low) / size)[:, ::-1]
        inside = ((cells >= 0) & (cells < self.grid)).all(1) & np.isfinite(points).all(1)
        points, cells = points[inside, : self.channels], cells[inside].astype(np.int32)

        keys = np.ravel_multi_index(tuple(cells.T), self.grid)
        by_key = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[by_key], prepend=-1))
        counts = np.minimum(np.diff(starts, append=len(keys)), self.max_points)
        kept = np.argsort(by_key[starts])[: self.max_voxels]
        dropped, starts, counts = len(starts) - len(kept), starts[kept], counts[kept]

        sums = np.zeros((len(kept), self.channels), np.float32)
        for rank in range(counts.max(initial=0)):
            rows = np.flatnonzero(counts > rank)
            sums[rows] += points[by_key[starts[rows] + rank]]
        return Voxels(sums / counts[:, None].astype(np.float32), cells[by_key[starts]], len(cloud) - len(keys), dropped)

    def describe(self) -> str:
        if self.take == "coords":
            return f"take the cells of the same voxels, as batch (0), {', '.join(self.order)}"
        low, high, size = (
            ", ".join(f"{v:g}" for v in part) for part in (self.range[:3], self.range[3:], self.voxel_size)
        )
        return (
            f"voxelise from ({low}) to ({high}) in cells of ({size}), keep the first {self.max_voxels:,} voxels, "
            f"and average {self.channels} columns over the first {self.max_points} points of each"
        )


class SwapMapAxes(Step):
    op: Literal["swap_map_axes"] = "swap_map_axes"

    def apply(self, value: Array) -> Array:
        return value.swapaxes(-1, -2)

    def describe(self) -> str:
        return "swap the last two axes"


PointStep = Voxelize | SwapMapAxes
