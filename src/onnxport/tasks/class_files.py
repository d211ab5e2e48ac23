"""Files that name the classes: a list, a table, YAML or JSON."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from onnxport.errors import OnnxportError
from onnxport.formats.tables import Row, column_list, heading_key, read_table_text, split_rows, whole_number
from onnxport.formats.yaml_files import parse_yaml

FORM = "Give one name a line, or YAML or JSON with a list of names or a table from number to name."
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


def read_class_file(path: Path) -> list[str]:
    text, separators = read_table_text(path)
    start = text.lstrip()
    is_alphabet = all(len(line) < 2 for line in text.splitlines())  # Its letters may be separators or brackets.
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        names = _structured(text, path)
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
        names = _structured(text, path)
    else:
        names = _in_table(text, separators, path) or _in_lines(text, path)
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
    """The names in the order of their numbers, if those count from 0 or 1 without gaps."""
    by_number = dict(zip(numbers, names, strict=True))
    wanted = range(len(names)) if 0 in by_number else range(1, len(names) + 1)
    return [by_number[number] for number in wanted] if set(by_number) == set(wanted) else None


def _gaps(path: Path) -> OnnxportError:
    return OnnxportError(
        f"{path}: the numbers of the classes have gaps or repeats.",
        'Number them from 0, and call a class that is not used "N/A". Or give a JSON list of the names.',
    )


def _in_table(text: str, separators: list[str], path: Path) -> list[str] | None:
    """None if the text has neither headings nor a column of numbers, since a name may hold a comma."""
    for separator in (each for each in separators if each != " "):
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
    """One incomplete row must not turn the others into names such as "cat,0"."""
    lacking = min(
        ([row for row in rows if row.width < 2 or whole_number(row.cell(column)) is None] for column in (0, 1)), key=len
    )
    if lacking and 2 * len(lacking) <= len(rows) and all(row.width <= 2 for row in rows):
        raise OnnxportError(
            f"{path}, line {lacking[0].line}: it lacks the name or the number of a class.",
            "Complete or remove the row.",
        )


def _from_columns(headings: Row | None, rows: list[Row], numeric: list[int], path: Path) -> list[str]:
    keys = [heading_key(cell) for cell in headings.cells] if headings else []

    def headed(patterns: tuple[re.Pattern[str], ...], columns: list[int]) -> list[int]:
        matches = ([at for at in columns if at < len(keys) and each.fullmatch(keys[at])] for each in patterns)
        return next(filter(None, matches), [])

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
        raise _gaps(path)
    if any(_by_numbers(names, numbers_in(at)) not in (None, names) for at in numeric if at not in name_columns):
        raise unclear  # A column under another heading would give another order.
    return names


def _in_lines(text: str, path: Path) -> list[str]:
    lines = [line for each in text.splitlines() if (line := each.strip(" \t\xa0").rstrip(",;\t"))]
    lines = [line for line in lines if not line.startswith("# ")]
    if len(lines) == 1:
        lines = re.split(r"\s*[,;\t]\s*", lines[0])
    if lines[2:] and _TITLE.fullmatch(lines[0]):
        lines = lines[1:]
    lines = _without_numbers(lines, _NUMBER_FIRST, path) or _without_numbers(lines, _NUMBER_LAST, path) or lines
    return [line[1:-1] if line[1:] and line[0] == line[-1] in "\"'" else line for line in lines]


def _without_numbers(lines: list[str], pattern: re.Pattern[str], path: Path) -> list[str] | None:
    """None where the numbers are part of the names, as in "1 euro", "2 euros" or "20 km/h"."""
    matches = [match for line in lines if len(line) < 1000 and (match := pattern.fullmatch(line))]
    if not matches or len(matches) < len(lines):
        return None
    names, numbers = [match["name"] for match in matches], [whole_number(match["number"]) for match in matches]
    ordered = _by_numbers(names, numbers)
    if all(match["mark"].strip(" ") for match in matches) and not any(map(str.isdecimal, names)):
        if ordered is None:
            raise _gaps(path)
        return ordered
    is_unit = len({name.casefold().removesuffix("s") for name in names}) == 1 < len(names)
    is_suffix = pattern is _NUMBER_LAST and 0 not in numbers
    return None if is_unit or is_suffix else ordered


def _structured(text: str, path: Path) -> list[str]:
    try:
        try:
            # YAML cannot read all of JSON: an emoji is escaped as two halves.
            content = json.loads(text, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            content = parse_yaml(text.expandtabs(2), as_text=True)
    except ValueError as error:
        raise OnnxportError(f"{path} cannot be read as YAML or JSON: {error}.", FORM) from None
    names = class_list(content)
    if names is None:
        raise OnnxportError(f"{path} holds no list of class names that is numbered from 0 without gaps.", FORM)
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
    names = [_name_in(entry) for entry in content]
    if not all(isinstance(name, str) for name in names):
        return None
    if any(isinstance(entry, dict) and "id" in entry for entry in content):
        ids = [entry.get("id") if isinstance(entry, dict) else None for entry in content]
        return _by_numbers(names, [whole_number(str(each)) for each in ids])
    return names


def _name_in(entry: Any) -> Any:
    """CVAT writes a class as {"name": "cat"}, and Keras as ["n02123045", "tabby"]."""
    if isinstance(entry, dict):
        return entry.get("name")
    if isinstance(entry, list) and entry:
        # ImageNet's folders are called by the WordNet id, so a label may give that.
        return " ".join(map(str, entry)) if _WORDNET_ID.fullmatch(str(entry[0])) else entry[-1]
    return entry
