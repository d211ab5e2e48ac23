"""The names of classes: reading them from a list, a table, YAML or JSON, and finding a class by its label."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from onnxport.core.messages import Warn, some_of
from onnxport.errors import OnnxportError, nearest_names
from onnxport.formats.tables import Row, column_list, heading_key, read_table_text, split_rows, whole_number
from onnxport.formats.yaml_files import parse_yaml
from onnxport.labels.matching import LabelEntry
from onnxport.program.ports import Output

_FORM = "Give one name a line, or YAML or JSON with a list of names or a table from number to name."
_KEYS = ("names", "classes", "id2label", "labels")
_TITLE = re.compile(
    r"\W*((id|index|idx)\W+)?(class(es)?|labels?|names?|categor(y|ies))([ _]?names?)?\W*", re.IGNORECASE
)
_NAME_HEADINGS = (re.compile(r"(\w+ )?names?|(class|label)names?"), re.compile(r"class(es)?|labels?|category|species"))
_NUMBER_HEADINGS = (
    re.compile(r"((class|label|category) ?)?(id|index|idx|number|no|nr)"),
    re.compile(r"class|label|category|value"),
)
_NUMBER_FIRST = re.compile(
    r"""[#(\["']?(?P<number>\d{1,9})[)\]"']?(?P<mark>\s*(?:[:;=\t]|[.,](?!\d))\s*|\s+-\s+|\s+)(?P<name>.*\S)"""
)
_NUMBER_LAST = re.compile(r"(?P<name>.*?\S)(?P<mark>\s?[:=] *| )(?P<number>\d{1,9})")
_NAME_IN_BRACKETS = re.compile(r"""[\[{][^\[\]{}"',:\n]*[\]}]\s*[^\s#]""")
_CVAT_LABEL = re.compile(r"^([^#:\n][^:\n]*):\d+,\d+,\d+:.*:.*$", re.MULTILINE)
_PBTXT_ITEM = re.compile(r"^\s?item *:? *\{", re.MULTILINE)
_WORDNET_ID = re.compile(r"n\d{8}")
_PLACEHOLDER = re.compile(r"n/?a|none|null|unused|reserved|\W*", re.IGNORECASE)
_TWICE_IN_IMAGENET = ("crane", "maillot")


def read_classes(path: Path) -> list[str]:
    """Read the file of --classes. Raise if it is missing or names no class."""
    if not path.is_file():
        raise OnnxportError(f"--classes {path} is not a file.", "Check the path.")
    names = read_class_file(path)
    if not names:
        raise OnnxportError(f"{path} names no classes.", _FORM)
    return names


def stated_classes(metadata: Mapping[str, str]) -> list[str] | None:
    """Return the class names in a model's metadata, where Ultralytics writes them as a Python dict."""
    try:
        return class_list(ast.literal_eval(metadata.get("names", "")))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def class_name(label: int, port: Output) -> str:
    """Return the name of a class, or its number as "#3"."""
    return port.classes[label] if port.classes and 0 <= label < len(port.classes) else f"#{label}"


