"""Writing an array as a .npy file."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from onnxport.core.steps import Array


def write_npy(path: Path, array: Array) -> None:
    with path.open("wb") as file:
        # Given a real file, NumPy writes to it in C, and does not say that the disk is full.
        np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)
