"""A model's metadata, read and edited in the file itself. Nothing else in it is parsed or changed."""

from collections.abc import Callable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxport.core.errors import OnnxportError
from onnxport.formats.files import copy_range, replacing, require_content
from onnxport.formats.onnx import wire
from onnxport.formats.onnx.read import looks_like_onnx

_GRAPH, _OPSET_IMPORT, _METADATA = 7, 8, 14


def _scan(path: Path) -> tuple[dict[str, str], list[wire.Field]]:
    """The metadata, and the fields that hold everything else."""
    require_content(path)
    if not looks_like_onnx(path):
        raise OnnxportError(f"{path} is not an ONNX model.", "`onnxport meta` takes an .onnx file.")
    with wire.mapped(path) as data:
        fields = list(wire.fields(data, 0, len(data)))
        if not {_GRAPH, _OPSET_IMPORT} <= {field.number for field in fields}:
            raise wire.WireError("is truncated, or lacks its graph or opset")
        try:
            entries = [
                onnx.StringStringEntryProto.FromString(data[field.payload : field.end])
                for field in fields
                if field.number == _METADATA
            ]
        except DecodeError:
            raise wire.WireError("is damaged") from None
    metadata = {_text(entry.key): _text(entry.value) for entry in entries}
    return metadata, [field for field in fields if field.number != _METADATA]


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def read_metadata(path: Path) -> dict[str, str]:
    return _scan(path)[0]


def edit_metadata(path: Path, edit: Callable[[dict[str, str]], dict[str, str]]) -> dict[str, str]:
    """Replace the metadata by `edit` of it, atomically. A link is followed, and stays a link."""
    require_content(path)
    with replacing(path.resolve()) as out:
        old, others = _scan(path)
        metadata = edit(old)
        for field in others:
            copy_range(path, field.start, field.end - field.start, out)
        for pair in metadata.items():
            encoded = [text.encode(errors="surrogateescape") for text in pair]
            entry = b"".join(wire.header(number, len(text)) + text for number, text in enumerate(encoded, 1))
            out.write(wire.header(_METADATA, len(entry)) + entry)
    return metadata
