"""Reading what a device returned."""

from pathlib import Path

import numpy as np

from onnxport.errors import OnnxportError
from onnxport.formats.bundle import read_array
from onnxport.formats.files import head
from onnxport.processing import Array, Tensors
from onnxport.program.ports import shape_text
from onnxport.verification.device.stored import Stored

_DEQUANTISE = "Ask the runtime for floats, or dequantise with the output's scale and zero point."


def read_returned(folder: Path, stored: Stored) -> list[Tensors]:
    if not folder.is_dir():
        raise OnnxportError(f"--device-outputs {folder} is not a folder.", "Name the folder with the device's results.")
    return [
        {
            name: _read(folder / stored.index.stem(number, "output", position), str(name), value)
            for position, (name, value) in enumerate(expected.items())
        }
        for number, expected in enumerate(stored.expected)
    ]


def _read(stem: Path, name: str, expected: Array) -> Array:
    is_text = expected.dtype.kind == "U"
    names = [stem.name + suffix for suffix in (".npy", ".txt" if is_text else ".bin")]
    found = [path for path in map(stem.with_name, names) if path.is_file()]
    if not found:
        raise OnnxportError(
            f"{stem.parent} has no {' or '.join(names)}, for the output {name!r}.",
            'Run every stored sample, and name each result like its input, with "output" for "input".',
        )
    if len(found) > 1:
        raise OnnxportError(f"{stem.parent} has both {' and '.join(names)}.", "Remove the one that is out of date.")
    (path,) = found
    if path.suffix == ".npy" or head(path).startswith(b"\x93NUMPY"):
        array = read_array(path)
    elif is_text:
        array = np.array(path.read_text(encoding="utf-8-sig", errors="replace").strip())
    else:
        array = _raw(path, name, expected)
    if array.dtype.kind not in ("U" if is_text else "fiub") or (is_text and array.size != expected.size):
        raise OnnxportError(f"{path} is {array.dtype} {shape_text(array.shape)}.", f"Save {name!r} as it came.")
    if expected.dtype.kind == "f" and array.dtype.kind != "f":
        raise OnnxportError(f"{path} holds {array.dtype}, and {name!r} is {expected.dtype}.", _DEQUANTISE)
    # Runtimes flatten their outputs, or pad their shapes with ones.
    same_order = array.ndim <= 1 or array.squeeze().shape == expected.squeeze().shape
    return array.reshape(expected.shape) if same_order and array.size == expected.size else array


def _raw(path: Path, name: str, expected: Array) -> Array:
    """The size of the file tells the width of its numbers."""
    data = path.read_bytes()
    widths = {"f": ("f4", "f2", "f8", "i1")}.get(expected.dtype.kind, ("i8", "i4", "i2", "u1"))
    for dtype in (expected.dtype, *(np.dtype(f"<{width}") for width in widths)):
        if len(data) == expected.size * dtype.itemsize:
            return np.frombuffer(data, dtype)
    raise OnnxportError(
        f"{path} has {len(data):,} bytes, and {name!r} is {shape_text(expected.shape)}: {expected.nbytes:,} bytes as "
        f"{expected.dtype}.",
        "Write the whole output, without a header or padding.",
    )
