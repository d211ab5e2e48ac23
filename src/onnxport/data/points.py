"""Samples for a LiDAR network: point clouds, voxels that somebody else made, or a generated street."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.job import Job
from onnxport.core.messages import counted
from onnxport.core.running import Sample
from onnxport.data.clouds import NAMED_CLOUD_READERS, STATE_COLUMNS, read_bin, read_named_cloud, require_cloud_libraries
from onnxport.data.reader import Entry, Reader, required_array
from onnxport.errors import OnnxportError
from onnxport.formats.files import head, require_content
from onnxport.formats.libspconv.tensors import MAGIC, read_tensor
from onnxport.formats.npy import read_arrays
from onnxport.formats.sparse import COORDS, FEATURES
from onnxport.processing import Array, Tensors
from onnxport.processing.points import VOXEL_CELLS, VOXEL_MEANS, GridStep, Voxelize
from onnxport.program.ports import Input

POINTS = "points"
_PAIR = (".voxels", ".coors")
POINT_SUFFIXES = (".bin", *NAMED_CLOUD_READERS, ".npy", ".npz", ".tensor", *_PAIR)
_CHECK_GRID = "Check the export's --preset, --point-range and --voxel-size."


def grid_step(ports: Sequence[Input]) -> GridStep | None:
    """Return the step of these inputs that sorts points into voxels or pillars, if they have one."""
    return next((step for port in ports for step in port.preprocess if isinstance(step, GridStep)), None)


def voxelize_step(ports: Sequence[Input]) -> Voxelize | None:
    """Return the voxelisation step of a sparse network's inputs. Other networks have none."""
    step = grid_step(ports)
    return step if isinstance(step, Voxelize) else None


class PointsReader(Reader):
    suffixes = POINT_SUFFIXES

    @property
    def _step(self) -> GridStep:
        step = grid_step(self.ports)
        assert step is not None
        return step

    def group(self, lines: list[tuple[Path, ...]]) -> list[tuple[Path, ...]]:
        """Make an entry of each file. Either file of a .voxels and .coors pair names both."""
        groups: list[tuple[Path, ...]] = []
        for line in lines:
            for file in line:
                if file.suffix in _PAIR:
                    groups.append(tuple(file.with_suffix(suffix) for suffix in _PAIR))
                else:
                    groups.append((file,))
        return list(dict.fromkeys(groups))

    def entries(self, paths: Sequence[Path]) -> list[Entry]:
        entries = super().entries(paths)
        require_cloud_libraries(entry.files[0] for entry in entries)  # Before any of them is read.
        return entries

    def read(self, entry: Entry) -> Iterator[Sample]:
        path = entry.files[0]
        name = entry.name
        if len(entry.files) > 1:  # A pair is named after its first file.
            name = name[: name.index(path.name) + len(path.name)]
        columns = self.job.data.point_columns or self.ports[0].point_columns
        yield Sample(name, read_points(path, self._step, columns, self.job), file=path)

    def from_arrays(self, given: Any) -> Tensors:
        columns = self._step.width
        cloud = required_array(given, f"a cloud of [points, {columns}]", ndim=2, columns=columns)
        _check_for_ring_index("the array", cloud, self._step, self.job)
        return {POINTS: cloud}

    def samples(self) -> list[Sample]:
        """Return the user's clouds, and generated ones up to two.

        One cannot show that the output depends on the input.
        """
        samples = self.given()
        for seed in range(1, 3 - len(samples)):
            scene: Tensors = {POINTS: generate_scene(self._step, seed)}
            samples.append(Sample(f"generated scene {seed}", scene, generated=True))
        return samples