def spelling(name: str) -> str:
    """Normalise a name, so that its case, its spaces and its underscores do not matter."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def class_numbers(
    entries: Iterable[LabelEntry], port: Output, count: int | None, warn: Warn, *, in_order: bool = True
) -> dict[str, int]:
    """Map the text of each label to the number of its class. Raise for one that the model lacks.

    `port` holds the model's class names, and `count` is its number of classes, where those are known. With `in_order`,
    labels that name every class of a model without names are taken in alphabetical order.
    """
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
    """Return three maps from a spelling to the classes that have it, from the strictest to the loosest.

    The last has the parts of lines such as ImageNet's "n01440764 tench, Tinca tinca".
    """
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
        hint = "The model has no class names. Export it with --classes FILE, which lists them in the model's order."
    raise OnnxportError(f"{entry.where}: there is no class {text[:100]!r}.", hint)


def read_class_file(path: Path) -> list[str]:
    """Return the class names in a file, in the order of their numbers. It may be a list, a table, YAML or JSON."""
    text, separators = read_table_text(path)
    start = text.lstrip()
    is_alphabet = all(len(line) < 2 for line in text.splitlines())  # Its letters may be separators or brackets.
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        names = _names_in_yaml_or_json(text, path)
    elif is_alphabet:
        names = [line for line in text.splitlines() if line]
    elif _PBTXT_ITEM.search(text):
        raise OnnxportError(
            f"{path} is a TensorFlow label map, and that format is not read.",
            'Write its names in a text file, one a line, in the order of their ids. Write "N/A" for an unused id.',
        )
    elif _CVAT_LABEL.search(text):
        names = [line.partition(":")[0].strip() for line in text.splitlines() if line.strip() and line[0] != "#"]
    elif start.startswith(("{", "[")) and not _NAME_IN_BRACKETS.match(start):
        names = _names_in_yaml_or_json(text, path)
    else:
        names = _names_in_table(text, separators, path) or _names_in_lines(text, path)
    _require_distinct(names, path)
    return names


def _require_distinct(names: list[str], path: Path) -> None:
    for name, count in Counter(names).items():
        if re.search("[\ud800-\udfff]", name):
            raise OnnxportError(f"{path}: the name {name!a} holds half of a character.", "Type that name again.")
        is_imagenet = len(names) in (1000, 1001) and name in _TWICE_IN_IMAGENET
        if count > 1 and not is_imagenet and not _PLACEHOLDER.fullmatch(name):
            first, second, *_ = (number for number, other in enumerate(names) if other == name)
            raise OnnxportError(
                f"{path}: classes {first} and {second} are both called {name[:100]!r}.",
                'Give each class its own name. If a number is part of a name, use a JSON list: ["1 euro", "2 euro"]',
            )


def _by_numbers(names: list[str], numbers: list[int | None]) -> list[str] | None:
    """Return the names in the order of their numbers, or None unless those count from 0 or 1 without gaps."""
    by_number = dict(zip(numbers, names, strict=True))
    wanted = range(len(names)) if 0 in by_number else range(1, len(names) + 1)
    return [by_number[number] for number in wanted] if set(by_number) == set(wanted) else None


def _gaps_error(path: Path) -> OnnxportError:
    return OnnxportError(
        f"{path}: the numbers of the classes have gaps or repeats.",
        'Number them from 0, and call a class that is not used "N/A". Or give a JSON list of the names.',
    )


def _names_in_table(text: str, separators: list[str], path: Path) -> list[str] | None:
    """Read the names from a table. Return None without headings or a column of numbers, as a name may hold a comma."""
    for separator in separators:
        if separator == " ":
            continue
        rows = [row for row in split_rows(text, separator, path) if not row.text.startswith("# ")]
        while len(rows) > 2 and rows[0].width == 1:  # A title.
            rows = rows[1:]
        _require_all_numbered(rows[1:], path)
        if len(rows) < 2 or any(row.width < 2 for row in rows):
            continue
        keys = [heading_key(cell) for cell in rows[0].cells]
        numeric = [at for at in range(rows[0].width) if all(whole_number(row.cell(at)) is not None for row in rows[1:])]
        is_known = any(pattern.fullmatch(key) for pattern in (*_NAME_HEADINGS, *_NUMBER_HEADINGS) for key in keys)
        has_headings = any(whole_number(rows[0].cell(at)) is None for at in numeric) if numeric else is_known
        if has_headings and (is_known or len(rows) > 2):
            return _from_columns(rows[0], rows[1:], numeric, path)
        is_prose = numeric == [0] and len({row.width for row in rows}) > 1  # As in "0,tench, Tinca tinca".
        if numeric and not has_headings and not is_prose:
            return _from_columns(None, rows, numeric, path)
    return None


def _require_all_numbered(rows: list[Row], path: Path) -> None:
    """Raise for a row without its name or number, which would turn the others into names such as "cat,0"."""

    def without_number_in(column: int) -> list[Row]:
        return [row for row in rows if row.width < 2 or whole_number(row.cell(column)) is None]

    lacking = min(without_number_in(0), without_number_in(1), key=len)
    if lacking and 2 * len(lacking) <= len(rows) and all(row.width <= 2 for row in rows):
        raise OnnxportError(
            f"{path}, line {lacking[0].line}: it lacks the name or the number of a class.",
            "Complete or remove the row.",
        )


def _from_columns(headings: Row | None, rows: list[Row], numeric: list[int], path: Path) -> list[str]:
    """Read the names from a table's rows. `numeric` lists the columns that hold only whole numbers."""
    keys = [heading_key(cell) for cell in headings.cells] if headings else []

    def headed(patterns: tuple[re.Pattern[str], ...], columns: list[int]) -> list[int]:
        """Return the columns whose heading matches the first pattern that any of them matches."""
        for pattern in patterns:
            if matching := [at for at in columns if at < len(keys) and pattern.fullmatch(keys[at])]:
                return matching
        return []

    def numbers_in(column: int) -> list[int | None]:
        return [whole_number(row.cell(column)) for row in rows]

    width = max(row.width for row in rows)
    number_columns = headed(_NUMBER_HEADINGS, numeric)
    name_columns = headed(_NAME_HEADINGS, [at for at in range(width) if at not in number_columns])
    if not name_columns and width == 2:
        number_columns = number_columns or numeric
        name_columns = [at for at in range(width) if at not in number_columns]
    unclear = OnnxportError(
        f"{path}, line {(headings or rows[0]).line}: it is unclear which columns hold the names and the numbers of the "
        f"classes. {column_list(headings, rows[0])}.",
        'Keep two columns, under the headings "id" and "name". Put a name that holds the separator in quotes.',
    )
    if len(name_columns) != 1 or len({tuple(numbers_in(at)) for at in number_columns}) > 1:
        raise unclear
    names = [row.cell(name_columns[0]) for row in rows]
    if not all(names) or (headings and width > headings.width):
        raise unclear
    if number_columns:
        if ordered := _by_numbers(names, numbers_in(number_columns[0])):
            return ordered
        raise _gaps_error(path)
    if any(_by_numbers(names, numbers_in(at)) not in (None, names) for at in numeric if at not in name_columns):
        raise unclear  # A column under another heading would give another order.
    return names


