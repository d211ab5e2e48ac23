"""A safetensors file as tensors that stay in it. The library checks the file, but does not say where they lie."""

import json
import math
from pathlib import Path

from onnx_ir import DataType

from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint.tensor import Storage, StoredTensor

_TYPES = {"F64": DataType.DOUBLE, "F32": DataType.FLOAT, "F16": DataType.FLOAT16, "BF16": DataType.BFLOAT16}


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
