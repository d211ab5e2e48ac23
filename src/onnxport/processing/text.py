"""From texts, as an array of strings [N], to the tokens that a model takes."""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import PositiveInt, PrivateAttr

from onnxport.processing.base import Array, Call, Step
from onnxport.processing.keys import Key
from onnxport.processing.tensor import convert

TOKENIZER = "tokenizer.json"
TokenPart = Literal["ids", "mask", "types"]
TOKEN_VALUES: dict[TokenPart, str] = {"ids": "token ids", "mask": "token mask", "types": "token types"}
"""The named values that tokenising gives, each [N, tokens]."""


def tokenize(texts: Array, tokenizer: Any, prefix: str) -> tuple[Array, Array, Array]:
    """Return the token ids, the attention mask and the type ids. The tokeniser's file says how it cuts and pads."""
    rows = tokenizer.encode_batch([prefix + text for text in texts.tolist()])
    ids, mask, types = np.array([(row.ids, row.attention_mask, row.type_ids) for row in rows]).transpose(1, 0, 2)
    return ids, mask, types


class TokenizerFile:
    """A tokenizer.json, which is read once, when it is first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def _loaded(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self.path))

    def encode_batch(self, texts: list[str]) -> Any:
        return self._loaded.encode_batch(texts)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Tokenize(Step):
    """Gives one input of a text model. The folder of its tokenizer.json is pydantic's validation context."""

    op: Literal["tokenize"] = "tokenize"
    part: TokenPart
    dtype: str = "int64"
    max_tokens: PositiveInt
    padded: bool = False
    """Whether every text is filled up to `max_tokens`, and not only to the longest of its batch."""
    prefix: str = ""
    _tokenizer: TokenizerFile = PrivateAttr()

    def model_post_init(self, folder: Path | None, /) -> None:
        self._tokenizer = TokenizerFile((folder or Path()).absolute() / TOKENIZER)

    @property
    def tokenizer(self) -> TokenizerFile:
        return self._tokenizer

    def calls(self, source: Key, result: Key) -> list[Call]:
        settings = {"tokenizer": self._tokenizer, "prefix": self.prefix}
        return [
            Call(tokenize, (source,), tuple(TOKEN_VALUES.values()), settings, shared=True),
            Call(convert, (TOKEN_VALUES[self.part],), (result,), {"dtype": self.dtype}),
        ]

    def describe(self) -> str:
        first = f"put {self.prefix!r} before it, " if self.prefix else ""
        length = f"{'exactly' if self.padded else 'at most'} {self.max_tokens}"
        part = {"ids": "ids", "mask": "attention mask", "types": "type ids"}[self.part]
        return f"{first}tokenise with {TOKENIZER} ({length} tokens), and take the {part}"
