"""The names of classes: reading a list of them, and finding a class by what a label calls it."""

import ast
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from onnxport.core.errors import OnnxportError, nearest
from onnxport.core.interface import Output
from onnxport.core.text import some_of
from onnxport.formats.files import read_text
from onnxport.formats.yaml_files import parse_yaml
from onnxport.tasks.base import Json, Warn
from onnxport.tasks.labels import LabelEntry

_KEYS = ("names", "classes", "id2label", "labels")
_TITLE = re.compile(
    r"\W*((id|index|idx)\W+)?(class(es)?|labels?|names?|categor(y|ies))([ _]?names?)?\W*", re.IGNORECASE
)
_NUMBERED = re.compile(r"\W?(\d+)\W?(?:\s*[:,;.\t]\s*|\s+)(.*\S)")
_FORM = "Give one name a line, or YAML or JSON with a list of names or a table from number to name."


def read_classes(path: Path) -> list[str]:
    if not path.is_file():
        raise OnnxportError(f"--classes {path} is not a file.", "Check the path.")
    text = read_text(path)
    if path.suffix.lower() in (".yaml", ".yml", ".json") or text.lstrip().startswith(("{", "[")):
        names = _structured(text, path)
    else:
        names = _lines(text, path)
    if not names:
        raise OnnxportError(f"{path} names no classes.", _FORM)
    return names


def _lines(text: str, path: Path) -> list[str]:
    if all(len(line) < 2 for line in text.splitlines()):  # An alphabet, whose letters may be separators.
        return [line for line in text.splitlines() if line]
    lines = [line for each in text.splitlines() if (line := each.strip(" \t\xa0").rstrip(",;\t"))]
    lines = [line for line in lines if not line.startswith("# ")]
    if len(lines) == 1:
        lines = re.split(r"\s*[,;\t]\s*", lines[0])
    if lines[2:] and _TITLE.fullmatch(lines[0]):
        lines = lines[1:]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    numbers = [int(match[1]) for match in numbered]
    first = min(numbers, default=0)
    if len(numbered) == len(lines) and first < 2 and sorted(numbers) == list(range(first, first + len(lines))):
        lines = [match[2] for match in sorted(numbered, key=lambda match: int(match[1]))]
    return [line[1:-1] if line[1:] and line[0] == line[-1] in "\"'" else line for line in lines]


def _structured(text: str, path: Path) -> list[str]:
    try:
        content = parse_yaml(text.expandtabs(2), as_text=True)  # JSON may be indented with tabs, and YAML not.
    except ValueError as error:
        raise OnnxportError(f"{path} cannot be read as YAML or JSON: {error}.", _FORM) from None
    names = class_list(content)
    if names is None:
        raise OnnxportError(f"{path} holds no list of class names that is numbered from 0 without gaps.", _FORM)
    return names


def class_list(content: Any) -> list[str] | None:
    """From a list, a table from number to name or the reverse, or a config that has one of these."""
    if isinstance(content, dict):
        nested = [value for key, value in content.items() if str(key).lower() in _KEYS and not isinstance(value, str)]
        if nested:
            return class_list(nested[0])
        if not all(str(key).isdecimal() for key in content):
            content = {str(number): name for name, number in content.items()}
        by_number = {int(key): name for key, name in content.items() if str(key).isdecimal()}
        content = [by_number.get(number) for number in range(len(content))]
    if not isinstance(content, list):
        return None
    names = [" ".join(map(str, name)) if isinstance(name, list) else name for name in content]
    return names if all(isinstance(name, str) for name in names) else None


def stated_classes(metadata: Mapping[str, str]) -> list[str] | None:
    """Ultralytics writes them into a file's metadata, as a Python dict."""
    try:
        return class_list(ast.literal_eval(metadata.get("names", "")))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def class_name(label: int, port: Output) -> str:
    return port.classes[label] if port.classes and 0 <= label < len(port.classes) else f"#{label}"


def class_entry(label: int, port: Output) -> Json:
    """As `run --json` gives a class."""
    names = port.classes or []
    return {"label": int(label), "name": names[label] if 0 <= label < len(names) else None}


def spelling(name: str) -> str:
    """What is the same however a name was typed."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def class_numbers(
    entries: Iterable[LabelEntry], port: Output, count: int | None, warn: Warn, *, in_order: bool = True
) -> dict[str, int]:
    """The number of the class that each label's text means. With `in_order`, a full set of names is alphabetical."""
    firsts = {entry.value: entry for entry in reversed(list(entries))}
    names = port.classes
    if in_order and not names and len(firsts) == count and not any(map(_whole_number_in, firsts)):
        names = sorted(firsts)
        warn(
            f"The model has no class names, so they are assumed to be in alphabetical order: {some_of(names)}. "
            "Give them with --classes when you export."
        )
    known = _spellings(tuple(names or ()))
    return {text: _number_of(entry, known, names, count) for text, entry in reversed(firsts.items())}


def _whole_number_in(text: str) -> re.Match[str] | None:
    return re.fullmatch(r"(\d{1,9})([.,]0*)?", text)


@lru_cache(maxsize=1)
def _spellings(names: tuple[str, ...]) -> list[dict[str, set[int]]]:
    """From the strictest. ImageNet's lists have lines such as "n01440764 tench, Tinca tinca"."""
    levels: list[dict[str, set[int]]] = [{}, {}, {}]
    for number, name in enumerate(names):
        parts = [*name.split(","), *re.findall(r"^n\d{8}\b|(?<=^n\d{8} )[^,]+", name)]
        for level, texts in zip(levels, ([name], [spelling(name)], map(spelling, parts)), strict=True):
            for text in texts:
                level.setdefault(text, set()).add(number)
    return levels


def _number_of(entry: LabelEntry, known: list[dict[str, set[int]]], names: list[str] | None, count: int | None) -> int:
    text = entry.value
    found = known[0].get(text) or known[1].get(spelling(text)) or known[2].get(spelling(text)) or set()
    if len(found) == 1:
        return min(found)
    if found:
        raise OnnxportError(f"{entry.where}: the classes {sorted(found)} are all called {text!r}.", "Give its number.")
    if number := _whole_number_in(text):
        if count is not None and int(number[1]) >= count:
            raise OnnxportError(
                f"{entry.where}: there is no class {text}.", f"The classes count from 0 to {count - 1}."
            )
        return int(number[1])
    if names:
        hint = f"The nearest names are: {', '.join(nearest(text, names, 3))}"
    else:
        hint = "The model has no class names. Give class numbers, or export it with --classes FILE."
    raise OnnxportError(f"{entry.where}: there is no class {text[:100]!r}.", hint)
