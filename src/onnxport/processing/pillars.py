"""Pillars: the points of each column of the grid for an encoder, and its results put back on the map."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from onnxport.processing.base import Array, Call, Step
from onnxport.processing.keys import Key
from onnxport.processing.points import VOXEL_CELLS, GridStep, group_points, locate_points, voxel_coords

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
            return "take the cells of the same pillars, as batch (0), z, y, x"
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
