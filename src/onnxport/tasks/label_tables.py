"""The one reader of tables of labels: which column names the file, and which holds its class, identity or words."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from onnxport.core.errors import OnnxportError
from onnxport.core.running import Sample
from onnxport.formats.tables import (
    SEPARATORS,
    Row,
    column_list,
    heading_key,
    json_rows,
    read_table_text,
    refuse_spreadsheet,
    split_rows,
    whole_number,
)
from onnxport.tasks.base import Warn
from onnxport.tasks.classes import spelling
from onnxport.tasks.headings import CLASS, DETAIL, FILE, ID, IDENTITY, ROW_NUMBER, TRAIT, TRANSCRIPT, LabelKind
from onnxport.tasks.labels import LabelEntry, SampleIndex, labels_from_folders, match_labels, require_labels

_FORM = "Give a folder with one subfolder for each class or identity, or a CSV file with rows such as: cat1.jpg,cat"
_MISSING = re.compile(r"#(\w/\w|NV|NA|[¡¿]?\w+(/0)?[!?])|Err:5\d\d|NaN|N/A|<NA>")
"""What spreadsheets, in several languages, and pandas write where a value is missing."""
_TRUTH = dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero"), 1) | dict.fromkeys(
    ("false", "falsch", "faux", "falso"), 0
)
_DECIMAL = re.compile(r"\d+[.,]\d+")


def read_word_labels(
    path: Path, samples: Sequence[Sample], warn: Warn, kind: LabelKind = CLASS, classes: Sequence[str] = ()
) -> dict[str, LabelEntry]:
    """The class or identity of each sample, from a folder for each or from a table. `classes` are the model's."""
    require_labels(path)
    refuse_spreadsheet(path)
    entries = labels_from_folders(path, samples) if path.is_dir() else read_label_table(path, samples, kind, classes)
    return match_labels(entries, samples, path, _FORM, warn)


class _FileNames:
    """Tells the cells that name files."""

    def __init__(self, samples: Sequence[Sample], base: Path) -> None:
        self.index = SampleIndex(samples, base)
        self._knows, self.original = cache(self.index.knows), cache(self.index.original)
        self._suffixes = tuple({sample.file.suffix.lower() for sample in samples if sample.file} - {""})

    def is_sample(self, cell: str) -> bool:
        return self._knows(self.original(cell))

    def has_suffix(self, cell: str) -> bool:
        return self.original(cell).lower().endswith(self._suffixes)

    def is_file(self, cell: str) -> bool:
        return self.has_suffix(cell) or self.is_sample(cell)


@dataclass(frozen=True)
class _Table:
    path: Path
    separator: str
    headings: Row | None
    rows: list[Row]

    @property
    def width(self) -> int:
        return self.headings.width if self.headings else max(row.width for row in self.rows)

    def key(self, column: int) -> str | None:
        return heading_key(self.headings.cell(column)) if self.headings else None

    def is_headed(self, column: int, *patterns: re.Pattern[str]) -> bool:
        key = self.key(column)
        return key is not None and any(pattern.fullmatch(key) for pattern in patterns)

    def column(self, column: int) -> list[str]:
        return [row.cell(column) for row in self.rows]

    def unclear(self, what: str, kind: LabelKind) -> OnnxportError:
        line = (self.headings.line if self.headings else 0) or self.rows[0].line
        if self.separator:
            step = (
                f'In a first row of headings, call exactly one column "file" and one "{kind.heading}". '
                "Put a cell that holds the separator in quotes."
            )
        elif self.headings and {"annotations", "data"} <= set(self.headings.cells):
            step = "This is Label Studio's full JSON. Export the labels there as CSV or JSON-MIN."
        else:
            step = f'Write a JSON list of objects such as {{"file": "...", "{kind.heading}": "..."}}.'
        return OnnxportError(
            f"{self.path}, line {line}: it is unclear which column {what}. {column_list(self.headings, self.rows[0])}.",
            step,
        )


