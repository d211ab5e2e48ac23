"""Reading an ONNX file. Large weights, inline or external, stay where they are."""

import logging
import math
import os
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxport.errors import OnnxportError
from onnxport.formats import onnx_wire as wire
from onnxport.formats.files import require_content
from onnxport.formats.onnx.tensors import SMALL, FileTensor, graphs_of, in_memory, swap_tensors

_THIS_FILE = "onnxport-inline"
_RAW_DATA, _DATA_TYPE = 9, 2
# Packed float and double fields hold the very bytes that raw_data would.
_PACKED_FIELDS: dict[int, int] = {onnx.TensorProto.FLOAT: 4, onnx.TensorProto.DOUBLE: 10}
_MAX_SPARSE_ELEMENTS = 1 << 28
_AGAIN = "Download or export it again."

# onnx-ir logs what it finds odd in a model. We check for ourselves, and say it once.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


@dataclass
class OnnxFile:
    model: ir.Model
    path: Path
    """The name of the file that has its weights beside it: the one given, or what that links to."""
    weight_files: list[Path] = field(default_factory=list)


def read_onnx(path: Path) -> OnnxFile:
    """Read and check a model. Its large weights become `FileTensor`s."""
    require_content(path)
    path = path.absolute()
    try:
        proto = _parse_without_weights(path)
        if not proto.HasField("graph") or not proto.graph.output or not proto.opset_import:
            raise ValueError("it is truncated, or lacks its graph, outputs or opset")
        _make_sparse_dense(proto.graph)
        file = OnnxFile(ir.serde.deserialize_model(proto), path)
        swap_tensors(file.model, lambda tensor: _checked(tensor, file))
        _tidy(file.model)
    except (DecodeError, ValueError, TypeError, IndexError, ir.serde.SerdeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise OnnxportError(f"{path} is not a valid ONNX model: {str(cause)[:300]}.", _AGAIN) from None
    return file


def _parse_without_weights(path: Path) -> onnx.ModelProto:
    """Parse the file, with each large inline tensor replaced by a reference to its bytes."""
    with wire.mapped(path) as data:

        def refer_to_data(start: int, end: int) -> list[wire.Piece]:
            parts = list(wire.fields(data, start, end))
            types = [wire.read_varint(data, p.payload, p.end)[0] for p in parts if p.number == _DATA_TYPE]
            data_fields = (_RAW_DATA, _PACKED_FIELDS.get(types[-1]) if types else None)
            found = [part for part in parts if part.number in data_fields]
            if len(found) != 1 or found[0].wire_type != wire.LENGTH_DELIMITED:
                return [data[start:end]]
            (blob,) = found
            reference = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            place = {"location": _THIS_FILE, "offset": blob.payload, "length": blob.end - blob.payload}
            for key, value in place.items():
                reference.external_data.add(key=key, value=str(value))
            return [data[start : blob.start], data[blob.end : end], reference.SerializeToString()]

        pieces = wire.map_tensors(data, lambda start, end: end - start >= SMALL, refer_to_data)
    return onnx.load_model_from_string(b"".join(piece for piece in pieces if isinstance(piece, bytes)))


def _checked(tensor: ir.TensorProtocol, file: OnnxFile) -> ir.TensorProtocol:
    """Check a tensor against its data, and make an external one a `FileTensor`."""
    if any(size < 0 for size in tensor.shape.numpy()):
        raise ValueError(f"tensor {tensor.name!r} has a negative size")
    if not isinstance(tensor, ir.ExternalTensor):
        tensor.numpy()  # Raises if the data does not fill the shape.
        return tensor
    if tensor.length not in (None, tensor.nbytes):
        raise ValueError(f"tensor {tensor.name!r} has {tensor.length:,} bytes and needs {tensor.nbytes:,}")
    inline = tensor.location == _THIS_FILE
    path = file.path if inline else _weights_file(str(tensor.location), file)
    offset, size = tensor.offset or 0, path.stat().st_size
    if offset < 0 or offset + tensor.nbytes > size:
        raise OnnxportError(
            f"The weights file {path} is too short: it has {size:,} bytes, and tensor {tensor.name!r} "
            f"ends at {offset + tensor.nbytes:,}.",
            "It is truncated, or belongs to another model. " + _AGAIN,
        )
    lazy = FileTensor(path, offset, tensor.dtype, tensor.shape, tensor.name or "")
    return in_memory(lazy) if lazy.nbytes < SMALL else lazy


def _weights_file(location: str, file: OnnxFile) -> Path:
    """Return the file that a tensor's `location` names, and record it in `file`. It must lie in the model's folder."""
    if (known := file.path.parent / location) in file.weight_files:
        return known
    real = file.path.resolve()
    if not os.path.lexists(known) and (real.parent / location).exists():
        file.path = real
    path = file.path.parent / location
    # A Hugging Face cache links the model and its weights into one folder of blobs.
    folders = (file.path.parent.resolve(), real.parent)
    absolute = PureWindowsPath(location).anchor
    if absolute or not any(path.resolve().is_relative_to(folder) for folder in folders):
        raise OnnxportError(
            f"{file.path} refers to weights in {location!r}, which is outside its folder.",
            "If you trust the model, copy the weights beside it under a plain name that it refers to.",
        )
    if not path.exists():
        raise OnnxportError(
            f"{file.path} keeps its weights in {location}, and that file is missing.",
            f"Copy {location} into the model's folder.",
        )
    require_content(path, "the model's weights")
    file.weight_files.append(path)
    return path


def _make_sparse_dense(graph: onnx.GraphProto) -> None:
    """Replace sparse initializers by dense ones. onnx-ir would drop sparse initializers without a word."""
    for sparse in graph.sparse_initializer:
        if math.prod(sparse.dims) > _MAX_SPARSE_ELEMENTS:
            raise ValueError(f"sparse tensor {sparse.values.name!r} is too large to expand")
        if sparse.values.external_data or sparse.indices.external_data:
            raise ValueError(f"sparse tensor {sparse.values.name!r} has external data")
        values, indices = (onnx.numpy_helper.to_array(part) for part in (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
    del graph.sparse_initializer[:]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _make_sparse_dense(attribute.g)


def _tidy(model: ir.Model) -> None:
    """Take the weights out of the inputs, check that every tensor has a producer, and sort the nodes if needed."""
    graph = model.graph
    # Old exporters list the weights as inputs too.
    fed = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(fed)
    in_order = True
    for each in graphs_of(model):
        seen: set[ir.Node] = set()
        for node in each:
            for value in filter(None, node.inputs):
                producer = _producer(value)
                if producer is not None and producer.graph is each and producer not in seen:
                    in_order = False
            seen.add(node)
        for value in each.outputs:
            _producer(value)
    if not in_order:
        graph.sort()


def _producer(value: ir.Value) -> ir.Node | None:
    producer = value.producer()
    if producer is None and not value.is_graph_input() and not value.is_initializer():
        raise ValueError(f"nothing produces the tensor {value.name!r}")
    return producer
