"""One line of a YOLO or DOTA label file, and the box, the keypoints or the outline that it holds."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text
from onnxport.labels.outlines import Outline
from onnxport.processing import Array
from onnxport.processing.decoders import corners

LINE_FORM = "A line is a class number, and then the box's centre and size from 0 to 1: 0 0.5 0.5 0.2 0.4"
DOTA_FORM = "A line is x and y of four corners in pixels, the name of the class, and 1 if the object is difficult."
_NUMBER = re.compile(r"[-+]?(\d{1,20}\.?\d*|\.\d+)(e[-+]?\d\d?)?|nan", re.IGNORECASE)
_DOTA_HEADING = re.compile(r"\W*(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
OUTLINE_FORMS = {
    "outline": "A line is a class number, and then x and y of three points or more, from 0 to 1.",
    "corners": "A line is a class number, and then x and y of four corners, from 0 to 1. DOTA's lines are read too.",
}


@dataclass(frozen=True)
class Line:
    where: str
    label: str
    values: Array
    """The numbers after the class."""
    is_dota: bool = False
    """Whether the values are four corners in pixels, which come before the class."""
    is_difficult: bool = False


def read_lines(file: Path) -> Iterator[Line]:
    for number, text in enumerate(read_text(file).splitlines(), 1):
        if _DOTA_HEADING.match(text) or not (words := _words(text.partition("#")[0])):
            continue
        where = f"{file}, line {number}"
        if len(words) > 8 and all(map(_NUMBER.fullmatch, words[:8])) and not _NUMBER.fullmatch(words[8]):
            yield _dota_line(words, where)
            continue
        try:
            values = np.array(words[1:], float)
        except ValueError:
            raise OnnxportError(f"{where}: this is not a class and a box.", LINE_FORM) from None
        if len(values) < 4:
            raise OnnxportError(f"{where}: it has {len(values)} numbers after the class.", LINE_FORM)
        if not np.isfinite(values[:4]).all():
            raise OnnxportError(f"{where}: the box has a value that is not a number.", LINE_FORM)
        yield Line(where, words[0], values)


def _dota_line(words: list[str], where: str) -> Line:
    if "nan" in map(str.lower, words[:8]):
        raise OnnxportError(f"{where}: a corner has a value that is not a number.", DOTA_FORM)
    has_flag = len(words) > 9 and words[-1].isdecimal()
    name = " ".join(words[8 : -1 if has_flag else None])
    return Line(where, name, np.array(words[:8], float), True, has_flag and int(words[-1]) > 0)


def _words(text: str) -> list[str]:
    """Split a line into its values. A comma is a decimal mark inside quotes, or where something else separates them."""
    text = re.sub(r'"([^"]*)"', lambda quoted: quoted[1].replace(",", "."), text)
    words = [word for each in re.split(r"[\s;|]+", text) if (word := each.strip(","))]
    if len(words) >= 5:
        return [word.replace(",", ".") for word in words]
    if ";" in text or (len(words) > 1 and ", " not in text):  # Too short, which splitting at commas would hide.
        return words
    return [word for each in words for word in each.split(",") if word]


def require_keypoints(line: Line, count: int, width: int) -> None:
    # One more is a score, in labels that a model made.
    if len(line.values) - 4 not in (0, 1, count * width, count * width + 1):
        raise OnnxportError(
            f"{line.where}: it has {len(line.values)} numbers after the class, and a box with {count} keypoints has "
            f"{4 + count * width}.",
            "Correct the line, or kpt_shape in the data set's YAML file.",
        )


def keypoints_of(line: Line, count: int, width: int) -> Array:
    """Return [count, 3]. Without visibilities, a keypoint that is not labelled lies at 0, 0 or below."""
    require_keypoints(line, count, width)
    points = np.zeros((count, 3))
    if len(line.values) > 5:
        points[:, :width] = np.nan_to_num(line.values[4 : 4 + count * width]).reshape(count, width)
    if width == 2:
        points[:, 2] = (points[:, :2] >= 0).all(1) & points[:, :2].any(1)
    if not (np.abs(points[points[:, 2] > 0, :2] - 0.5) <= 1).all():
        raise OnnxportError(
            f"{line.where}: the keypoints are not normalised to 0-1.",
            "Divide x by the picture's width, and y by its height.",
        )
    return points


def outline_of(line: Line, part: str, *, is_outline: bool) -> Outline:
    count = len(line.values)
    if count > 5 and not is_outline:
        raise OnnxportError(f"{line.where}: these labels are boxes with keypoints.", OUTLINE_FORMS[part])
    # One more is a score, in labels that a model made.
    if count not in (8, 9) if part == "corners" else count < 6:
        raise OnnxportError(f"{line.where}: it has {count} numbers after the class.", OUTLINE_FORMS[part])
    points = line.values[: count // 2 * 2].reshape(-1, 2)
    if not line.is_dota and not (np.abs(points - 0.5) <= 1).all():
        raise OnnxportError(f"{line.where}: the points are not normalised to 0-1.", OUTLINE_FORMS[part])
    return Outline([points])


def box_around(points: Array) -> Array:
    return np.concatenate([points.reshape(-1, 2).min(0), points.reshape(-1, 2).max(0)])


def box_of(line: Line, *, is_outline: bool) -> Array:
    values = line.values
    if not is_outline:
        box = corners(values[:2], values[2:4])
    elif len(values) % 2:
        raise OnnxportError(f"{line.where}: it has {len(values)} numbers after the class.", LINE_FORM)
    else:
        box = box_around(values)
    if not (np.abs(box - 0.5) <= 1).all():
        raise OnnxportError(f"{line.where}: the box is not normalised to 0-1.", LINE_FORM)
    if (box[2:] < box[:2]).any():
        raise OnnxportError(f"{line.where}: the box has a negative size.", LINE_FORM)
    return box
