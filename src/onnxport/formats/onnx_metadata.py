"""A model's metadata, read and edited in the file itself. Nothing else in it is parsed or changed."""

from collections.abc import Callable
from pathlib import Path

from onnxport.errors import OnnxportError
from onnxport.formats import onnx_wire as wire
from onnxport.formats.files import copy_range, replacing, require_content

_GRAPH, _OPSET_IMPORT, _METADATA = 7, 8, 14


def _scan(path: Path) -> tuple[dict[str, str], list[wire.Field]]:
    """The metadata, and the fields that hold everything else."""
    require_content(path)
    if not wire.looks_like_onnx(path):
        raise OnnxportError(f"{path} is not an ONNX model.", "`onnxport meta` takes an .onnx file.")
    with wire.mapped(path) as data:
        fields = list(wire.fields(data, 0, len(data)))
        if not {_GRAPH, _OPSET_IMPORT} <= {field.number for field in fields}:
            raise wire.WireError("is truncated, or lacks its graph or opset")
        metadata = dict(_entry(data, field) for field in fields if field.number == _METADATA)
    return metadata, [field for field in fields if field.number != _METADATA]


def _entry(data: wire.Buffer, field: wire.Field) -> tuple[str, str]:
    parts = {part.number: data[part.payload : part.end] for part in wire.fields(data, field.payload, field.end)}
    key, value = (parts.get(number, b"").decode(errors="surrogateescape") for number in (1, 2))
    return key, value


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
