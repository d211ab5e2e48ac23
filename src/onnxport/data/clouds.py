"""Point cloud files: raw .bin, and .pcd and .ply, whose columns have names.

A .bin file states neither its type nor its columns, and a wrong guess raises no error.
"""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from onnxport.core.job import Missing
from onnxport.core.messages import install_extra
from onnxport.errors import OnnxportError
from onnxport.processing import Array

_MAX_COLUMNS = 16
_MAX_VALUES_EXAMINED = 100_000
_AS_NPY = "Save the cloud as an .npy file of [points, columns], which states both."
STATE_COLUMNS = "If that is wrong, give --point-columns."


@dataclass(frozen=True)
class _Guess:
    columns: int
    other: int | None = None
    """Another count that the values allow."""


def read_bin(
    path: Path,
    expected_columns: int,
    stated: int | None = None,
    warn: Callable[[str], None] = lambda warning: None,
    doubt: Callable[[str], None] = lambda reason: None,
) -> Array:
    """Read a raw cloud as [points, columns] in its stored type, float32 or float16.

    `stated` is the number of columns that the user gave. Without it the number is guessed, and `expected_columns`
    settles a tie. `warn` is told if the values contradict `stated`, and `doubt` if nothing is stated and two counts
    fit.
    """
    data = path.read_bytes()
    with np.errstate(all="ignore"):
        clouds = []
        for dtype in ("<f4", "<f2"):
            if len(data) % np.dtype(dtype).itemsize:
                continue
            values = np.frombuffer(data, dtype)
            guess = _guess_columns(values, stated or expected_columns)
            columns = stated or (guess.columns if guess else None)
            if columns and len(values) % columns == 0:
                clouds.append((values.reshape(-1, columns), guess))
        found = next((each for smallest in (1e-5, 0) for each in clouds if _is_in_metres(each[0], smallest)), None)
    if found is None:
        points = f"points of {stated} columns," if stated else "points"
        hint = "Give its number of columns with --point-columns." if stated else _AS_NPY
        raise OnnxportError(f"{path} is not a cloud of float32 or float16 {points} with x, y and z in metres.", hint)
    cloud, guess = found
    if stated and guess and stated not in (guess.columns, guess.other):
        warn(f"{path.name} was read as {stated} columns, and its values look like {guess.columns}. {STATE_COLUMNS}")
    elif not stated and guess and guess.other:
        counts = f"{guess.columns} or {guess.other}"
        doubt(f"{path.name} may have {counts} columns, and was read as {guess.columns}. Give --point-columns.")
    return cloud


