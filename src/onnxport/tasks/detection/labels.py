"""True boxes as people have them: YOLO's text files, with or without their data set's YAML, and COCO's JSON."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from onnxport.core.errors import OnnxportError
from onnxport.core.interface import Output
from onnxport.core.running import Sample
from onnxport.core.text import some_of
from onnxport.data.listing import visible_files
from onnxport.formats.files import read_text
from onnxport.processing import Array
from onnxport.processing.decoders import corners
from onnxport.tasks.base import Warn
from onnxport.tasks.classes import class_numbers, read_classes
from onnxport.tasks.labels import LabelEntry, SampleIndex, match_labels, require_labels

_FORM = "Give a folder of YOLO text files, their data set's YAML file, or COCO's JSON."
_LINE = "A line is a class number, and then the box's centre and size from 0 to 1: 0 0.5 0.5 0.2 0.4"


@dataclass(frozen=True)
class TrueBoxes:
    rows: Array
    """[K, 6] as x1, y1, x2, y2, whether it is a crowd, and its class."""
    in_pixels: bool
    """Otherwise from 0 to 1."""


def read_true_boxes(
    path: Path, samples: Sequence[Sample], port: Output, count: int | None, warn: Warn
) -> dict[str, TrueBoxes]:
    require_labels(path)
    if path.suffix.lower() == ".json":
        labels = _from_coco(path, samples, port, count, warn)
    else:
        is_yaml = path.suffix.lower() in (".yaml", ".yml") and path.is_file()
        if not is_yaml and not path.is_dir():
            raise OnnxportError(f"--labels {path} is not in a known format for box labels.", _FORM)
        files = _beside_images(path, samples) if is_yaml else _in_folder(path, samples, warn)
        names = read_classes(path) if is_yaml and port.classes else None
        if lacking := [sample.name for sample in samples if sample.file and sample.name not in files]:
            warn(f"These pictures have no label file, which in YOLO's format means no objects: {some_of(lacking)}.")
        labels = {name: TrueBoxes(np.empty((0, 6)), False) for name in lacking}
        labels |= {name: _from_text(file, names, port, count, warn) for name, file in files.items()}
    if not any(len(boxes.rows) for boxes in labels.values()):
        raise OnnxportError(f"{path} holds no box for any of the samples.", _FORM)
    return labels


def _in_folder(folder: Path, samples: Sequence[Sample], warn: Warn) -> dict[str, Path]:
    files = [file for file in visible_files(folder) if file.suffix.lower() == ".txt" and file.name != "classes.txt"]
    entries = [LabelEntry(file.relative_to(folder).with_suffix("").as_posix(), str(file), str(file)) for file in files]
    matched = match_labels(entries, samples, folder, _FORM, warn, warn_of_lacking=False)
    return {name: Path(entry.value) for name, entry in matched.items()}


def _beside_images(path: Path, samples: Sequence[Sample]) -> dict[str, Path]:
    """As Ultralytics finds them: with `labels` for the last `images` in a picture's path."""
    files = {}
    for sample, file in ((sample, sample.file.absolute()) for sample in samples if sample.file):
        before, found, after = file.as_posix().rpartition("/images/")
        if (text := Path(f"{before}/labels/{after}" if found else file).with_suffix(".txt")).is_file():
            files[sample.name] = text
    if not files:
        raise OnnxportError(
            f"{path} describes a data set, and no sample has a label file in a folder labels/ beside its images/.",
            "Give --labels the folder with the text files.",
        )
    return files


def _from_text(file: Path, names: list[str] | None, port: Output, count: int | None, warn: Warn) -> TrueBoxes:
    rows = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        where, words = (
            f"{file}, line {number}",
            line.replace(",", ".").split() if " " in line.replace(", ", "") else re.split(r"[\s,;]+", line.strip()),
        )
        try:
            values = np.array(words[1:], float)
        except ValueError:
            raise OnnxportError(f"{where}: this is not a class and a box.", _LINE) from None
        if len(values) in (4, 5):  # A fifth is a score, in labels that a model made.
            box = corners(values[:2], values[2:4])
        elif len(values) >= 6 and len(values) % 2 == 0:  # An outline.
            box = np.concatenate([values.reshape(-1, 2).min(0), values.reshape(-1, 2).max(0)])
        else:
            raise OnnxportError(f"{where}: it has {len(values)} numbers after the class.", _LINE)
        if not (np.abs(box - 0.5) <= 1).all():
            raise OnnxportError(f"{where}: the box is not normalised to 0-1.", _LINE)
        named = names[int(words[0])] if names and words[0].isdecimal() and int(words[0]) < len(names) else words[0]
        rows.append([*box, 0, class_numbers([LabelEntry("", named, where)], port, count, warn, in_order=False)[named]])
    return TrueBoxes(np.array(rows).reshape(-1, 6), in_pixels=False)


class _Image(BaseModel):
    id: int | str
    file_name: str


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool = False


class _Category(BaseModel):
    id: int
    name: str


class _Coco(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def _from_coco(
    path: Path, samples: Sequence[Sample], port: Output, count: int | None, warn: Warn
) -> dict[str, TrueBoxes]:
    try:
        coco = _Coco.model_validate_json(read_text(path))
    except ValidationError as error:
        problem = error.errors()[0]
        raise OnnxportError(
            f"{path} is not COCO's JSON: {'.'.join(map(str, problem['loc']))} {problem['msg']}.", _FORM
        ) from None
    index = SampleIndex(samples, path.parent)
    # One such file describes a whole data set, of which people score a part.
    images = [image for image in coco.images if index.knows(image.file_name)] or coco.images
    if len(images) < len(coco.images):
        warn(f"{len(coco.images) - len(images):,} of the pictures in {path.name} are not among the samples.")
    entries = [LabelEntry(image.file_name, str(image.id), f"{path}, image {image.id}") for image in images]
    rows: dict[str, list[list[float]]] = {entry.value: [] for entry in entries}
    used = [each for each in coco.annotations if str(each.image_id) in rows]
    numbers = _coco_classes(coco.categories, {each.category_id for each in used}, path, port, count, warn)
    for each in used:
        x, y, width, height = each.bbox
        rows[str(each.image_id)].append([x, y, x + width, y + height, each.iscrowd, numbers[each.category_id]])
    matched = match_labels(entries, samples, path, _FORM, warn)
    return {name: TrueBoxes(np.array(rows[entry.value]).reshape(-1, 6), True) for name, entry in matched.items()}


def _coco_classes(
    categories: list[_Category], used: set[int], path: Path, port: Output, count: int | None, warn: Warn
) -> dict[int, int]:
    """By name, or else in the order of their ids, which have gaps."""
    names = {category.id: category.name for category in categories}
    for unknown in sorted(used - names.keys()):
        raise OnnxportError(f"{path}: an annotation has the category {unknown}, which is not listed.", _FORM)
    if port.classes:
        entries = [LabelEntry("", names[key], f"{path}, category {key}") for key in sorted(used)]
        numbers = class_numbers(entries, port, count, warn)
        return {key: numbers[names[key]] for key in used}
    if count not in (None, len(names)):
        raise OnnxportError(
            f"{path} has {len(names)} categories, and the model has {count} classes without names.",
            "Export it with --classes FILE, so that they can be matched by name.",
        )
    return {key: number for number, key in enumerate(sorted(names))}
