"""One word for each sample, such as its class or identity: a folder for each, or a table of file and word."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from onnxport.core.errors import OnnxportError
from onnxport.core.running import Sample
from onnxport.formats.files import read_text
from onnxport.tasks.base import Warn
from onnxport.tasks.labels import LabelEntry, SampleIndex, labels_from_folders, match_labels, require_labels

_FORM = "Give a folder with one subfolder for each class or identity, or a CSV file with rows such as: cat1.jpg,cat"
_HEADING = re.compile(r"(true.?)?(class|label|category|identity|person|target|id|name)(e?s)?(.?(name|id|index|idx))?")
_SEPARATORS = (",", ";", "\t", "|", " ")
Row = tuple[int, list[str]]


def read_word_labels(path: Path, samples: Sequence[Sample], warn: Warn) -> dict[str, LabelEntry]:
    require_labels(path)
    suffixes = {sample.file.suffix.lower() for sample in samples if sample.file}
    entries = labels_from_folders(path, samples) if path.is_dir() else _in_table(path, samples, suffixes)
    return match_labels(entries, samples, path, _FORM, warn)


def _in_table(path: Path, samples: Sequence[Sample], suffixes: Collection[str]) -> list[LabelEntry]:
    text, index = read_text(path), SampleIndex(samples, path.parent)

    def names_a_file(cell: str) -> bool:
        return index.knows(cell) or PurePosixPath(cell).suffix.lower() in suffixes

    def evidence(rows: list[Row], column: int) -> tuple[int, int]:
        """A column of numbers can match file names such as 0.png by chance, and is less varied than those."""
        cells = {cells[column] for _, cells in rows if cells[column:] and sum(map(bool, cells)) > 1}
        return sum(map(names_a_file, cells)), sum(bool(PurePosixPath(cell).suffix) for cell in cells)

    tables = [(separator, _rows(text, separator, path)) for separator in _SEPARATORS]
    readings = [(*table, column) for table in tables for column in range(min(_width(table[1]), 16))]
    if not readings:
        return []
    separator, rows, column = max(readings, key=lambda reading: evidence(*reading[1:]))
    if not evidence(rows, column)[0]:
        raise OnnxportError(f"{path}, line {rows[0][0]}: no row holds the name of a sample and its label.", _FORM)
    start = next(at for at, (_, cells) in enumerate(rows) if cells[column:] and names_a_file(cells[column]))
    headings, rows = rows[start - 1][1] if start else [], rows[start:]
    if separator == " " and not column:  # A name may have spaces in it.
        rows = [(line, [cells[0], " ".join(cells[1:])]) for line, cells in rows]
    label = _label_column(rows, column, headings, path)
    entries = []
    for line, cells in (row for row in rows if row[1] != headings):
        if not all(cells[at:] and cells[at] for at in (column, label)):
            raise OnnxportError(f"{path}, line {line}: it lacks the file or its label.", "Complete or remove the row.")
        entries.append(LabelEntry(cells[column], cells[label], f"{path}, line {line}"))
    return entries


def _rows(text: str, separator: str, path: Path) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise OnnxportError(f"{path}, line {reader.line_num}: {error}.", _FORM) from None
    return [(line, cells) for line, cells in rows if any(cell.strip(",;|") for cell in cells) and cells[0][:1] != "#"]


def _width(rows: list[Row]) -> int:
    return max((len(cells) for _, cells in rows), default=0)


def _label_column(rows: list[Row], file_column: int, headings: list[str], path: Path) -> int:
    filled = [at for at in range(_width(rows)) if at != file_column and any(cells[at:][:1] > [""] for _, cells in rows)]
    if len(filled) == 1:
        return filled[0]
    named = {at: found for at in filled if headings[at:] and (found := _HEADING.fullmatch(headings[at].casefold()))}
    plain = [at for at, found in named.items() if found[2] not in ("id", "name")] or list(named)
    if len(plain) == 1:
        return plain[0]
    raise OnnxportError(
        f"{path}, line {rows[0][0]}: it is unclear which column holds the label.",
        'Keep two columns, or give one the heading "label". Put a name that holds the separator in quotes.',
    )