def _names_in_lines(text: str, path: Path) -> list[str]:
    """Read one name from each line, without any number or quotes around it."""
    lines = [line.strip(" \t\xa0").rstrip(",;\t") for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if len(lines) == 1:
        lines = re.split(r"\s*[,;\t]\s*", lines[0])
    if len(lines) > 2 and _TITLE.fullmatch(lines[0]):
        lines = lines[1:]
    lines = _without_numbers(lines, _NUMBER_FIRST, path) or _without_numbers(lines, _NUMBER_LAST, path) or lines
    return [line[1:-1] if len(line) > 1 and line[0] == line[-1] in "\"'" else line for line in lines]


def _without_numbers(lines: list[str], pattern: re.Pattern[str], path: Path) -> list[str] | None:
    """Return the names of numbered lines in order, or None where the numbers belong to the names, as in "20 km/h"."""
    matches = [match for line in lines if len(line) < 1000 and (match := pattern.fullmatch(line))]
    if not matches or len(matches) < len(lines):
        return None
    names = [match["name"] for match in matches]
    numbers = [whole_number(match["number"]) for match in matches]
    ordered = _by_numbers(names, numbers)
    if all(match["mark"].strip(" ") for match in matches) and not any(map(str.isdecimal, names)):
        if ordered is None:
            raise _gaps_error(path)
        return ordered
    # As in "1 euro" and "2 euros".
    is_unit = len(names) > 1 and len({name.casefold().removesuffix("s") for name in names}) == 1
    is_suffix = pattern is _NUMBER_LAST and 0 not in numbers
    return None if is_unit or is_suffix else ordered


def _names_in_yaml_or_json(text: str, path: Path) -> list[str]:
    try:
        try:
            # YAML cannot read all of JSON: an emoji is escaped as two halves.
            content = json.loads(text, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            content = parse_yaml(text.expandtabs(2), as_text=True)
    except ValueError as error:
        raise OnnxportError(f"{path} cannot be read as YAML or JSON: {error}.", _FORM) from None
    names = class_list(content)
    if names is None:
        raise OnnxportError(f"{path} holds no list of class names that is numbered from 0 without gaps.", _FORM)
    return names


def class_list(content: Any) -> list[str] | None:
    """Return the names in parsed YAML or JSON, or None if it holds none.

    It may be a list, a mapping from number to name or the reverse, or a config that has one of these.
    """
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
    names = [_name_in(entry) for entry in content]
    if not all(isinstance(name, str) for name in names):
        return None
    if any(isinstance(entry, dict) and "id" in entry for entry in content):
        ids = [entry.get("id") if isinstance(entry, dict) else None for entry in content]
        return _by_numbers(names, [whole_number(str(each)) for each in ids])
    return names


def _name_in(entry: Any) -> Any:
    """Return the name in one entry. CVAT writes a class as {"name": "cat"}, and Keras as ["n02123045", "tabby"]."""
    if isinstance(entry, dict):
        return entry.get("name")
    if isinstance(entry, list) and entry:
        # ImageNet's folders are called by the WordNet id, so a label may give that.
        return " ".join(map(str, entry)) if _WORDNET_ID.fullmatch(str(entry[0])) else entry[-1]
    return entry
