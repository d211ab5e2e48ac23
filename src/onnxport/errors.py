"""The two errors that are not bugs: the user's input is bad, or a runtime refuses the model."""

import difflib
from collections.abc import Iterable
from pathlib import Path

_LEAST_SIMILARITY = 0.7
"""Two swapped letters in a word of four give 0.75. The chips rk3328 and rk3568 give 0.67."""
_MOST_LISTED = 10


class OnnxportError(Exception):
    """Bad input or usage. `message` names the cause and `hint` the next step."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n  {self.hint}" if self.hint else self.message


class RunError(OnnxportError):
    """A toolchain or runtime cannot build or run a model. From a target, it means `failed`."""

    def __init__(self, message: str, hint: str = "", *, log: Path | None = None) -> None:
        super().__init__(message, hint)
        self.log = log


def nearest(name: str, known: Iterable[str], count: int = 5) -> list[str]:
    """The known names that `name` may be a slip for, or a part of. Empty if none is near."""
    names = list(known)
    close = difflib.get_close_matches(name, names, count, cutoff=_LEAST_SIMILARITY)
    containing = [other for other in names if name.lower() in other.lower()]
    return list(dict.fromkeys(close + containing))[:count]


def did_you_mean(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """A hint: the guess if a known name is near, and then `otherwise`."""
    likely = nearest(name, known, 1)
    return f"Did you mean {likely[0]}? {otherwise}".strip() if likely else otherwise


def nearest_names(name: str, known: Iterable[str], count: int = 5) -> str:
    """A hint for a list that may be long: up to `count` near names, or else the first ones."""
    names = list(known)
    if likely := nearest(name, names, count):
        return f"The nearest names are: {', '.join(likely)}"
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return f"The names are: {', '.join(names[:_MOST_LISTED])}{more}" if names else ""
