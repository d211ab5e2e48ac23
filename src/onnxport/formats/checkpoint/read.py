"""torch.save's two file formats, a zip archive and the older run of pickles, read without running their code."""

import io
import pickle
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from onnx_ir import DataType

from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint.tensor import Storage, StoredTensor
from onnxport.formats.files import head, require_content

_STORAGE_TYPES = {
    "FloatStorage": DataType.FLOAT,
    "HalfStorage": DataType.FLOAT16,
    "BFloat16Storage": DataType.BFLOAT16,
    "DoubleStorage": DataType.DOUBLE,
    "LongStorage": DataType.INT64,
    "IntStorage": DataType.INT32,
    "ShortStorage": DataType.INT16,
    "CharStorage": DataType.INT8,
    "ByteStorage": DataType.UINT8,
    "BoolStorage": DataType.BOOL,
    "UntypedStorage": DataType.UINT8,
    "ComplexFloatStorage": DataType.COMPLEX64,
    "ComplexDoubleStorage": DataType.COMPLEX128,
}


class Inert(dict[Any, Any]):
    """Stands for an object of any class, and keeps what it would have been made from.

    It is a dict so that mappings of any class, such as OrderedDict, read as usual.
    """

    origin = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if self.origin == "collections.OrderedDict":
            self.update(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any, **keywords: Any) -> "Inert":
        return Inert(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append


# The Python implementation, because the C one allocates whatever size a damaged file asks for.
class Unpickler(pickle._Unpickler):
    """Rebuilds tensors and plain data, and calls nothing that the file names."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="latin1")
        self._path = path
        self.storages: dict[str, Storage] = {}
        self.tensors: list[StoredTensor] = []

    def find_class(self, module: str, name: str) -> Any:
        # Everything returned is made for this call, as a pickle can set attributes on it.
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, start, shape, strides, *rest: self._tensor(storage, start, shape, strides)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *rest: tensor
        return type("Inert", (Inert,), {"origin": f"{module}.{name}"})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":
            return identity[1]  # The old format records a module's class in this way.
        kind = identity[1].origin.rpartition(".")[2]
        if kind not in _STORAGE_TYPES or any(identity[5:]):
            raise ValueError(f"it holds a {kind} that cannot be read")
        return self.storages.setdefault(str(identity[2]), Storage(_STORAGE_TYPES[kind], self._path))

    def _tensor(self, storage: Any, start: Any, shape: Any, strides: Any) -> StoredTensor:
        if not isinstance(storage, Storage):
            raise ValueError("a tensor has no storage")
        self.tensors.append(StoredTensor(storage, storage.dtype, start, tuple(shape), tuple(strides)))
        return self.tensors[-1]


_ZIP = b"PK\x03\x04"
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
MAX_EXPANSION = 200
"""How many times larger than the file its content may be. Real weights hardly compress."""
_WRAPPERS = ("state_dict", "model_state", "model_state_dict", "model", "module", "net", "network", "weights")
_DAMAGE_ERRORS = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    MemoryError,
    AssertionError,
)


class _Window(io.RawIOBase):
    """Part of a file, as a file."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._length}
        self._position = max(0, offset + origins[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + min(self._position, self._length))
        data = self._file.read(max(0, min(len(buffer), self._length - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def looks_like_checkpoint(path: Path) -> bool:
    """Whether torch.save wrote the file. A .pt2 or TorchScript archive is a zip too, and is not one."""
    start = head(path) if path.is_file() else b""
    try:
        if start.startswith(_ZIP) and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                names = {name.partition("/")[2] for name in archive.namelist()}
            return "data.pkl" in names and "constants.pkl" not in names
    except _DAMAGE_ERRORS:
        return True
    return (start.startswith(_ZIP) and b"/data.pkl" in start) or _OLD_MAGIC in start[:32]


def read_checkpoint(path: Path, offset: int = 0, length: int | None = None) -> Any:
    """Read a checkpoint as plain data, with a `StoredTensor` for each tensor and an `Inert` for any other object.

    `offset` and `length` locate a checkpoint inside another file, such as a tar archive.
    """
    require_content(path, "a checkpoint")
    length = path.stat().st_size - offset if length is None else length
    try:
        with path.open("rb") as whole:
            file = io.BufferedReader(_Window(whole, offset, length))
            read = _read_zip if file.peek(4).startswith(_ZIP) else _read_old
            content, unpickler = read(file, path.absolute(), length)
        for storage in unpickler.storages.values():
            if storage.content is None and not 0 <= storage.offset <= storage.offset + storage.size <= length:
                raise ValueError("it is truncated")
            storage.offset += offset
        for tensor in unpickler.tensors:
            tensor.check()
    except _DAMAGE_ERRORS as error:
        cause = "it is truncated" if isinstance(error, EOFError | zipfile.BadZipFile) else str(error)[:200]
        raise OnnxportError(
            f"{path} is not a complete PyTorch checkpoint: {cause}.", "Download or save it again."
        ) from None
    return content


def _read_zip(file: IO[bytes], path: Path, length: int) -> tuple[Any, Unpickler]:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if sum(entry.file_size for entry in entries.values()) > MAX_EXPANSION * length:
            raise ValueError(f"it expands to more than {MAX_EXPANSION} times its size")
        if {entry.compress_type for entry in entries.values()} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise ValueError("it is compressed in a way that torch does not read")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        unpickler = Unpickler(io.BytesIO(archive.read(entries["data.pkl"])), path)
        content = unpickler.load()
        for key, storage in unpickler.storages.items():
            entry = entries[f"data/{key}"]
            storage.size = entry.file_size
            if entry.compress_type == zipfile.ZIP_STORED:
                file.seek(entry.header_offset + 26)
                storage.offset = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            else:
                storage.content = archive.read(entry)
                storage.size = len(storage.content)
    return content, unpickler


def _read_old(file: IO[bytes], path: Path, length: int) -> tuple[Any, Unpickler]:
    """Read five pickles (magic, protocol, system, content, storage keys), then each storage after its length."""
    if Unpickler(file, path).load() != int.from_bytes(_OLD_MAGIC, "little"):
        raise ValueError("torch.save did not write it")
    for _ in range(2):
        Unpickler(file, path).load()
    unpickler = Unpickler(file, path)
    content = unpickler.load()
    for key in Unpickler(file, path).load():
        storage = unpickler.storages[str(key)]
        count = struct.unpack("<Q", file.read(8).ljust(8, b"\xff"))[0]
        storage.offset, storage.size = file.tell(), count * storage.dtype.bitwidth // 8
        file.seek(min(storage.offset + storage.size, length))
    return content, unpickler


def state_dict_of(content: Any, depth: int = 3) -> dict[str, StoredTensor]:
    """Return the weights under the usual wrappers, without DataParallel's `module.` prefix. Empty if there are none."""
    if not isinstance(content, Mapping) or not depth:
        return {}
    for wrapper in _WRAPPERS:
        if found := state_dict_of(content.get(wrapper), depth - 1):
            return found
    weights = {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, StoredTensor)}
    while weights and all(key.startswith(("module.", "_orig_mod.")) for key in weights):
        weights = {key.partition(".")[2]: value for key, value in weights.items()}
    return weights
