"""The tensors of a checkpoint or a safetensors file, still in that file."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnxport.errors import OnnxportError
from onnxport.formats.onnx import FileTensor
from onnxport.processing import Array

MAX_ELEMENTS = 1 << 33


@dataclass
class Storage:
    """Bytes that tensors share: a slice of `path`, or `content` where the archive is compressed."""

    dtype: ir.DataType
    path: Path
    offset: int = 0
    size: int = 0
    content: bytes | None = None


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A view of a `Storage`, as in torch. `start` and `strides` count elements."""

    storage: Storage
    dtype: ir.DataType
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def check(self) -> None:
        """Raise ValueError if the shape is impossible, or reaches beyond the storage."""
        numbers = (self.start, *self.shape, *self.strides)
        if len(self.shape) != len(self.strides) or not all(type(n) is int and n >= 0 for n in numbers):
            raise ValueError("a tensor has an impossible shape")
        if math.prod(self.shape) > MAX_ELEMENTS or (self.start + self._span) * self._width > self.storage.size:
            raise ValueError("a tensor is larger than its data")

    def numpy(self) -> Array:
        """Read the values afresh, in the stored type."""
        offset = self.start * self._width
        dtype = self.dtype.numpy()
        if self.storage.content is not None:
            flat = np.frombuffer(self.storage.content, dtype, self._span, offset)
        else:
            flat = FileTensor(
                self.storage.path, self.storage.offset + offset, self.dtype, ir.Shape([self._span])
            ).numpy()
        byte_strides = [stride * self._width for stride in self.strides]
        return np.ndarray(self.shape, dtype, flat.view(np.uint8), strides=byte_strides).copy()

    def float32(self, shape: tuple[int, ...] | None = None) -> ir.TensorProtocol:
        """A lazy float32 tensor, optionally reshaped. It is a plain slice of the file wherever it can be."""
        sizes = ir.Shape(self.shape if shape is None else shape)
        storage = self.storage
        assert math.prod(sizes.numpy()) == math.prod(self.shape)
        if self.dtype == ir.DataType.FLOAT and storage.content is None and self._is_contiguous:
            return FileTensor(storage.path, storage.offset + self.start * self._width, self.dtype, sizes)
        return ir.LazyTensor(
            lambda: ir.tensor(self.numpy().astype(np.float32).reshape(sizes.numpy())), ir.DataType.FLOAT, sizes
        )

    @property
    def _width(self) -> int:
        return self.dtype.bitwidth // 8

    @property
    def _span(self) -> int:
        """How many elements lie between the first and the last."""
        return 0 if 0 in self.shape else 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def _is_contiguous(self) -> bool:
        return all(n == 1 or self.strides[i] == math.prod(self.shape[i + 1 :]) for i, n in enumerate(self.shape))


_TYPES = {"F64": DataType.DOUBLE, "F32": DataType.FLOAT, "F16": DataType.FLOAT16, "BF16": DataType.BFLOAT16}
_TYPES["I64"] = DataType.INT64  # A batch norm counts its batches.


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Read a safetensors file as tensors that stay in it.

    The library checks the file, but does not say where they lie.
    """
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise OnnxportError(f"{path} is truncated or damaged: {error}.", "Download or save it again.") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    tensors = {}
    for name in names:
        kind, shape = header[name]["dtype"], header[name]["shape"]
        start, end = header[name]["data_offsets"]
        if kind not in _TYPES:
            raise OnnxportError(f"{path} holds {name} as {kind}.", "Start from the model with float weights.")
        storage = Storage(_TYPES[kind], path.absolute(), data_start + start, end - start)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tensors[name] = StoredTensor(storage, _TYPES[kind], 0, tuple(shape), strides)
    return tensors