def read_points(path: Path, step: GridStep, columns: int | None, job: Job) -> Tensors:
    """Read what `step` starts from: a cloud, or the voxels that somebody else made of one. `columns` is for a .bin."""
    if path.is_file() and not path.stat().st_size:
        raise OnnxportError(f"{path} is an empty cloud (0 bytes).", "Give a frame that has points.")
    require_content(path, "a point cloud")
    if path.suffix == ".voxels":
        features, coords = (read_tensor(path.with_suffix(suffix)).values for suffix in _PAIR)
        return _checked_voxels(path, features, coords, step, job)
    start = head(path)
    is_guess = False
    if start.startswith(MAGIC):
        cloud = read_tensor(path).values
    elif start.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        arrays = read_arrays(path)
        if {FEATURES, COORDS} <= arrays.keys():
            return _checked_voxels(path, arrays[FEATURES], arrays[COORDS], step, job)
        if len(arrays) != 1:
            raise OnnxportError(f"{path} holds {list(arrays)}.", f"Give one cloud, or {FEATURES} and {COORDS}.")
        (cloud,) = arrays.values()
    elif path.suffix.lower() == ".bin":
        cloud = read_bin(path, step.width, columns, job.warn, job.doubt)
        is_guess = columns is None
    elif path.suffix.lower() in NAMED_CLOUD_READERS:
        cloud = read_named_cloud(path, step.width, partial(_doubt_features, step.width, job))
    else:
        raise OnnxportError(
            f"{path} is not a point cloud that onnxport reads.", f"It takes {', '.join(POINT_SUFFIXES)}."
        )
    return {POINTS: _checked_cloud(path, cloud, step, job, f" {STATE_COLUMNS}" if is_guess else "")}


def _checked_cloud(path: Path, cloud: Array, step: GridStep, job: Job, doubt: str) -> Array:
    """Return the cloud if it fits the step. `doubt` ends the messages about its columns."""
    needed = step.width
    if cloud.ndim != 2 or cloud.dtype.kind not in "fiu" or cloud.shape[1] < needed:
        raise OnnxportError(
            f"{path} is {cloud.dtype} {list(cloud.shape)}, and the model takes points with {needed} columns.{doubt}",
            "Give a frame of the data set that the model was trained on.",
        )
    if not len(cloud):
        raise OnnxportError(f"{path} is an empty cloud.", "Give a frame that has points.")
    if cloud.shape[1] > needed:
        taken = step.columns_text() if step.columns else f"the first {step.channels}"
        job.warn(f"{path.name} has {cloud.shape[1]} columns, and the model takes {taken}.{doubt}")
    _check_for_ring_index(path.name, cloud, step, job)
    cells = step.cells_of(cloud)
    if not len(cells):
        raise OnnxportError(f"No point of {path} lies in the range {list(step.range)}.", _CHECK_GRID)
    if (outside := 1 - len(cells) / len(cloud)) > 0.5:
        job.warn(f"{outside:.0%} of the points of {path.name} are outside the range. {_CHECK_GRID}")
    if len(cells) > step.max_voxels and (dropped := _count_distinct(cells, step) - step.max_voxels) > 0:
        job.warn(
            f"The limit of {step.max_voxels:,} drops {dropped:,} voxels of {path.name}. "
            "The export's --max-voxels sets it."
        )
    return cloud


def _doubt_features(columns: int, job: Job, reason: str) -> None:
    """Raise a doubt, or only warn if --point-columns was given.

    The `columns` of a cloud may not mean what they did in training, unless the user has vouched for them.
    """
    if job.data.point_columns:
        job.warn(reason)
    else:
        job.doubt_samples(f"{reason} If training had the same columns, say so with --point-columns {columns}.")


def _check_for_ring_index(name: str, cloud: Array, step: GridStep, job: Job) -> None:
    """Raise a doubt if the fifth column looks like a ring index.

    A nuScenes file stores the beam's number where the frameworks' loaders put the age of the sweep.
    """
    if 4 not in step.used_columns:
        return
    fifth = np.unique(cloud[:, 4])
    if len(fifth) >= 4 and fifth[0] >= 0 and fifth[-1] <= 128 and (fifth == np.round(fifth)).all():
        _doubt_features(
            cloud.shape[1],
            job,
            f"The fifth column of {name} holds whole numbers up to {fifth[-1]:g}, like the ring index of a raw "
            "nuScenes frame. A network trained on nuScenes expects a time lag there: set it to 0 for one sweep.",
        )