def read_label_table(
    path: Path, samples: Sequence[Sample], kind: LabelKind, classes: Sequence[str] = ()
) -> list[LabelEntry]:
    """The labels in a table of text or JSON. Where the table could mean two things, the error lists its columns."""
    names = _FileNames(samples, path.parent)
    text, separators = read_table_text(path)
    if not text.strip():
        return []
    if re.match(r"\s*(\[\s*)?\{", text):
        headings, *rows = json_rows(text, path, missing="NaN" if kind is TRANSCRIPT else "")
        if len(rows) == 1 and any(map(names.is_file, headings.cells)) and not any(map(names.has_suffix, rows[0].cells)):
            pairs = zip(headings.cells, rows[0].cells, strict=True)  # One object, from file to label.
            headings, rows = Row(0, ["file", kind.heading]), [Row(rows[0].line, list(pair)) for pair in pairs]
        table = _Table(path, "", headings, rows)
    else:
        table = _text_table(path, text, separators, names, kind)
    file = _file_column(table, names, kind)
    table = _with_whole_labels(table, file, kind)
    for row in table.rows:
        _require_one_row(row, table, names)
    label_of = _label_reader(table, file, kind, classes)
    _require_same_classes(table, file, label_of, classes)
    entries = []
    for row in table.rows:
        where, label = f"{path}, line {row.line}", label_of(row)
        if not row.cell(file) or not (label or kind is TRANSCRIPT):  # A recording may be silent.
            raise OnnxportError(f"{where}: it lacks the file or its label.", "Complete or remove the row.")
        if _MISSING.fullmatch(label) and label not in classes:
            raise OnnxportError(
                f"{where}: the label of {row.cell(file)[:200]} is missing ({label[:30]}).",
                "Complete or remove the row.",
            )
        entries.append(LabelEntry(names.original(row.cell(file)), label, where))
    return entries


def _text_table(path: Path, text: str, separators: list[str], names: _FileNames, kind: LabelKind) -> _Table:
    """Splits the text at the separator that sets the most file names apart."""
    tables, errors = [], []
    for separator in separators:
        try:
            rows = [row for row in split_rows(text, separator, path) if not _is_comment(row, separator, names)]
        except OnnxportError as error:
            errors.append(error)
        else:
            tables.append((_file_evidence(rows, names), separator, rows))
    evidence, separator, rows = max(tables, key=lambda each: each[0], default=((0, 0, 0), "", []))
    if errors and not evidence[0]:
        raise errors[0]

    def known_headings(row: Row) -> int:
        keys = [heading_key(cell) for cell in row.cells if cell and not names.has_suffix(cell)]
        patterns = (FILE, ID, ROW_NUMBER, DETAIL)
        return sum(kind.rank(key) is not None or any(each.fullmatch(key) for each in patterns) for key in keys)

    def is_data(row: Row) -> bool:
        if len(row.cells) < 2 or not any(map(names.is_file, row.cells)):
            return False
        # A sample may be called like a heading, as image.png is.
        return any(names.is_file(cell) and not FILE.fullmatch(heading_key(cell)) for cell in row.cells) or (
            known_headings(row) < 2
        )

    start = next((at for at, row in enumerate(rows) if is_data(row)), None)
    if start is None:
        raise OnnxportError(
            f"{path}, line {rows[0].line if rows else 1}: no row holds the name of a sample and its label.",
            names.index.dropped_zeros(cell for row in rows for cell in row.cells)
            or "Give each row the name of a file in --samples, then a comma, then its label.",
        )
    first = rows[start]
    column = next(at for at, cell in enumerate(first.cells) if names.is_file(cell))
    above = [row for row in rows[:start] if row.width > 1]
    headings = max(reversed(above), key=known_headings, default=None)
    alike = [row for row in above if _name_form(row.cell(column)) == _name_form(first.cell(column))]
    if headings and headings in alike and not known_headings(headings):  # Labels of files that are not samples.
        return _Table(path, separator, None, alike + rows[start:])
    if headings is None:
        return _Table(path, separator, None, rows[start:])
    below = [row for row in rows if row.line > headings.line and row.cells != headings.cells]
    if separator == " ":  # Any sentence has cells here, and may hold a word such as "labels".
        is_title = 2 * known_headings(headings) <= headings.width
    else:
        is_title = not known_headings(headings) and headings.width < first.width
    return _Table(path, separator, None if is_title else headings, below)


def _is_comment(row: Row, separator: str, names: _FileNames) -> bool:
    is_cell = (row.cells[0] == "#" and separator != " ") or _MISSING.fullmatch(row.cells[0])
    return row.text.lstrip().startswith("#") and not is_cell and not names.is_sample(row.cells[0])


def _name_form(cell: str) -> tuple[bool, bool]:
    """Whether it has a digit, and whether it has a suffix."""
    return bool(re.search(r"\d", cell)), bool(re.search(r"\.\w{2,4}$", cell))


