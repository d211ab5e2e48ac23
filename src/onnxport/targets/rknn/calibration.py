"""A build's calibration samples. The toolkit cannot be handed scales, so only they give the same build again."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from onnxport.errors import OnnxportError
from onnxport.processing import Array, Tensors


def write_calibration(path: Path, feeds: Iterable[Tensors]) -> None:
    """An .npz of the inputs as the device takes them. Its entries have no date, so equal samples give an equal file."""
    with zipfile.ZipFile(path, "w") as archive:
        for number, feed in enumerate(feeds):
            for position, array in enumerate(feed.values()):
                _add(archive, f"sample{number}.input{position}", array)


def add_fingerprint(path: Path, outputs: Sequence[Array]) -> None:
    """What the build makes of the first sample, by which a later build shows that it is the same one."""
    with zipfile.ZipFile(path, "a") as archive:
        for position, array in enumerate(outputs):
            _add(archive, f"sample0.output{position}", array)


def _add(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    entry = zipfile.ZipInfo(f"{name}.npy")
    entry.compress_type = zipfile.ZIP_DEFLATED
    with archive.open(entry, "w", force_zip64=True) as file:
        np.save(file, np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else None), allow_pickle=False)


def calibration_inputs(path: Path, count: int) -> Iterator[list[Array]]:
    """The `count` inputs of each sample in turn."""
    with _opened(path) as stored:
        for number in range(sum(name.endswith(".input0") for name in stored)):
            yield [stored[f"sample{number}.input{position}"] for position in range(count)]


def fingerprint(path: Path, count: int) -> list[Array]:
    with _opened(path) as stored:
        return [stored[f"sample0.output{position}"] for position in range(count)]


@contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, Array]]:
    try:
        with np.load(path, allow_pickle=False) as stored:
            yield stored
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise OnnxportError(f"{path} is damaged.", "Export the model again.") from None
