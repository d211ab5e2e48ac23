"""The character of each class, from a model's metadata or from --classes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text
from onnxport.labels.classes import read_classes

METADATA_KEY = "character"
_FORM = "Give --classes the model's own list, with one character a line, and without a title."
_BLANK_NAME = re.compile(r"[<\[]?(ctc.?)?(blank|blk|pad|eps)[>\]]?", re.IGNORECASE)
_SPACE_NAMES = ("<space>", "[space]")


@dataclass(frozen=True)
class CharacterList:
    """Characters as someone listed them: with or without the blank, and in PaddleOCR also without the space."""

    where: str
    lines: list[str]
    """Empty ones too."""

    @classmethod
    def in_file(cls, path: Path) -> Self:
        """Read one character a line, or a list in JSON or YAML. In a text file, no character has a special meaning."""
        if path.suffix.lower() in (".json", ".yaml", ".yml") or not path.is_file():
            return cls(str(path), read_classes(path))
        return cls(str(path), read_text(path).removesuffix("\n").split("\n"))

    @classmethod
    def in_metadata(cls, metadata: Mapping[str, str]) -> Self | None:
        text = metadata.get(METADATA_KEY, "").replace("\r\n", "\n")
        return cls(f"The metadata {METADATA_KEY!r}", text.removesuffix("\n").split("\n")) if text else None

    def of_classes(self, count: int, blank: int) -> list[str]:
        """Return the text of each of `count` classes. That of class number `blank`, the first or the last, is empty."""
        # Spaces after a character come from an editor. A line of only spaces is the space itself.
        listed = [line.strip(" \t") or line[0] for line in self.lines if line]
        if len(listed) == 1 and len(listed[0]) >= count - 2:  # An alphabet in one line.
            listed = list(listed[0])
        listed = [" " if each.lower() in _SPACE_NAMES else each for each in listed]
        end = -1 if blank else 0
        if len(listed) == count or (listed and _BLANK_NAME.fullmatch(listed[end])):
            self._require_blank(listed.pop(end), blank)
        if len(listed) == count - 2 and blank == 0:
            self._require_no_lost_space()
            listed.append(" ")
        elif len(listed) != count - 1:
            raise OnnxportError(
                f"{self.where} has {len(listed):,} characters, and the model has {count:,} classes, "
                "of which one is the blank.",
                _FORM,
            )
        self._require_no_title(listed)
        return [*listed[:blank], "", *listed[blank:]]

    def _require_blank(self, name: str, blank: int) -> None:
        if name.isalnum() and len(name) == 1:
            raise OnnxportError(
                f"{self.where} has {name!r} for class {blank}, which is the model's blank.",
                f"{_FORM} Leave the blank out, or call it <blank>.",
            )

    def _require_no_lost_space(self) -> None:
        """One empty line among the characters may be the space, and each character after it would then be wrong."""
        filled = [number for number, line in enumerate(self.lines) if line]
        empty = [number for number in range(filled[-1] if filled else 0) if not self.lines[number]]
        if len(empty) == 1:
            raise OnnxportError(
                f"{self.where}, line {empty[0] + 1}: it is unclear whether this empty line stands for the space.",
                "If it does, write <space> there. Otherwise remove it.",
            )

    def _require_no_title(self, characters: list[str]) -> None:
        """A title can make the count right, in the place of the space that PaddleOCR adds."""
        first, *others = characters or [""]
        is_word = len(first) > 2 and first[0] not in "<["
        if is_word and all(len(each) <= 2 for each in others):
            raise OnnxportError(f"{self.where} starts with {first[:50]!r}, which is not one character.", _FORM)