def _file_evidence(rows: list[Row], names: _FileNames) -> tuple[int, int, int]:
    """For the best column: how many samples and files it names, and how few of those hold another separator."""
    columns: dict[int, set[str]] = {}
    for row in (row for row in rows if len(row.cells) > 1):
        for at, cell in enumerate(row.cells):
            if names.is_file(cell):
                columns.setdefault(at, set()).add(cell)

    def evidence(cells: set[str]) -> tuple[int, int, int]:
        unsplit = sum(separator in cell for cell in cells for separator in SEPARATORS if separator != " ")
        return sum(map(names.is_sample, cells)), len(cells), -unsplit

    return max(map(evidence, columns.values()), default=(0, 0, 0))


def _file_column(table: _Table, names: _FileNames, kind: LabelKind) -> int:
    """Numbers match file names such as 0.png by chance, so a column of numbers counts last."""
    width = max(table.width, table.rows[0].width)
    cells = {at: set(table.column(at)) for at in range(width) if kind.rank(table.key(at) or "") is None}
    if table.separator == " " and not table.headings and any(map(names.is_file, cells[0])):
        cells = {at: each for at, each in cells.items() if at == 0 or any(map(names.has_suffix, each))}
    samples = {at: set(filter(names.is_sample, each)) for at, each in cells.items()}
    found = (
        [at for at in cells if any(not cell.isdecimal() for cell in samples[at])]
        or [at for at in cells if table.is_headed(at, FILE)]
        or [at for at in cells if any(map(names.has_suffix, cells[at]))]
        or [at for at in cells if samples[at] and not table.is_headed(at, DETAIL)]
    )
    found = [at for at in found if table.is_headed(at, FILE)] or found
    found = [at for at in found if any(map(names.has_suffix, cells[at]))] or found
    found = [at for at in found if not table.is_headed(at, ROW_NUMBER)] or found
    most = max((len(samples[at]) for at in found), default=0)
    found = [at for at in found if 2 * len(samples[at]) > most] or found
    if width == len(found) == 2:  # Labels repeat, and files do not.
        found = [at for at in found if table.is_headed(at, ID)] or [
            at for at in found if len(cells[at]) == max(map(len, cells.values()))
        ]
    stems = {tuple(Path(cell.replace("\\", "/")).stem for cell in table.column(at)) for at in found}
    if len(stems) != 1:
        raise table.unclear("names the samples", kind)
    return max(found, key=lambda at: len(table.rows[0].cell(at)))  # A path says more than its last part.


def _with_whole_labels(table: _Table, file: int, kind: LabelKind) -> _Table:
    """Joins a label that holds the separator without quotes: "a.png hot dog", or "a.wav,Yes, please"."""
    longer = [row for row in table.rows if row.width > 2]
    if file or not longer or (table.headings and table.width != 2):
        return table
    if table.separator == " ":
        number = re.compile(r"[\d.]+") if kind is IDENTITY else _DECIMAL
        is_label = not any(
            all(row.width > 2 and number.fullmatch(row.cells[at]) for row in table.rows) for at in (1, -1)
        )
    elif kind is TRANSCRIPT and table.separator in (",", ";"):
        rests = [row.text.partition(table.separator)[2].rstrip(table.separator) for row in longer]
        is_prose = not any(re.search(rf"{table.separator}(?! |(?<=\d.)\d{{3}}\b)", rest) for rest in rests)
        # Or else each separator has a space after it, and those between columns look like those in a sentence.
        is_set_apart = len(longer) < len(table.rows) or not any(rest.startswith(" ") for rest in rests)
        is_label = is_prose and (is_set_apart or table.headings is not None)
    else:
        is_label = False
    if not is_label:
        return table
    glue = f"{table.separator.strip()} "
    rows = [replace(row, cells=[row.cells[0], glue.join(row.cells[1 : row.width])]) for row in table.rows]
    return replace(table, rows=rows)


def _require_one_row(row: Row, table: _Table, names: _FileNames) -> None:
    where = f"{table.path}, line {row.line}"
    for line in row.text.split("\n")[1:]:
        cells = line.split(table.separator)
        if len(cells) >= table.width and any(names.is_file(cell.strip(' "')) for cell in cells):
            raise OnnxportError(f"{where}: a quote is not closed, and takes in the next row.", "Close or remove it.")
    if table.headings and row.width > max(table.width, len(table.headings.cells)):
        raise OnnxportError(
            f"{where}: it has more cells than there are headings. {column_list(table.headings, row)}.",
            "Give each column a heading, and put a cell that holds the separator in quotes.",
        )