def _is_in_metres(cloud: Array, smallest: float) -> bool:
    """Whether x, y and z look like metres.

    A float32 below `smallest` does not. Read as float32, pairs of float16 are absurdly large or small. Read as float16,
    half of float32 is noise.
    """
    sizes = np.abs(cloud[:: 1 + len(cloud) // _MAX_VALUES_EXAMINED, :3].astype(np.float32))
    sizes = sizes[sizes > 0]
    tiny = sizes < smallest if cloud.itemsize == 4 else False
    return int(np.count_nonzero((sizes > 1e4) | tiny)) <= 0.01 * sizes.size and not _is_half_of_float32(cloud)


def _is_half_of_float32(cloud: Array) -> bool:
    """Whether a float16 cloud is really float32. float32 values with few digits have zeros for their low halves."""
    return cloud.itemsize == 2 and cloud.size % 2 == 0 and not (cloud.ravel().view("<u2")[::2] & 0x1FFF).any()


def _guess_columns(values: Array, expected: int) -> _Guess | None:
    """Guess the number of columns of a flat array. `expected` is the number that the model takes."""
    counts = [count for count in range(3, max(_MAX_COLUMNS, expected) + 1) if len(values) % count == 0]
    start = np.nan_to_num(values[:_MAX_VALUES_EXAMINED].astype(np.float32))
    periods = _periods(start)
    if not periods:
        possible = sorted(counts, key=lambda count: (count < expected, count))
        if not possible:
            return None
        return _Guess(possible[0], next((count for count in possible[1:] if count > expected), None))
    # A sensor that fires its beams in turn repeats only after several points.
    for count in counts:
        if (
            count >= expected
            and periods[0] > count
            and periods[0] % count == 0
            and _are_points(start, periods[0], count)
        ):
            return _Guess(count, periods[0] if periods[0] in counts else None)
    # A period that does not divide the file means that it was cut short.
    return next((_Guess(count) for count in periods if count in counts), None)


def _periods(values: Array) -> list[int]:
    """Return the column counts that explain the values best. x, y, z and each feature have their own distribution."""
    if len(values) < 20 * _MAX_COLUMNS:
        return []
    ranks = np.stack([np.searchsorted(np.sort(each), each) / len(values) for each in (values, np.abs(values))])
    ranks -= ranks.mean(1, keepdims=True)

    def explained(count: int) -> float:
        """The share of the variance that lies between the columns, less what chance gives."""
        means = ranks[:, : len(values) // count * count].reshape(2, -1, count).mean(1)
        return float(np.mean(means**2) / max(np.mean(ranks**2), 1e-12)) - 4 * count / len(values)

    scores = {count: explained(count) for count in range(3, _MAX_COLUMNS + 1)}
    best = max(scores.values())
    return [count for count, score in scores.items() if score >= 0.95 * best] if best >= 0.02 else []


def _are_points(values: Array, period: int, columns: int) -> bool:
    """Whether each run of `columns` in a period starts with an x and a y, as the first does, and not with features."""
    xy = values[: len(values) // period * period].reshape(-1, period // columns, columns)[..., :2].astype(np.float64)
    directions = xy / np.maximum(np.linalg.norm(xy, axis=2, keepdims=True), 1e-9)
    if (np.median((directions * directions[:, :1]).sum(2), axis=0) > 0.98).all():  # Beams of one firing.
        return True
    low, high = np.percentile(xy, [10, 90], axis=0)
    spreads, negative = high - low, (xy < 0).mean(0)
    return bool((spreads.max(0) < 4 * spreads.min(0)).all() and (np.ptp(negative, axis=0) < 0.2).all())


_POSITION = ["x", "y", "z"]
_INTENSITY = ("intensity", "scalar_intensity", "i", "reflectance", "reflectivity", "remission")
Fields = dict[str, Array]


def _read_pcd(path: Path) -> tuple[Fields, int]:
    from pypcd4.pypcd4 import PointCloud

    cloud = PointCloud.from_path(path)
    rows = np.atleast_1d(cloud.pc_data)
    # The library gives the fields that only pad a row a name that starts with #.
    return {name: rows[name] for name in rows.dtype.names or () if not name.startswith("#")}, cloud.metadata.points


def _read_ply(path: Path) -> tuple[Fields, int]:
    from trimesh.exchange.ply import load_ply

    with path.open("rb") as file:
        vertices = load_ply(file, skip_materials=True, fix_texture=False)["metadata"]["_ply_raw"]["vertex"]
    names = vertices["properties"] if vertices["length"] else ()
    return {name: np.ravel(vertices["data"][name]) for name in names}, vertices["length"]


NAMED_CLOUD_READERS = {".pcd": _read_pcd, ".ply": _read_ply}
_LIBRARIES = {".pcd": "pypcd4", ".ply": "trimesh"}


def missing_cloud_library(suffix: str) -> list[Missing]:
    """Return the library that reads files with this suffix, if they need one and it is not installed."""
    library = _LIBRARIES.get(suffix)
    if library is None or find_spec(library):
        return []
    return [Missing(library, install_extra("clouds"))]


def require_cloud_libraries(paths: Iterable[Path]) -> None:
    """Raise an error if one of these files needs a library that is not installed."""
    for suffix, path in {path.suffix.lower(): path for path in paths}.items():
        if missing := missing_cloud_library(suffix):
            raise OnnxportError(
                f"Reading {path} needs {missing[0].what}, which is not installed.",
                f"Add the `clouds` extra with: {missing[0].command}",
            )


def read_named_cloud(path: Path, columns: int, warn: Callable[[str], None]) -> Array:
    """Read a .pcd or .ply file as [points, columns].

    x, y, z and the intensity are found by their names. Other fields follow in the file's order, and `warn` is told if
    any of those are used.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            stored, count = NAMED_CLOUD_READERS[path.suffix.lower()](path)
            fields = {name.lower(): values.astype(np.float32) for name, values in stored.items()}
        if any(len(values) != count for values in fields.values()):
            raise ValueError(f"it does not hold the {count:,} points that its header announces")
    except Exception as error:  # Neither library has an error of its own.
        cause = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise OnnxportError(f"{path} cannot be read as a point cloud: {cause}.", "Download or save it again.") from None
    if not count:
        return np.zeros((0, columns), np.float32)
    intensities = [name for name in _INTENSITY if name in fields]
    first = _POSITION + intensities[:1]
    others = [name for name in fields if name not in first]
    taken = (first + others)[:columns]
    if len(taken) < columns or any(name not in fields for name in _POSITION):
        raise OnnxportError(
            f"{path} has the fields {', '.join(fields)}, and the model takes x, y, z and {columns - 3} more.",
            "Save the cloud with the fields that the model was trained on.",
        )
    if len(taken) > len(first):
        warn(f"The model takes {columns} columns, and from {path.name} it gets {', '.join(taken)}.")
    cloud = np.stack([fields[name] for name in taken], axis=1)
    return np.asarray(cloud[np.isfinite(cloud[:, :3]).all(1)])  # An organised cloud marks a missing return with NaN.
