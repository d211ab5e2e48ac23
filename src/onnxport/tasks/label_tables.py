"""The one reader of tables of labels, for every task."""

import re
from collections.abc import Sequence
from pathlib import Path

from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.formats.tables import (
    Row,
    json_rows,
    read_table_text,
    refuse_spreadsheet,
)
from onnxport.tasks.headings import CLASS, TRANSCRIPT, LabelKind
from onnxport.tasks.label_columns import file_column, label_reader, require_same_classes
from onnxport.tasks.label_rows import MISSING, FileNames, Table, require_one_row, text_table, with_whole_labels
from onnxport.tasks.labels import LabelEntry, labels_from_folders, match_labels, require_labels
from onnxport.tasks.parts import Warn

_FORM = "Give a folder with one subfolder for each class or identity, or a CSV file with rows such as: cat1.jpg,cat"


def read_word_labels(
    path: Path, samples: Sequence[Sample], warn: Warn, kind: LabelKind = CLASS, classes: Sequence[str] = ()
) -> dict[str, LabelEntry]:
    """The class or identity of each sample, from a folder for each or from a table. `classes` are the model's."""
    require_labels(path)
    refuse_spreadsheet(path)
    entries = labels_from_folders(path, samples) if path.is_dir() else read_label_table(path, samples, kind, classes)
    return match_labels(entries, samples, path, _FORM, warn)


def read_label_table(
    path: Path, samples: Sequence[Sample], kind: LabelKind, classes: Sequence[str] = ()
) -> list[LabelEntry]:
    """The labels in a table of text or JSON. Where the table could mean two things, the error lists its columns."""
    names = FileNames(samples, path.parent)
    text, separators = read_table_text(path)
    if not text.strip():
        return []
    if re.match(r"\s*(\[\s*)?\{", text):
        headings, *rows = json_rows(text, path, missing="NaN" if kind is TRANSCRIPT else "")
        if len(rows) == 1 and any(map(names.is_file, headings.cells)) and not any(map(names.has_suffix, rows[0].cells)):
            pairs = zip(headings.cells, rows[0].cells, strict=True)  # One object, from file to label.
            headings, rows = Row(0, ["file", kind.heading]), [Row(rows[0].line, list(pair)) for pair in pairs]
        table = Table(path, "", headings, rows)
    else:
        table = text_table(path, text, separators, names, kind)
    file = file_column(table, names, kind)
    table = with_whole_labels(table, file, kind)
    for row in table.rows:
        require_one_row(row, table, names)
    label_of = label_reader(table, file, kind, classes)
    require_same_classes(table, file, label_of, classes)
    entries = []
    for row in table.rows:
        where, label = f"{path}, line {row.line}", label_of(row)
        if not row.cell(file) or not (label or kind is TRANSCRIPT):  # A recording may be silent.
            raise OnnxportError(f"{where}: it lacks the file or its label.", "Complete or remove the row.")
        if MISSING.fullmatch(label) and label not in classes:
            raise OnnxportError(
                f"{where}: the label of {row.cell(file)[:200]} is missing ({label[:30]}).",
                "Complete or remove the row.",
            )
        entries.append(LabelEntry(names.original(row.cell(file)), label, where))
    return entries
