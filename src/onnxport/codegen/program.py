"""A generated program, and what its two languages share."""

import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxport.codegen.flow import Flow
from onnxport.core.target import Language

WIDTH = 120
SELFTEST = "selftest"
"""The folder of the arrays that the self-test reads."""


@dataclass(frozen=True)
class Program:
    language: Language
    flow: Flow
    files: dict[str, str]
    shown: list[str]
    """The files that a report shows. The first is the one to start from."""

    @property
    def title(self) -> str:
        return f"{self.language.capitalize()} for {' and '.join(each.title for each in self.flow.runtimes)}"

    @property
    def notes(self) -> list[str]:
        return [each.note for each in self.flow.runtimes if each.note]

    def with_readme(self, lines: Sequence[str]) -> "Program":
        text = "\n".join([f"# {self.title}", "", *lines, *(["", *self.notes] if self.notes else [])]) + "\n"
        return Program(self.language, self.flow, self.files | {"README.md": text}, self.shown)


class Variables:
    """Names come from files, and reach code only as these variables or inside a string literal."""

    def __init__(self, is_reserved: Callable[[str], bool]) -> None:
        self._is_reserved = is_reserved
        self._names: dict[str, str] = {}

    def __call__(self, value: str) -> str:
        if value not in self._names:
            stem = re.sub(r"[^a-z0-9]+", "_", value.lower()).strip("_")[:32] or "x"
            stem = f"x_{stem}" if stem[0].isdigit() or self._is_reserved(stem) else stem
            name, count = stem, 1
            while name in self._names.values():
                count += 1
                name = f"{stem}_{count}"
            self._names[value] = name
        return self._names[value]

    def __contains__(self, value: str) -> bool:
        return value in self._names


def wrapped(start: str, items: Sequence[str], end: str, indent: str = "") -> str:
    """A call or a list on one line, or with its items on as few further lines as fit. No item is broken."""
    if len(line := f"{indent}{start}{', '.join(items)}{end}") <= WIDTH and "\n" not in line:
        return line
    lines, inner = [""], indent + "    "
    for item in items:
        if lines[-1] and ("\n" in item + lines[-1] or len(f"{inner}{lines[-1]} {item},") > WIDTH):
            lines.append("")
        lines[-1] = f"{lines[-1]} {item},".lstrip()
    return "\n".join([indent + start, textwrap.indent("\n".join(lines).removesuffix(","), inner), indent + end])
