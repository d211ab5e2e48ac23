"""NVIDIA's tensor files: int32 magic, rank, type code and sizes, then the data."""

import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxport.errors import OnnxportError
from onnxport.formats.files import require_content
from onnxport.processing import Array

MAGIC = struct.pack("<i", 0x33FF1101)
_RUNTIME_CODES = {1: "<i4", 2: "<f2", 3: "<f4", 4: "<i8", 5: "<u8", 6: "<u4", 7: "i1", 8: "u1"}
# An older script of NVIDIA's writes these under the same magic. No code has the same width in both tables.
_OLD_CODES = {0: "<f4", 1: "<f2", 2: "<i4", 3: "<i8"}


class TensorFile(NamedTuple):
    values: Array
    has_old_code: bool


def read_tensor(path: Path) -> TensorFile:
    """Read a tensor file with either table of type codes."""
    require_content(path, "a tensor file")
    data = path.read_bytes()
    rank, code = struct.unpack_from("<ii", data, 4) if len(data) >= 12 else (-1, 0)
    start = 12 + 4 * rank
    if data.startswith(MAGIC) and 0 <= rank <= 8 and start <= len(data):
        shape = struct.unpack_from(f"<{rank}I", data, 12)
        if math.prod(size for size in shape if size) < 1 << 40:
            for codes in (_RUNTIME_CODES, _OLD_CODES):
                if code in codes and math.prod(shape) * np.dtype(codes[code]).itemsize == len(data) - start:
                    values = np.frombuffer(data, codes[code], offset=start).reshape(shape)
                    return TensorFile(values, has_old_code=codes is _OLD_CODES)
    raise OnnxportError(f"{path} is not a complete NVIDIA tensor file.", "Download or write it again.")


def write_tensor(path: Path, values: Array) -> None:
    """Write a tensor file with the type codes of NVIDIA's runtime."""
    code = next(code for code, dtype in _RUNTIME_CODES.items() if values.dtype == dtype)
    path.write_bytes(MAGIC + struct.pack(f"<{2 + values.ndim}i", values.ndim, code, *values.shape) + values.tobytes())
