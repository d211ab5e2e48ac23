"""The one reader of tables of labels: which column names the file, and which holds its class, identity or words."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from onnxport.core.messages import Warn
from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.formats.tables import Row, json_rows, read_table_text, refuse_spreadsheet, whole_number
from onnxport.labels.classes import spelling
from onnxport.labels.matching import LabelEntry, labels_from_folders, match_labels, require_labels
from onnxport.labels.rows import (
    CLASS,
    DECIMAL,
    DETAIL,
    FILE,
    ID,
    IDENTITY,
    MISSING,
    ROW_NUMBER,
    TRAIT,
    TRANSCRIPT,
    FileNames,
    LabelKind,
    Table,
    require_one_row,
    text_table,
    with_whole_labels,
)

_FORM = "Give a folder with one subfolder for each class or identity, or a CSV file with rows such as: cat1.jpg,cat"

_TRUTH = dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero"), 1) | dict.fromkeys(
    ("false", "falsch", "faux", "falso"), 0
)


def read_word_labels(
    path: Path, samples: Sequence[Sample], warn: Warn, kind: LabelKind = CLASS, classes: Sequence[str] = ()
) -> dict[str, LabelEntry]:
    """Read the class or identity of each sample, from a folder for each or from a table. `classes` are the model's."""
    require_labels(path)
    refuse_spreadsheet(path)
    entries = labels_from_folders(path, samples) if path.is_dir() else read_label_table(path, samples, kind, classes)
    return match_labels(entries, samples, path, _FORM, warn)


def read_label_table(
    path: Path, samples: Sequence[Sample], kind: LabelKind, classes: Sequence[str] = ()
) -> list[LabelEntry]:
    """Read the labels in a table of text or JSON. Where it could mean two things, the error lists its columns."""
    names = FileNames(samples, path.parent)
    text, separators = read_table_text(path)
    if not text.strip():
        return []
    if re.match(r"\s*(\[\s*)?\{", text):
        headings, *rows = json_rows(text, path, missing="NaN" if kind is TRANSCRIPT else "")
        if len(rows) == 1 and any(map(names.is_file, headings.cells)) and not any(map(names.has_suffix, rows[0].cells)):
            pairs = zip(headings.cells, rows[0].cells, strict=True)  # One object, from file to label.
            headings = Row(0, ["file", kind.heading])
            rows = [Row(rows[0].line, list(pair)) for pair in pairs]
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
        where = f"{path}, line {row.line}"
        label = label_of(row)
        if not row.cell(file) or not (label or kind is TRANSCRIPT):  # A recording may be silent.
            raise OnnxportError(f"{where}: it lacks the file or its label.", "Complete or remove the row.")
        if MISSING.fullmatch(label) and label not in classes:
            raise OnnxportError(
                f"{where}: the label of {row.cell(file)[:200]} is missing ({label[:30]}).",
                "Complete or remove the row.",
            )
        entries.append(LabelEntry(names.original(row.cell(file)), label, where))
    return entries


def file_column(table: Table, names: FileNames, kind: LabelKind) -> int:
    """Return the column that names the samples. Numbers count last, as they match names such as 0.png by chance."""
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
    max_samples = max((len(samples[at]) for at in found), default=0)
    found = [at for at in found if 2 * len(samples[at]) > max_samples] or found
    if width == len(found) == 2:  # Labels repeat, and files do not.
        most_distinct = [at for at in found if len(cells[at]) == max(map(len, cells.values()))]
        found = [at for at in found if table.is_headed(at, ID)] or most_distinct
    stems = {tuple(Path(cell.replace("\\", "/")).stem for cell in table.column(at)) for at in found}
    if len(stems) != 1:
        raise table.unclear("names the samples", kind)
    return max(found, key=lambda at: len(table.rows[0].cell(at)))  # A path says more than its last part.


