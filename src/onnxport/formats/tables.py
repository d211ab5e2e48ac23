"""Text files of rows and columns, as spreadsheets, scripts and people write them."""

import csv
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

from onnxport.errors import OnnxportError
from onnxport.formats.files import head, read_text

SEPARATORS = ("\t", "|", ";", ",", " ")
"""The least likely to be part of a cell comes first."""
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".ods", ".fods", ".numbers")
_BINARY_TABLES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15", b"ARROW1\0")
"""Zip (.xlsx, .ods, .numbers), .xls, Parquet and Arrow. Many an .xls is really text, so its suffix says nothing."""


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    text: str = ""
    """As the file has it."""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return max((column + 1 for column, cell in enumerate(self.cells) if cell), default=0)


def refuse_spreadsheet(path: Path) -> None:
    """Raise an error if the file is a spreadsheet or another binary table."""
    if path.suffix.lower() in _SPREADSHEET_SUFFIXES or (path.is_file() and head(path).startswith(_BINARY_TABLES)):
        raise OnnxportError(
            f"{path} is a spreadsheet or another binary file, not text.",
            'Save the table as CSV. In Excel, that is "Save As" with the type "CSV UTF-8".',
        )


def read_table_text(path: Path) -> tuple[str, list[str]]:
    """Return the text, and the separators that it may have.

    Excel's first line "sep=;" names one. That line and Markdown's fences are left empty, so lines keep their numbers.
    """
    refuse_spreadsheet(path)
    text = re.sub(r"^```\w*$", "", read_text(path), flags=re.MULTILINE)
    if stated := re.match(r'"?sep=([^\n"])"?[,;\t]*$', text, re.IGNORECASE | re.MULTILINE):
        return text[stated.end() :], [stated[1]]
    return text, [separator for separator in SEPARATORS if separator in text]


def split_rows(text: str, separator: str, path: Path) -> list[Row]:
    """Return the rows that are not empty. Only with commas and semicolons can a cell in quotes have several lines."""
    lines = text.split("\n")
    if separator in ",;":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = []
        start = 0
        try:
            for cells in reader:
                rows.append(Row(start + 1, [cell.strip() for cell in cells], "\n".join(lines[start : reader.line_num])))
                start = reader.line_num
        except csv.Error as error:
            raise OnnxportError(f"{path}, line {start + 1}: {error}.", "Look for a quote that is not closed.") from None
    else:
        rows = [Row(number, _split_line(line, separator), line) for number, line in enumerate(lines, 1)]
    return [row for row in rows if any(cell.strip(",;|") for cell in row.cells)]


def _split_line(line: str, separator: str) -> list[str]:
    """Split one line into cells.

    Common Voice and LJ Speech quote nothing, so a quote that does not enclose a cell is part of the text.
    """
    if separator == " ":
        line = line.strip()
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True), [])
    except csv.Error:
        cells = line.split(None if separator == " " else separator)
    if separator == "\t" and len(cells) <= line.count(separator):
        cells = line.split(separator)  # One sentence opened a quote, and a later cell closed it.
    return [cell.strip() for cell in cells]


def json_rows(text: str, path: Path, missing: str) -> list[Row]:
    """JSON Lines, or a JSON list of objects, as a table. The first row holds the keys.

    `missing` is the cell for null, for NaN, and for a key that an object lacks.
    """
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    records = []
    between = re.compile(r"(?:[\s,\[\]]|(?:#|//).*)*")
    position, line = 0, 1
    while (skipped := between.match(text, position)) and skipped.end() < len(text):
        line += skipped[0].count("\n")
        try:
            record, position = decoder.raw_decode(text, skipped.end())
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise OnnxportError(
                f"{path}, line {line}: this is not a JSON object.",
                'Each line is one object, such as {"file_name": "a.png", "label": "cat"}.',
            )
        records.append((line, record))
        line += text.count("\n", skipped.end(), position)
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [Row(line, [_json_cell(record.get(key), missing) for key in keys]) for line, record in records]
    return [Row(0, keys), *rows]


def _json_cell(value: object, missing: str) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict) and "path" in value:  # Hugging Face's audio and image columns.
        value = value["path"]
    return missing if value is None else str(value).strip().encode(errors="replace").decode()


def heading_key(heading: str) -> str:
    """The words of a heading in lower case: "ImageID" and "image_id" both give "image id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading))).casefold()


def whole_number(cell: str) -> int | None:
    """Parse a whole number that is not negative, such as 21, 21.0, 21,0 or 2.1e+01. Return None for anything else."""
    if not re.fullmatch(r"\+?\d{1,9}([.,]\d*)?([eE][+-]?\d{1,2})?", cell):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() else None


def column_list(headings: Row | None, example: Row) -> str:
    """Describe the columns for a message: by their headings, or else by the cells of one row."""
    row = headings or example
    shown = [repr(cell[:30]) for cell in row.cells[: min(row.width, 20)]]
    if row.width > len(shown):
        shown.append("...")
    return f"The columns are {', '.join(shown)}" if headings else f"It has no headings, and holds {', '.join(shown)}"