def _label_reader(table: _Table, file: int, kind: LabelKind, classes: Sequence[str]) -> Callable[[Row], str]:
    """The function that takes the label from a row."""
    width = max(table.width, *(row.width for row in table.rows))
    others = [at for at in range(width) if at != file]
    ranks = {at: rank for at in others if (rank := kind.rank(table.key(at) or "")) is not None}
    if kind is CLASS and 0 not in ranks.values() and (one_hot := _one_hot_columns(table, others, classes)):
        return lambda row: next(name for at, name in one_hot.items() if _flag(row.cell(at)))
    if kind is TRANSCRIPT and width > table.width and table.separator in (",", ";"):  # It may have split a sentence.
        raise table.unclear("holds the label, since some cells have no heading", kind)
    found = [at for at in ranks if ranks[at] == min(ranks.values())]
    if not found:
        found = [at for at in others if any(table.column(at)) and not (at == 0 < file and table.key(at) == "")]
        if kind is TRANSCRIPT and not table.headings and found == [1, 2] and _is_lj_speech(table):
            return lambda row: row.cell(2) or row.cell(1)
        if len(found) != 1 or not _can_be_the_label(table, found[0], kind):
            raise table.unclear("holds the label", kind)
    if len({tuple(table.column(at)) for at in found}) > 1:
        raise table.unclear("holds the label", kind)
    return lambda row: row.cell(found[0])


def _require_same_classes(table: _Table, file: int, label_of: Callable[[Row], str], classes: Sequence[str]) -> None:
    """A data set may number its classes in another order than the model. A column of their names shows that."""
    numbers = [whole_number(label_of(row)) for row in table.rows]
    if None in numbers or not classes:
        return
    by_name = {spelling(name): number for number, name in enumerate(classes) if whole_number(name) is None}
    for at in (at for at in range(table.width) if at != file):
        named = [
            (row, number, by_name[name])
            for row, number in zip(table.rows, numbers, strict=True)
            if (name := spelling(row.cell(at))) in by_name
        ]
        # A column of predictions has class names too, but not always the same one beside a number.
        is_legend = len({(number, own) for _, number, own in named}) == len({number for _, number, _ in named})
        is_label = CLASS.rank(table.key(at) or "") is not None
        wrong = next((each for each in named if each[1] != each[2]), None)
        if wrong and 2 * len(named) > len(numbers) and (is_legend or is_label):
            row, number, own = wrong
            raise OnnxportError(
                f"{table.path}, line {row.line}: the label is {number}, and another column says {row.cell(at)!r}, "
                f"which is class {own} of the model.",
                'Keep only the column that is right, usually that of the names, and call it "label".',
            )


def _can_be_the_label(table: _Table, column: int, kind: LabelKind) -> bool:
    """For the only column beside the files."""
    key = table.key(column)
    if key == "name" or (kind is IDENTITY and key in ("id", "speaker", "speaker id")):
        return True
    if kind is TRANSCRIPT and (table.is_headed(column, TRAIT) or all(map(_DECIMAL.fullmatch, table.column(column)))):
        return False
    return not key or not table.is_headed(column, FILE, ID, ROW_NUMBER, DETAIL)


def _flag(cell: str) -> int | None:
    return _TRUTH.get(cell.casefold(), whole_number(cell))


def _one_hot_columns(table: _Table, others: list[int], classes: Sequence[str]) -> dict[int, str]:
    """The class of each column, where each class has one and each row has a 1 in exactly one of them."""
    columns = [at for at in others if not table.is_headed(at, FILE, ID, ROW_NUMBER, DETAIL)]
    if table.headings is None or len(columns) < 2:
        return {}
    for row in table.rows:
        values = [_flag(row.cell(at)) for at in columns]
        if values.count(1) != 1 or values.count(0) != len(columns) - 1:
            return {}
    names = {at: table.headings.cell(at) for at in columns}
    # pandas' get_dummies puts the name of the column before each class: label_cat, label_dog.
    first, known = names[columns[0]], set(map(spelling, classes))
    prefixes = ["", *(first[: found.end()] for found in re.finditer("_", first))]
    starts = [len(prefix) for prefix in prefixes if all(name.startswith(prefix) for name in names.values())]
    start = next((at for at in starts if all(spelling(name[at:]) in known for name in names.values())), starts[-1])
    return {at: name[start:] for at, name in names.items()}


def _is_lj_speech(table: _Table) -> bool:
    """It has the words twice: as they were printed, and with numbers and abbreviations spelt out."""
    from rapidfuzz.fuzz import ratio

    pairs = [(row.cell(1).casefold(), row.cell(2).casefold()) for row in table.rows if row.cell(2)]
    alike = sum(ratio(printed, spoken) >= 60 and any(map(str.isalpha, spoken)) for printed, spoken in pairs)
    return table.separator in ("|", "\t") and 2 * alike >= len(pairs)