def label_reader(table: Table, file: int, kind: LabelKind, classes: Sequence[str]) -> Callable[[Row], str]:
    """Return the function that takes the label from a row. `file` is the column that names the samples."""
    width = max(table.width, *(row.width for row in table.rows))
    others = [at for at in range(width) if at != file]
    ranks = {at: rank for at in others if (rank := kind.rank(table.key(at) or "")) is not None}
    if kind is CLASS and 0 not in ranks.values() and (one_hot := _one_hot_columns(table, others, classes)):
        return lambda row: next(name for at, name in one_hot.items() if _flag(row.cell(at)))
    if kind is TRANSCRIPT and width > table.width and table.separator in (",", ";"):  # It may have split a sentence.
        raise table.unclear("holds the label, since some cells have no heading", kind)
    found = [at for at in ranks if ranks[at] == min(ranks.values())]
    if not found:
        found = [at for at in others if any(table.column(at)) and not (at == 0 and table.key(at) == "")]
        if kind is TRANSCRIPT and not table.headings and found == [1, 2] and _is_lj_speech(table):
            return lambda row: row.cell(2) or row.cell(1)
        if len(found) != 1 or not _can_be_the_label(table, found[0], kind):
            raise table.unclear("holds the label", kind)
    if len({tuple(table.column(at)) for at in found}) > 1:
        raise table.unclear("holds the label", kind)
    return lambda row: row.cell(found[0])


def require_same_classes(table: Table, file: int, label_of: Callable[[Row], str], classes: Sequence[str]) -> None:
    """Raise if a column of class names shows that the labels number the classes in another order than the model."""
    numbers = [whole_number(label_of(row)) for row in table.rows]
    if None in numbers or not classes:
        return
    by_name = {spelling(name): number for number, name in enumerate(classes) if whole_number(name) is None}
    for at in range(table.width):
        if at == file:
            continue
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


def _can_be_the_label(table: Table, column: int, kind: LabelKind) -> bool:
    """Whether the only column beside the files can hold labels of this kind."""
    key = table.key(column)
    if key == "name" or (kind is IDENTITY and key in ("id", "speaker", "speaker id")):
        return True
    if kind is TRANSCRIPT and (table.is_headed(column, TRAIT) or all(map(DECIMAL.fullmatch, table.column(column)))):
        return False
    return not key or not table.is_headed(column, FILE, ID, ROW_NUMBER, DETAIL)


def _flag(cell: str) -> int | None:
    return _TRUTH.get(cell.casefold(), whole_number(cell))


def _one_hot_columns(table: Table, others: list[int], classes: Sequence[str]) -> dict[int, str]:
    """Return the class of each column, if each class has one and each row has a 1 in exactly one of them."""
    columns = [at for at in others if not table.is_headed(at, FILE, ID, ROW_NUMBER, DETAIL)]
    if table.headings is None or len(columns) < 2:
        return {}
    for row in table.rows:
        values = [_flag(row.cell(at)) for at in columns]
        if values.count(1) != 1 or values.count(0) != len(columns) - 1:
            return {}
    names = {at: table.headings.cell(at) for at in columns}
    # pandas' get_dummies puts the name of the column before each class: label_cat, label_dog.
    first = names[columns[0]]
    known = set(map(spelling, classes))
    prefixes = ["", *(first[: found.end()] for found in re.finditer("_", first))]
    starts = [len(prefix) for prefix in prefixes if all(name.startswith(prefix) for name in names.values())]
    start = next((at for at in starts if all(spelling(name[at:]) in known for name in names.values())), starts[-1])
    return {at: name[start:] for at, name in names.items()}


def _is_lj_speech(table: Table) -> bool:
    """Whether the table has the words twice, as LJ Speech does: as printed, and with numbers spelt out."""
    from rapidfuzz.fuzz import ratio

    pairs = [(row.cell(1).casefold(), row.cell(2).casefold()) for row in table.rows if row.cell(2)]
    alike = sum(ratio(printed, spoken) >= 60 and any(map(str.isalpha, spoken)) for printed, spoken in pairs)
    return table.separator in ("|", "\t") and 2 * alike >= len(pairs)
