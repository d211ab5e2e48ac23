"""An unpickler that rebuilds tensors and plain data, and calls nothing that the file names."""

import pickle
from pathlib import Path
from typing import IO, Any

from onnx_ir import DataType

from onnxport.formats.checkpoint.tensor import Storage, StoredTensor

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
