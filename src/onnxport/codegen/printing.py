"""A generated program, and what its two languages share."""

import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxport.codegen.deployment import Deployment
from onnxport.core.target import Language
from onnxport.processing import Key

WIDTH = 120
SELFTEST = "selftest"
"""The folder of the arrays that the self-test reads."""


class NoCodeError(Exception):
    """A language lacks something that a bundle needs. The argument names it."""


@dataclass(frozen=True)
class GeneratedCode:
    """The files of a generated program, by their names."""

    language: Language
    deployment: Deployment
    files: dict[str, str]
    shown: list[str]
    """The files that a report shows. The first is the one to start from."""

    @property
    def title(self) -> str:
        runtimes = " and ".join(each.title for each in self.deployment.distinct_runtimes)
        return f"{self.language.capitalize()} for {runtimes}"

    @property
    def notes(self) -> list[str]:
        return [each.note for each in self.deployment.distinct_runtimes if each.note]

    def with_readme(self, lines: Sequence[str]) -> Self:
        """Return a copy with a README.md, which has the title, these lines and the notes."""
        paragraphs = [f"# {self.title}", "\n".join(lines)]
        if self.notes:
            paragraphs.append("\n".join(self.notes))
        return replace(self, files=self.files | {"README.md": "\n\n".join(paragraphs) + "\n"})


class Variables:
    """The variables of one generated function.

    The names of values come from files, and reach code only as these variables or inside a string literal.
    """

    def __init__(self, is_reserved: Callable[[str], bool]) -> None:
        self._is_reserved = is_reserved
        self._names: dict[Key, str] = {}
        self.assigned: set[Key] = set()
        """The values that the code so far has set."""

    def __call__(self, value: Key) -> str:
        """Return the variable that holds this value."""
        if value not in self._names:
            stem = re.sub(r"[^a-z0-9]+", "_", str(value).lower()).strip("_")[:32] or "x"
            if stem[0].isdigit() or self._is_reserved(stem):
                stem = f"x_{stem}"
            name = stem
            count = 1
            while name in self._names.values():
                count += 1
                name = f"{stem}_{count}"
            self._names[value] = name
        return self._names[value]

    def assign(self, value: Key) -> str:
        """Return the variable that holds this value, for a statement that sets it."""
        self.assigned.add(value)
        return self(value)


def wrapped(start: str, items: Sequence[str], end: str, indent: str = "") -> str:
    """Format a call or a list on one line, or with its items on as few further lines as fit. No item is broken."""
    line = f"{indent}{start}{', '.join(items)}{end}"
    if len(line) <= WIDTH and "\n" not in line:
        return line
    lines = [""]
    inner = indent + "    "
    for item in items:
        if lines[-1] and ("\n" in item + lines[-1] or len(f"{inner}{lines[-1]} {item},") > WIDTH):
            lines.append("")
        lines[-1] = f"{lines[-1]} {item},".lstrip()
    return "\n".join([indent + start, textwrap.indent("\n".join(lines).removesuffix(","), inner), indent + end])