def _count_distinct(cells: Array, step: GridStep) -> int:
    return len(np.unique(np.ravel_multi_index(tuple(cells.T.astype(np.int64)), step.grid)))


def _checked_voxels(path: Path, features: Array, coords: Array, step: GridStep, job: Job) -> Tensors:
    if not isinstance(step, Voxelize):
        raise OnnxportError(f"{path} holds the means of voxels, and a pillar needs each point.", "Give the cloud.")
    fits = features.shape[1:] == (step.channels,) and coords.shape == (len(features), 4)
    if not fits or features.dtype.kind != "f" or coords.dtype.kind not in "iu":
        raise OnnxportError(
            f"{path} has features {features.dtype} {list(features.shape)} and coordinates {coords.dtype} "
            f"{list(coords.shape)}.",
            f"The model takes floats [N, {step.channels}] and integers [N, 4].",
        )
    if not len(coords) or not np.isfinite(features).all():
        raise OnnxportError(f"{path} is empty, or has features that are not finite.", "Give another frame.")
    if coords[:, 0].any():
        raise OnnxportError(f"{path} has a batch index other than 0.", "Give one frame a file.")

    def off_grid(cells: Array) -> Array:
        return np.asarray(((cells < 0) | (cells >= step.grid)).any(1))

    cells = coords[:, 1:] if step.order == "zyx" else coords[:, :0:-1]
    if (off := off_grid(cells)).any():
        cells = cells[:, ::-1]
        if off_grid(cells).any():
            grid = " x ".join(map(str, step.grid))
            raise OnnxportError(f"{path} has the voxel {coords[off][0, 1:].tolist()} off the {grid} grid.", _CHECK_GRID)
        job.warn(f"The coordinates of {path.name} fit the grid only as {step.order[::-1]}, and were read so.")
    if repeats := len(cells) - _count_distinct(cells, step):
        raise OnnxportError(f"{path} has {counted(repeats, 'duplicate coordinate')}.", "Merge the voxels of each cell.")
    return {VOXEL_MEANS: features, VOXEL_CELLS: cells}


_PATCHES = 24
_PATCH_CELLS = 28


def generate_scene(step: GridStep, seed: int, patches: int = _PATCHES) -> Array:
    """Generate a street, as patches of sloping ground with a wall on each.

    Scattered points would have no neighbours, and would test only the centre of each kernel. Two patches lie in
    opposite corners, to try the borders of the grid.
    """
    random = np.random.default_rng(seed)
    low, high = np.array(step.range[:3]), np.array(step.range[3:])
    extent = high - low
    side = np.minimum(_PATCH_CELLS * np.array(step.voxel_size), extent)
    corners = random.random((patches, 3)) * (extent - side) * [1, 1, 0] + [0, 0, 0.25 * extent[2]]
    corners[:2] = [0, 0, 0], extent - side * [1, 1, 0.3]
    surfaces = []
    for corner in corners:
        u, v, w = random.random((3, 400))
        ground = np.stack([u, v, 0.15 * random.random() * (u + v)], 1)
        ends = random.random((2, 2))
        wall = np.column_stack([ends[0] + u[:, None] * (ends[1] - ends[0]), w * random.uniform(0.3, 1)])
        surfaces += [low + corner + side * surface for surface in (ground, wall)]
    xyz = np.concatenate(surfaces)
    xyz = xyz[(xyz < high).all(1)]
    features = random.random((len(xyz), step.width - 3))
    return random.permutation(np.hstack([xyz, features])).astype(np.float32)
