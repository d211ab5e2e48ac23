"""NumPy's own files: .npy and .npz."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from onnxport.errors import OnnxportError
from onnxport.formats.files import require_content
from onnxport.processing import Array


def read_arrays(path: Path) -> dict[str, Array]:
    """Read the arrays of an .npz or .npy file by name. The one array of an .npy file has the empty name."""
    require_content(path, "a NumPy file")
    try:
        with path.open("rb") as file:
            stored = np.load(file, allow_pickle=False)
            return {"": stored} if isinstance(stored, np.ndarray) else {k: np.asarray(v) for k, v in stored.items()}
    except Exception as error:  # The header's parser, zipfile and each decompressor have their own kinds.
        raise OnnxportError(
            f"{path} is not a complete NumPy file of numbers: {str(error).split('. ')[0][:200]}.",
            "Save plain arrays with numpy.save or numpy.savez. Pickled objects are never loaded.",
        ) from None


def write_npy(path: Path, array: Array) -> None:
    with path.open("wb") as file:
        # Given a real file, NumPy writes to it in C, and does not say that the disk is full.
        np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)
