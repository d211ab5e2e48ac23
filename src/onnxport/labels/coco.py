"""COCO's JSON: boxes in pixels, for pictures of a stated size."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel, FiniteFloat, ValidationError

from onnxport.core.messages import Warn
from onnxport.core.running import Sample
from onnxport.data.image import PictureSize, picture_size
from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text
from onnxport.labels.boxes import FORM, ModelClasses, TrueBoxes, are_probably_corners, overruns
from onnxport.labels.matching import LabelEntry, SampleIndex, match_labels
from onnxport.processing import Array

_BBOX = "Write each bbox as [left, top, width, height], in pixels."


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


class _Category(BaseModel):
    id: int
    name: str


class _Coco(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(path: Path, samples: Sequence[Sample], classes: ModelClasses, warn: Warn) -> dict[str, TrueBoxes]:
    """Read the boxes of the samples from COCO's JSON, by the name of the sample."""
    coco = _parse(path)
    index = SampleIndex(samples, path.parent)
    for image in coco.images:
        image.file_name = index.original(image.file_name)
    # One such file describes a whole data set, of which people score a part.
    known = [image for image in coco.images if index.knows(image.file_name)]
    images = {str(image.id): image for image in known or coco.images}
    if len(images) < len(coco.images):
        warn(f"{len(coco.images) - len(images):,} of the pictures in {path.name} are not among the samples.")
    entries = [LabelEntry(image.file_name, key, f"{path}, image {key}") for key, image in images.items()]
    matched = match_labels(entries, samples, path, FORM, warn)

    rows: dict[str, list[list[float]]] = {entry.value: [] for entry in matched.values()}
    used = [each for each in coco.annotations if str(each.image_id) in rows]
    numbers = _model_classes(coco.categories, {each.category_id for each in used}, path, classes)
    for each in used:
        x, y, width, height = each.bbox
        if width < 0 or height < 0:
            raise OnnxportError(f"{path}, image {each.image_id}: the box {list(each.bbox)} has a negative size.", _BBOX)
        rows[str(each.image_id)].append([x, y, x + width, y + height, each.iscrowd, numbers[each.category_id]])
    labels = {name: TrueBoxes(np.array(rows[entry.value]).reshape(-1, 6), True) for name, entry in matched.items()}

    boxes = []
    sizes = []
    for sample in samples:
        if sample.name in matched and sample.file and (size := picture_size(sample.file)):
            _require_size(images[matched[sample.name].value], size, sample.file, path)
            boxes += labels[sample.name].rows[:, :4].tolist()
            sizes += [[size.width, size.height] * 2] * len(labels[sample.name].rows)
    if boxes:
        _require_fitting_boxes(np.array(boxes), np.array(sizes), path)
    return labels


def _parse(path: Path) -> _Coco:
    try:
        coco = _Coco.model_validate_json(read_text(path))
    except ValidationError as error:
        problem = error.errors()[0]
        raise OnnxportError(
            f"{path} is not COCO's JSON: {'.'.join(map(str, problem['loc']))} {problem['msg']}.", FORM
        ) from None
    for what, items in (("images", coco.images), ("categories", coco.categories)):
        if repeated := [key for key, count in Counter(str(item.id) for item in items).items() if count > 1]:
            raise OnnxportError(f"{path}: several {what} have the id {repeated[0]}.", "Give each an id of its own.")
    return coco


def _model_classes(categories: list[_Category], used: set[int], path: Path, classes: ModelClasses) -> dict[int, int]:
    """Map each used category id to the model's class: by name, or else in the order of the ids, which have gaps."""
    ordered = sorted(categories, key=lambda category: category.id)
    names = [category.name for category in ordered]
    positions = {category.id: position for position, category in enumerate(ordered)}
    if unknown := used - positions.keys():
        raise OnnxportError(f"{path}: an annotation has the category {min(unknown)}, which is not listed.", FORM)
    return {key: classes.listed(names, positions[key], path, f"{path}, category {key}") for key in sorted(used)}


def _require_size(image: _Image, size: PictureSize, file: Path, path: Path) -> None:
    """Raise if a picture's size is not the stated one.

    Either the boxes or only the stated size may be out of date, so nothing is scaled or turned to fit.
    """
    if not image.width or not image.height:
        return

    def is_stated(width: int, height: int) -> bool:
        return bool(np.abs(np.array([image.width, image.height]) - (width, height)).max() < 1)

    if is_stated(size.width, size.height):
        return
    problem = (
        f"{path}, image {image.id}: its width and height are {image.width:g} x {image.height:g}, "
        f"and {file} is {size.width} x {size.height}"
    )
    if size.is_turned and is_stated(size.height, size.width):
        raise OnnxportError(
            f"{problem} once its EXIF rotation is applied.",
            "If the boxes were drawn on the upright picture, swap width and height in the JSON. "
            "Otherwise remove the rotation from the pictures' EXIF data.",
        )
    raise OnnxportError(
        f"{problem}.", "Give the pictures that were labelled, or scale each bbox, width and height to these."
    )


def _require_fitting_boxes(boxes: Array, sizes: Array, path: Path) -> None:
    """Raise if the boxes look like another layout than COCO's.

    `boxes` are [K, 4] corners in pixels, and `sizes` holds the width and height of each one's picture, twice.
    """
    written = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    if written.max() <= 1:
        raise OnnxportError(f"{path}: no number of any box is above 1, so they are not pixels.", _BBOX)
    outside = int(overruns(boxes / sizes).sum())
    problem = f"{path}: {outside:,} of {len(boxes):,} boxes overrun their pictures"
    if are_probably_corners(written / sizes, boxes / sizes):
        raise OnnxportError(f"{problem}, so the numbers are probably corners: x1, y1, x2, y2.", _BBOX)
    if outside >= 3 and 2 * outside > len(boxes):
        raise OnnxportError(f"{problem}, so they have another layout or are for larger pictures.", _BBOX)
