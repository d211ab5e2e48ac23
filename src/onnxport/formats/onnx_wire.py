"""Just enough of protobuf's wire format to find the tensors in a model without parsing their data.

It stands apart from the onnx folder so that `meta` need not import onnx, which takes longer than the edit.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from onnxport.errors import OnnxportError
from onnxport.formats.files import head

if TYPE_CHECKING:
    import onnx_ir as ir

Buffer = bytes | mmap.mmap
Piece: TypeAlias = "bytes | ir.TensorProtocol"
"""Part of a serialised message. A tensor stands for its raw bytes."""

VARINT, LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
MAX_DEPTH = 96
"""Three levels a subgraph. Protobuf itself stops at 100."""

# For each message, the field numbers that lead towards a TensorProto.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}


class WireError(ValueError):
    """The bytes are not a protobuf message. The text completes "the file ..."."""


class Field(NamedTuple):
    """A field of a message. `start` is the position of its tag, and `payload` that of its content."""

    number: int
    wire_type: int
    start: int
    payload: int
    end: int


def looks_like_onnx(path: Path) -> bool:
    """Whether the file starts as an ONNX model does. Writers emit fields in order, and the first is the IR version."""
    start = head(path, 3) if path.is_file() else b""
    return len(start) >= 2 and start[0] == 0x08 and 0 < start[1] < 64


def read_varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise WireError("is truncated")
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise WireError("is damaged")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def header(number: int, length: int) -> bytes:
    """Encode the tag and the length that come before the content of a length-delimited field."""
    return varint(number << 3 | LENGTH_DELIMITED) + varint(length)


def fields(data: Buffer, position: int, end: int) -> Iterator[Field]:
    """Yield the fields of the message that lies between `position` and `end`."""
    while position < end:
        start = position
        tag, payload = read_varint(data, position, end)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == VARINT:
            position = read_varint(data, payload, end)[1]
        elif wire_type == LENGTH_DELIMITED:
            length, payload = read_varint(data, payload, end)
            position = payload + length
        elif wire_type in _FIXED_WIDTHS:
            position = payload + _FIXED_WIDTHS[wire_type]
        else:
            raise WireError("is damaged")
        if number == 0:
            raise WireError("is damaged")
        if position > end:
            short = f"is truncated: it has {end:,} bytes and needs at least {position:,}"
            raise WireError(short if end == len(data) else "is damaged")
        yield Field(number, wire_type, start, payload, position)


def size_of(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def map_tensors(
    data: Buffer, worth_opening: Callable[[int, int], bool], convert: Callable[[int, int], list[Piece]]
) -> list[Piece]:
    """Return the pieces of a model in which each TensorProto is replaced by `convert(start, end)`.

    A message for which `worth_opening(start, end)` is false is copied as it is.
    """

    def rebuild(message: str, start: int, end: int, depth: int) -> list[Piece]:
        if message == "tensor":
            return convert(start, end)
        if depth > MAX_DEPTH:
            raise WireError("nests its subgraphs too deeply")
        pieces: list[Piece] = []
        for field in fields(data, start, end):
            child = _CHILDREN[message].get(field.number) if field.wire_type == LENGTH_DELIMITED else None
            if child and worth_opening(field.payload, field.end):
                inner = rebuild(child, field.payload, field.end, depth + 1)
                pieces += [data[start : field.start], header(field.number, size_of(inner)), *inner]
                start = field.end
        return [*pieces, data[start:end]]

    return rebuild("model", 0, len(data), 0)


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    """Map a model file into memory. A `WireError` inside the block becomes a message for the user."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if hasattr(mmap, "MADV_RANDOM"):
            data.madvise(mmap.MADV_RANDOM)
        try:
            yield data
        except WireError as error:
            raise OnnxportError(
                f"{path} is not a complete ONNX model: the file {error}.", "Download or export it again."
            ) from None
