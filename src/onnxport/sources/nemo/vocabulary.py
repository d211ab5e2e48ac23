"""The pieces that a model's classes stand for."""

import struct
from typing import Any

from onnxport.formats import onnx_wire as wire
from onnxport.formats.speech import Vocabulary

_PIECES = 1
_TEXT, _SCORE = 1, 2


def read_vocabulary(tokenizer: bytes | None, listed: Any) -> Vocabulary:
    """NeMo goes by the SentencePiece model where there is one, and else by the config's list. Raises ValueError."""
    if tokenizer is None:
        if not isinstance(listed, list) or not listed:
            raise ValueError("it has neither a tokenizer nor a vocabulary")
        return Vocabulary([str(piece) for piece in listed])
    pieces, scores = [], []
    try:
        for entry in wire.fields(tokenizer, 0, len(tokenizer)):
            if entry.number == _PIECES:
                parts = {
                    p.number: tokenizer[p.payload : p.end] for p in wire.fields(tokenizer, entry.payload, entry.end)
                }
                pieces.append(parts[_TEXT].decode())
                scores.append(struct.unpack("<f", parts.get(_SCORE, bytes(4)))[0])
    except (wire.WireError, KeyError, struct.error, UnicodeDecodeError):
        raise ValueError("its tokenizer is damaged") from None
    return Vocabulary(pieces, scores)
