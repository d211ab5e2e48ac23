"""The names of classes: reading a list of them, and finding a class by what a label calls it."""

import ast
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from onnxport.core.text import some_of
from onnxport.errors import OnnxportError, nearest_names
from onnxport.formats.tables import whole_number
from onnxport.program.ports import Output
from onnxport.tasks.class_files import FORM, read_class_file
from onnxport.tasks.class_files import class_list as class_list
from onnxport.tasks.labels import LabelEntry
from onnxport.tasks.parts import Warn
from onnxport.tasks.results import Json


def read_classes(path: Path) -> list[str]:
    if not path.is_file():
        raise OnnxportError(f"--classes {path} is not a file.", "Check the path.")
    names = read_class_file(path)
    if not names:
        raise OnnxportError(f"{path} names no classes.", FORM)
    return names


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
    numbers = {text: number for text in firsts if (number := whole_number(text)) is not None}
    if in_order and not names and len(firsts) == count and not numbers:
        names = sorted(firsts)
        warn(
            f"The model has no class names, so they are assumed to be in alphabetical order: {some_of(names)}. "
            "Give them with --classes when you export."
        )
    known = _spellings(tuple(names or ()))
    # Where classes are called "1" to "6", a label 0 shows that no number among the labels is a name.
    named = [text in known[0] or str(number) in known[0] for text, number in numbers.items()]
    past_the_last = count is not None and max(numbers.values(), default=0) >= count
    are_names = all(named) or (any(named) and past_the_last)
    found = {}
    for text, entry in reversed(firsts.items()):
        if text in numbers and not are_names:
            found[text] = _class_with_number(entry, numbers[text], count, has_names=bool(names))
        else:
            name = str(numbers[text]) if text in numbers and text not in known[0] else text
            found[text] = _class_with_name(entry, name, known, names)
    return found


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


def _class_with_number(entry: LabelEntry, number: int, count: int | None, *, has_names: bool) -> int:
    if count is not None and number >= count:
        hint = f"The classes count from 0 to {count - 1}."
        if not has_names:
            hint += " If these numbers are their names, list them in the model's order, and export with --classes FILE."
        raise OnnxportError(f"{entry.where}: there is no class {entry.value}.", hint)
    return number


def _class_with_name(entry: LabelEntry, text: str, known: list[dict[str, set[int]]], names: list[str] | None) -> int:
    found = known[0].get(text) or known[1].get(spelling(text)) or known[2].get(spelling(text)) or set()
    if len(found) == 1:
        return min(found)
    if found:
        raise OnnxportError(f"{entry.where}: the classes {sorted(found)} are all called {text!r}.", "Give its number.")
    if names:
        hint = nearest_names(text, names, 3)
    else:
        hint = "The model has no class names. Give class numbers, or export it with --classes FILE."
    raise OnnxportError(f"{entry.where}: there is no class {text[:100]!r}.", hint)
