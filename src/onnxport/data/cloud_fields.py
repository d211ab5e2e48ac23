"""Point clouds whose columns have names: PCL's .pcd, and .ply."""

import warnings
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from onnxport.core.install import install_extra
from onnxport.core.job import Missing
from onnxport.errors import OnnxportError
from onnxport.processing import Array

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
