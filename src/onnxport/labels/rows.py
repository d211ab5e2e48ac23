"""Splitting a table of labels into headings, rows and cells. The names of the samples show how."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.formats.tables import SEPARATORS, Row, column_list, heading_key, split_rows
from onnxport.labels.matching import SampleIndex

# The patterns for headings match the result of `heading_key`.
_MEDIA = "(image|img|picture|photo|audio|wav|clip|recording|sample|utt|utterance|file)"
FILE = re.compile(rf"{_MEDIA}s?( ?file)?( ?(name|path|id))?|(rel(ative)? |full )?path|fname")
ID = re.compile(r"(row )?id|uu?id|key|name")
"""A file's stem in some tables, and something else in others."""
ROW_NUMBER = re.compile(r"|unnamed \d+|index|idx|row|no|nr|number")
DETAIL = re.compile(
    r"(.* )?(duration|length|size|filesize|width|height|time|date|votes|score|confidence)( (s|ms|sec|seconds))?"
    r"|(speaker|spk|client|annotator|annotation|user|sentence|camera)( ?id)|speaker|spk|annotator|(created|updated) at"
    r"|split|subset|fold|usage|source|licen[cs]e|url|notes?|comments?"
)
"""Facts about a sample that are not its label."""
TRAIT = re.compile(r"age|gender|accents?|locale|language")
"""A model may be trained to tell these, so they can be a class. They are never a transcript."""

_TRUE = "((true|gt|correct|ground truth) ?)?"
_SPELT = "( ?(name|id|index|idx|number))?"
_WORDS = "(text|transcript|transcription|sentence)s?"

MISSING = re.compile(r"#(\w/\w|NV|NA|[¡¿]?\w+(/0)?[!?])|Err:5\d\d|NaN|N/A|<NA>")
"""What spreadsheets, in several languages, and pandas write where a value is missing."""
DECIMAL = re.compile(r"\d+[.,]\d+")


@dataclass(frozen=True)
class LabelKind:
    """A kind of label, such as a class or a transcript, with the headings that its column may have."""

    heading: str
    """The heading that messages advise."""
    patterns: tuple[str, ...]
    """The headings of such labels. A column that matches an earlier pattern is taken before any that match a later."""

    def rank(self, key: str) -> int | None:
        """Return the position of the first pattern that a heading's key matches, or None."""
        return next((rank for rank, pattern in enumerate(self.patterns) if re.fullmatch(pattern, key)), None)


CLASS = LabelKind(
    "label",
    (
        f"{_TRUE}(labels?|class(es)?)",
        f"{_TRUE}(label|class|category|target|choice|species|breed|diagnosis)(e?s)?{_SPELT}|ground truth|gt|y true",
    ),
)
IDENTITY = LabelKind(
    "label",
    (
        f"{_TRUE}(labels?|class(es)?|identity)",
        f"{_TRUE}(label|class|identity|person|individual|subject|category|target|choice){_SPELT}|pid",
    ),
)
TRANSCRIPT = LabelKind(
    "text",
    (f"normali[sz]ed( {_WORDS})?|{_WORDS} normali[sz]ed", f"{_TRUE}{_WORDS}|words|wrd", "labels?|reference"),
)


class FileNames:
    """Recognises the cells that name files. `base` is the folder that their paths start from."""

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
class Table:
    """The headings, if any, and the rows of a file of labels. `separator` is empty for JSON."""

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
        """Return the error for a table in which it is unclear which column does `what`."""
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


def text_table(path: Path, text: str, separators: list[str], names: FileNames, kind: LabelKind) -> Table:
    """Split the text into a table, at the one of the `separators` that sets the most file names apart."""
    tables = []
    errors = []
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
        names_a_file = any(names.is_file(cell) and not FILE.fullmatch(heading_key(cell)) for cell in row.cells)
        return names_a_file or known_headings(row) < 2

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
        return Table(path, separator, None, alike + rows[start:])
    if headings is None:
        return Table(path, separator, None, rows[start:])
    below = [row for row in rows if row.line > headings.line and row.cells != headings.cells]
    if separator == " ":  # Any sentence has cells here, and may hold a word such as "labels".
        is_title = 2 * known_headings(headings) <= headings.width
    else:
        is_title = not known_headings(headings) and headings.width < first.width
    return Table(path, separator, None if is_title else headings, below)


def _is_comment(row: Row, separator: str, names: FileNames) -> bool:
    is_cell = (row.cells[0] == "#" and separator != " ") or MISSING.fullmatch(row.cells[0])
    return row.text.lstrip().startswith("#") and not is_cell and not names.is_sample(row.cells[0])


def _name_form(cell: str) -> tuple[bool, bool]:
    """Return whether a cell has a digit, and whether it has a suffix."""
    return bool(re.search(r"\d", cell)), bool(re.search(r"\.\w{2,4}$", cell))


def _file_evidence(rows: list[Row], names: FileNames) -> tuple[int, int, int]:
    """Rank a split by its best column: how many samples and files it names, and how few hold another separator."""
    columns: dict[int, set[str]] = {}
    for row in rows:
        if len(row.cells) < 2:
            continue
        for at, cell in enumerate(row.cells):
            if names.is_file(cell):
                columns.setdefault(at, set()).add(cell)

    def evidence(cells: set[str]) -> tuple[int, int, int]:
        unsplit = sum(separator in cell for cell in cells for separator in SEPARATORS if separator != " ")
        return sum(map(names.is_sample, cells)), len(cells), -unsplit

    return max(map(evidence, columns.values()), default=(0, 0, 0))


def with_whole_labels(table: Table, file: int, kind: LabelKind) -> Table:
    """Join labels that hold the separator without quotes: "a.png hot dog", or "a.wav,Yes, please"."""
    longer = [row for row in table.rows if row.width > 2]
    if file != 0 or not longer or (table.headings and table.width != 2):
        return table
    if table.separator == " ":
        number = re.compile(r"[\d.]+") if kind is IDENTITY else DECIMAL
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


def require_one_row(row: Row, table: Table, names: FileNames) -> None:
    """Raise if a row took in the next one through an open quote, or has more cells than there are headings."""
    where = f"{table.path}, line {row.line}"
    for line in row.text.split("\n")[1:]:
        cells = line.split(table.separator)
        if len(cells) >= table.width and any(names.is_file(cell.strip(' "')) for cell in cells):
            raise OnnxportError(f"{where}: a quote is not closed, so it includes the next row.", "Close or remove it.")
    if table.headings and row.width > max(table.width, len(table.headings.cells)):
        raise OnnxportError(
            f"{where}: it has more cells than there are headings. {column_list(table.headings, row)}.",
            "Give each column a heading, and put a cell that holds the separator in quotes.",
        )
