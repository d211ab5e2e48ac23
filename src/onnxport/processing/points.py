"""Steps on point clouds: voxels for a sparse network, pillars for an encoder, and the maps made from them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from onnxport.processing.base import Array, Call, Step
from onnxport.processing.keys import Key

MAX_GRID = 1 << 16
"""Cells along one axis."""


VOXEL_MEANS, VOXEL_CELLS = "voxel means", "voxel cells"
"""The named values of a voxelised cloud. A sample that already has them needs no points. Cells are z, y, x."""


def locate_points(
    cloud: Array, low: Sequence[float], size: Sequence[float], grid: Sequence[int], columns: Sequence[int]
) -> tuple[Array, Array]:
    """Return the points inside the grid, and their cells as z, y, x.

    It computes in float32, which decides the cell at a border.
    """
    with np.errstate(all="ignore"):
        points = cloud[:, list(columns)].astype(np.float32)
        cells = np.floor((cloud[:, :3].astype(np.float32) - np.array(low, np.float32)) / np.array(size, np.float32))
    inside = ((cells >= 0) & (cells < grid[::-1])).all(1) & np.isfinite(points).all(1)
    return points[inside], cells[inside, ::-1].astype(np.int32)


def group_points(cells: Array, grid: Sequence[int], max_points: int, max_voxels: int) -> tuple[Array, Array, Array]:
    """Group points into voxels, keeping the first `max_voxels` voxels and the first `max_points` points of each.

    Return the points' rows sorted by cell, where each voxel starts in them, and how many points it keeps.
    """
    keys = np.ravel_multi_index(tuple(cells.T), grid)
    by_cell = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[by_cell], prepend=-1))
    counts = np.minimum(np.diff(starts, append=len(keys)), max_points)
    kept = np.argsort(by_cell[starts])[:max_voxels]
    return by_cell, starts[kept], counts[kept]


def voxelize(
    cloud: Array,
    low: Sequence[float],
    size: Sequence[float],
    grid: Sequence[int],
    columns: Sequence[int],
    max_points: int,
    max_voxels: int,
) -> tuple[Array, Array]:
    """Return each voxel's mean point, and its cell."""
    points, cells = locate_points(cloud, low, size, grid, columns)
    by_cell, starts, counts = group_points(cells, grid, max_points, max_voxels)
    sums = np.zeros((len(starts), len(columns)), np.float32)
    for rank in range(counts.max(initial=0)):
        rows = np.flatnonzero(counts > rank)
        sums[rows] += points[by_cell[starts[rows] + rank]]
    return sums / counts[:, None].astype(np.float32), cells[by_cell[starts]]


def voxel_features(means: Array) -> Array:
    return np.ascontiguousarray(means, np.float32)


def voxel_coords(cells: Array, order: str) -> Array:
    """Return rows of the batch index and then the cell, in `order`: "zyx" or "xyz"."""
    return np.pad(cells if order == "zyx" else cells[:, ::-1], ((0, 0), (1, 0))).astype(np.int32)


def swap_map_axes(value: Array) -> Array:
    return value.swapaxes(-1, -2)


class GridStep(Step):
    """Sorts points into the cells of a grid, as spconv does it: the first points and the first voxels are kept."""

    range: tuple[float, float, float, float, float, float]
    voxel_size: tuple[Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0)]]
    max_points: PositiveInt
    max_voxels: PositiveInt
    channels: PositiveInt
    columns: tuple[NonNegativeInt, ...] | None = Field(default=None, exclude_if=lambda columns: columns is None)
    """The columns of a point that the model takes, where they are not simply its first."""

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

    @property
    def used_columns(self) -> tuple[int, ...]:
        return self.columns or tuple(range(self.channels))

    @property
    def width(self) -> int:
        """How many columns a cloud needs."""
        return max(2, *self.used_columns) + 1

    def grid_settings(self) -> dict[str, Any]:
        settings = {"low": self.range[:3], "size": self.voxel_size, "grid": self.grid, "columns": self.used_columns}
        return settings | {"max_points": self.max_points, "max_voxels": self.max_voxels}

    def cells_of(self, cloud: Array) -> Array:
        """The cell of each point that lies in the range."""
        return locate_points(cloud, self.range[:3], self.voxel_size, self.grid, self.used_columns)[1]

    def grid_text(self) -> str:
        low, high, size = (
            ", ".join(f"{v:g}" for v in part) for part in (self.range[:3], self.range[3:], self.voxel_size)
        )
        return f"from ({low}) to ({high}) in cells of ({size})"

    def columns_text(self) -> str:
        return f"the columns {list(self.columns)}" if self.columns else f"{self.channels} columns"


class Voxelize(GridStep):
    """Hard voxelisation with mean features."""

    op: Literal["voxelize"] = "voxelize"
    take: Literal["features", "coords"] = "features"
    order: Literal["zyx", "xyz"] = "zyx"

    def calls(self, source: Key, result: Key) -> list[Call]:
        voxels = Call(voxelize, (source,), (VOXEL_MEANS, VOXEL_CELLS), self.grid_settings(), shared=True)
        if self.take == "features":
            return [voxels, Call(voxel_features, (VOXEL_MEANS,), (result,))]
        return [voxels, Call(voxel_coords, (VOXEL_CELLS,), (result,), {"order": self.order})]

    def describe(self) -> str:
        if self.take == "coords":
            return f"take the grid coordinates of the same voxels, as batch (0), {', '.join(self.order)}"
        return (
            f"voxelise {self.grid_text()}, keep the first {self.max_voxels:,} voxels, "
            f"and average {self.columns_text()} over the first {self.max_points} points of each"
        )


