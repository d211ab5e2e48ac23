"""Writing an ONNX file, one weight at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from onnxport.formats import onnx_wire as wire
from onnxport.formats.files import hashed_writing
from onnxport.formats.onnx.tensors import MARK, Skeleton

INLINE_LIMIT = 2**31 - 2**20
"""Protobuf cannot parse a message of 2 GiB."""
_ALIGNMENT = 4096
_MIN_HASHED_BYTES = 1 << 25
"""A smaller file is not worth hashing while it is written."""
_RAW_DATA = 9
_NEWER_TYPES = {
    9: ("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"),
    10: ("INT4", "UINT4"),
    11: ("FLOAT4E2M1",),
    12: ("FLOAT8E8M0",),
    13: ("INT2", "UINT2"),
}
"""By the IR version that brought them."""


def write_onnx(
    model: ir.Model,
    path: Path,
    *,
    weights_name: str | None = None,
    inline_limit: int | None = None,
    hashed: bool = False,
) -> list[Path]:
    """Write a model, and return the files that were written.

    The weights are inline if all fits into `inline_limit` bytes, and otherwise in the file `weights_name` beside
    `path`. With `hashed`, a large file is hashed as it is written, for a bundle's manifest.
    """
    skeleton = Skeleton(model)
    skeleton.proto.ir_version = max(lowest_ir_version(model), _ir_version_for_types(skeleton.proto))
    # Names that shape inference invented make onnxruntime keep buffers for reuse, which can double its memory.
    for value in skeleton.proto.graph.value_info:
        for size in value.type.tensor_type.shape.dim:
            if size.dim_param.startswith("unk__"):
                size.Clear()
    total = skeleton.proto.ByteSize() + sum(weight.nbytes for weight in skeleton.weights)
    create = hashed_writing if hashed and total > _MIN_HASHED_BYTES else lambda path: path.open("wb")
    if total <= (INLINE_LIMIT if inline_limit is None else inline_limit):
        with create(path) as file:
            for piece in _with_weights_inline(skeleton):
                _write(piece, file)
        return [path]
    weights_path = path.with_name(weights_name or f"{path.name}.data")
    with create(weights_path) as file:
        for tensor in _tensors(skeleton.proto):
            if (weight := skeleton.weight_of(tensor)) is not None:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                del tensor.external_data[:]
                place = {"location": weights_path.name, "offset": file.tell(), "length": weight.nbytes}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                _write(weight, file)
    path.write_bytes(skeleton.proto.SerializeToString())
    return [path, weights_path]


def lowest_ir_version(model: ir.Model) -> int:
    """Return the oldest IR version that can hold the model.

    Edge runtimes lag behind onnx, and refuse a newer IR version whatever the file holds.
    """
    opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]
    needed = [4]  # From this version on, weights need not be listed as inputs.
    needed.append(onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    needed += [10 if function.overload else 8 for function in model.functions.values()]
    needed += [9 for function in model.functions.values() if function.attributes]
    return max(needed)


def _ir_version_for_types(model: onnx.ModelProto) -> int:
    """Return the IR version that the model's data types need.

    An operator of another domain can read a type that is newer than the model's opset.
    """
    values = (*model.graph.input, *model.graph.output, *model.graph.value_info)
    types = {tensor.data_type for tensor in _tensors(model)} | {value.type.tensor_type.elem_type for value in values}
    names = {name for name, number in onnx.TensorProto.DataType.items() if number in types}
    return max((version for version, brought in _NEWER_TYPES.items() if names.intersection(brought)), default=0)


def _write(piece: wire.Piece, file: BinaryIO) -> None:
    if isinstance(piece, bytes):
        file.write(piece)
        return
    start = file.tell()
    if isinstance(piece, ir.ExternalTensor):
        piece.tofile(file)
    else:
        file.write(piece.tobytes())
    if file.tell() - start != piece.nbytes:
        raise AssertionError(f"{piece!r} wrote {file.tell() - start} bytes instead of {piece.nbytes}")


def _with_weights_inline(skeleton: Skeleton) -> list[wire.Piece]:
    data = skeleton.proto.SerializeToString()

    def fill(start: int, end: int) -> list[wire.Piece]:
        tensor = onnx.TensorProto.FromString(data[start:end])
        if (weight := skeleton.weight_of(tensor)) is None:
            return [data[start:end]]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        return [tensor.SerializeToString(), wire.header(_RAW_DATA, weight.nbytes), weight]

    mark = MARK.encode()
    return wire.map_tensors(data, lambda start, end: data.find(mark, start, end) >= 0, fill)


def _tensors(holder: onnx.ModelProto | onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    if isinstance(holder, onnx.ModelProto):
        for part in (holder.graph, *holder.functions):
            yield from _tensors(part)
        return
    if isinstance(holder, onnx.GraphProto):
        yield from holder.initializer
    for node in holder.node:
        for attribute in node.attribute:
            yield attribute.t
            yield from attribute.tensors
            for graph in (attribute.g, *attribute.graphs):
                yield from _tensors(graph)
