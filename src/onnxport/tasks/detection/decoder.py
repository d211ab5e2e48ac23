"""A way to take a detector's outputs, and the user's name for one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from onnxport.errors import OnnxportError, did_you_mean
from onnxport.processing import DecodingStep
from onnxport.tasks.detection.families import ALIASES, FAMILIES, Family
from onnxport.tasks.detection.tables import BOX_NAMES

_COLUMNS = (*dict.fromkeys(name for names in BOX_NAMES.values() for name in names), "score", "class", "scores")
_ALL_COLUMNS = (*_COLUMNS, "objectness", "skip")


@dataclass(frozen=True)
class Decoder:
    """One way to take a model's outputs."""

    family: Family
    steps: list[DecodingStep]
    """From the outputs to candidates."""
    columns: str = ""
    """For a table: the names of its columns, as --decoder takes them."""
    is_filtered: bool = False
    """Whether the graph has chosen its boxes, so that they need no NMS."""
    knows_its_family: bool = True
    is_certain: bool = True
    """False where the user must confirm it, even if nothing else fits."""


@dataclass(frozen=True)
class NamedDecoder:
    """What --decoder asks for."""

    families: Sequence[str] = ()
    columns: str = ""

    @classmethod
    def parse(cls, text: str | None) -> "NamedDecoder":
        words = re.findall(r"[^\s,;:]+", text or "")
        families = ALIASES.get(words[0], [words[0]]) if words and words[0] not in _ALL_COLUMNS else []
        columns = words[1:] if families else words
        if families and families[0] not in FAMILIES:
            hint = did_you_mean(words[0], FAMILIES, f"There are: {', '.join(FAMILIES)}")
            raise OnnxportError(f"There is no decoder {words[0]!r}.", hint)
        if unknown := [word for word in columns if word not in _ALL_COLUMNS]:
            raise OnnxportError(
                f"--decoder {text}: there is no column called {unknown[0]!r}.", f"There are: {', '.join(_ALL_COLUMNS)}"
            )
        return cls(families, ",".join(columns))