class SwapMapAxes(Step):
    function = swap_map_axes
    op: Literal["swap_map_axes"] = "swap_map_axes"

    def describe(self) -> str:
        return "swap the last two axes"


PILLARS = "pillars"
PointFeature = Literal["xyz", "other columns", "xyz - mean", "xyz - centre", "|xyz|", "|xyz - centre|"]


def make_pillars(
    cloud: Array,
    low: Sequence[float],
    size: Sequence[float],
    grid: Sequence[int],
    columns: Sequence[int],
    max_points: int,
    max_voxels: int,
    features: Sequence[str],
    first_centre: Sequence[float],
    centre_step: Sequence[float],
) -> tuple[Array, Array]:
    """Return [pillars, max_points, features] with zeros in the free slots, and each pillar's cell."""
    points, cells = locate_points(cloud, low, size, grid, columns)
    by_cell, starts, counts = group_points(cells, grid, max_points, max_voxels)
    pillar, slot = np.nonzero(np.arange(max_points) < counts[:, None])
    points, cells = points[by_cell[starts[pillar] + slot]], cells[by_cell[starts]]
    xyz = points[:, :3]
    means = np.add.reduceat(xyz, np.flatnonzero(slot == 0)) / counts[:, None].astype(np.float32)
    centres = cells[:, ::-1].astype(np.float32) * np.array(centre_step, np.float32) + np.array(first_centre, np.float32)
    known = {"xyz": xyz, "other columns": points[:, 3:]}
    known |= {"xyz - mean": xyz - means[pillar], "xyz - centre": xyz - centres[pillar]}
    rows = np.hstack(
        [known[name] if name in known else np.linalg.norm(known[name[1:-1]], axis=1)[:, None] for name in features]
    )
    pillars = np.zeros((len(cells), max_points, rows.shape[1]), np.float32)
    pillars[pillar, slot] = rows
    return pillars, cells


def pillar_features(pillars: Array) -> Array:
    return np.ascontiguousarray(pillars, np.float32)


def pad_pillars(pillars: Array, rows: int, per_row: int) -> Array:
    """Add pillars of zeros, and reshape to [1, rows, per_row * points, features]."""
    padded = np.pad(pillars, ((0, rows * per_row - len(pillars)), (0, 0), (0, 0)))
    return padded.reshape(1, rows, -1, pillars.shape[2])


def scatter_pillars(encoded: Array, cells: Array, height: int, width: int) -> Array:
    """Scatter [1, channels, rows, pillars of a row] to [1, y, x, channels]. Pillars beyond the cells are padding."""
    _, channels, rows, per_row = encoded.shape
    canvas = np.zeros((1, height, width, channels), np.float32)
    canvas[0, cells[:, 1], cells[:, 2]] = encoded.reshape(channels, rows * per_row)[:, : len(cells)].T
    return canvas


class Pillarize(GridStep):
    op: Literal["pillarize"] = "pillarize"
    take: Literal["features", "coords"] = "features"
    features: tuple[PointFeature, ...]
    first_centre: tuple[float, float, float]
    centre_step: tuple[float, float, float]
    """mmdet3d's encoder has a grid of its own for the centres, which need not be that of the voxels."""

    @property
    def feature_count(self) -> int:
        sizes = {"other columns": self.channels - 3, "|xyz|": 1, "|xyz - centre|": 1}
        return sum(sizes.get(name, 3) for name in self.features)

    def calls(self, source: Key, result: Key) -> list[Call]:
        settings = self.grid_settings() | self.model_dump(include={"features", "first_centre", "centre_step"})
        pillars = Call(make_pillars, (source,), (PILLARS, VOXEL_CELLS), settings, shared=True)
        if self.take == "features":
            return [pillars, Call(pillar_features, (PILLARS,), (result,))]
        return [pillars, Call(voxel_coords, (VOXEL_CELLS,), (result,), {"order": "zyx"})]

    def describe(self) -> str:
        if self.take == "coords":
            return "take the grid coordinates of the same pillars, as batch (0), z, y, x"
        return (
            f"sort the points into pillars {self.grid_text()}, keep the first {self.max_voxels:,} pillars and "
            f"{self.columns_text()} of the first {self.max_points} points of each, give each point the features "
            f"({', '.join(self.features)}), and fill the free slots with zeros"
        )


class PadPillars(Step):
    function = pad_pillars
    op: Literal["pad_pillars"] = "pad_pillars"
    rows: PositiveInt
    per_row: PositiveInt

    def describe(self) -> str:
        return f"add pillars of zeros up to {self.rows * self.per_row:,}, and read them as {self.rows:,} rows"


class ScatterPillars(Step):
    op: Literal["scatter_pillars"] = "scatter_pillars"
    height: PositiveInt
    width: PositiveInt

    def calls(self, source: Key, result: Key) -> list[Call]:
        return [Call(scatter_pillars, (source, VOXEL_CELLS), (result,), self.settings())]

    def describe(self) -> str:
        return f"put each pillar's channels into its cell of a {self.height}x{self.width} map of zeros (y, x, channels)"
