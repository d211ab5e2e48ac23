"""The two errors that are not bugs: the user's input is bad, or a runtime refuses the model."""

import difflib
from collections.abc import Iterable
from pathlib import Path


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
    """The known names that `name` most likely stands for."""
    names = list(known)
    close = difflib.get_close_matches(name, names, count, cutoff=0.6)
    containing = [other for other in names if name.lower() in other.lower()]
    found = list(dict.fromkeys(close + containing))[:count]
    return found or difflib.get_close_matches(name, names, count, cutoff=0)
