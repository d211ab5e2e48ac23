"""COCO's JSON: boxes, keypoints and outlines in pixels, for pictures of a stated size."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from onnxport.core.messages import Warn
from onnxport.core.running import Sample
from onnxport.data.image import PictureSize, picture_size
from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text
from onnxport.labels.boxes import (
    FORM,
    ModelClasses,
    TrueBoxes,
    TrueKeypoints,
    Wanted,
    are_probably_corners,
    overruns,
    require_pixels,
)
from onnxport.labels.matching import LabelEntry, SampleIndex, match_labels
from onnxport.labels.outlines import Outline, runs_in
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


class _WithKeypoints(_Annotation):
    keypoints: list[FiniteFloat] | None = None
    area: FiniteFloat | None = None


class _Rle(BaseModel):
    size: tuple[int, int]
    counts: str | list[Annotated[int, Field(ge=0, lt=2**40)]]


class _WithOutline(_Annotation):
    segmentation: list[list[FiniteFloat]] | list[FiniteFloat] | _Rle | None = None


_AnyAnnotation = TypeVar("_AnyAnnotation", bound=_Annotation)
_ANNOTATIONS = {None: _Annotation, "keypoints": _WithKeypoints, "outline": _WithOutline, "corners": _WithOutline}
"""What a task does not score is not parsed, since outlines are most of a large file."""


class _Category(BaseModel):
    id: int
    name: str


class _Coco(BaseModel, Generic[_AnyAnnotation]):
    images: list[_Image]
    annotations: list[_AnyAnnotation]
    categories: list[_Category]


def read_coco(
    path: Path, samples: Sequence[Sample], classes: ModelClasses, wanted: Wanted, warn: Warn
) -> dict[str, TrueBoxes]:
    """Read the boxes of the samples from COCO's JSON, by the name of the sample."""
    coco = _parse(path, _ANNOTATIONS[wanted.part])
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

    annotations: dict[str, list[Any]] = {entry.value: [] for entry in matched.values()}
    used = [each for each in coco.annotations if str(each.image_id) in annotations]
    if wanted.part == "keypoints" and used and not any(any((each.keypoints or [])[2::3]) for each in used):
        raise OnnxportError(
            f"{path} has no labelled keypoint for any of the samples.",
            "Give the file with the keypoints, such as person_keypoints_val2017.json.",
        )
    numbers = _model_classes(coco.categories, {each.category_id for each in used}, path, classes)
    for each in used:
        annotations[str(each.image_id)].append(each)

    labels = {}
    boxes = []
    sizes = []
    for sample in (each for each in samples if each.name in matched):
        key = matched[sample.name].value
        own, where = annotations[key], f"{path}, image {key}"
        rows = np.array([[*_corners(each, where), each.iscrowd, numbers[each.category_id]] for each in own])
        rows = rows.reshape(-1, 6)
        size = picture_size(sample.file) if sample.file else None
        if sample.file and size:
            _require_size(images[key], size, sample.file, path)
            boxes += rows[:, :4].tolist()
            sizes += [[size.width, size.height] * 2] * len(rows)
        keypoints = _keypoints(own, wanted.keypoints, where) if wanted.part == "keypoints" else None
        outlines = [_outline(each, wanted, size, where) for each in own if isinstance(each, _WithOutline)]
        labels[sample.name] = TrueBoxes(rows, True, keypoints, outlines)
    if boxes:
        _require_fitting_boxes(np.array(boxes), np.array(sizes), path)
    return labels


def _corners(annotation: _Annotation, where: str) -> list[float]:
    x, y, width, height = annotation.bbox
    if width < 0 or height < 0:
        raise OnnxportError(f"{where}: the box {list(annotation.bbox)} has a negative size.", _BBOX)
    return [x, y, x + width, y + height]


def _keypoints(annotations: list[_WithKeypoints], count: int, where: str) -> TrueKeypoints:
    points = np.zeros((len(annotations), count, 3))
    for own, annotation in zip(points, annotations, strict=True):
        if annotation.keypoints and len(annotation.keypoints) != 3 * count:
            raise OnnxportError(
                f"{where}: an object has {len(annotation.keypoints)} numbers for its keypoints, and the model's "
                f"{count} keypoints need {3 * count}.",
                "Give x, y and a visibility for each of the model's keypoints, in its order.",
            )
        own[:] = np.reshape(annotation.keypoints, (count, 3)) if annotation.keypoints else 0
        labelled = own[own[:, 2] > 0, :2]
        if len(labelled) > 1 and 0 < labelled.max() <= 1 < max(annotation.bbox):
            raise OnnxportError(f"{where}: no keypoint of an object is above 1.", "Write the keypoints in pixels.")
    return TrueKeypoints(points, np.array([each.area or 0 for each in annotations], float))


def _outline(annotation: _WithOutline, wanted: Wanted, size: PictureSize | None, where: str) -> Outline:
    given: Any = annotation.segmentation or []
    if isinstance(given, _Rle) and wanted.part == "outline":
        runs = runs_in(given.counts) if isinstance(given.counts, str) else np.array(given.counts, np.int64)
        height, width = (size.height, size.width) if size else given.size
        if given.size != (height, width) or runs.sum() != height * width or runs.min(initial=0) < 0:
            raise OnnxportError(
                f"{where}: the RLE of an object does not cover the picture, which is {width} x {height}.",
                "Its size must be [height, width], and its counts must add up to that many pixels.",
            )
        return Outline(runs=runs)
    parts = [] if isinstance(given, _Rle) else [given] if given and isinstance(given[0], float) else given
    polygons = [np.reshape(part, (-1, 2)) for part in parts if len(part) >= 6 and len(part) % 2 == 0]
    if wanted.part == "corners":
        polygons = [each[:-1] if len(each) == 5 and (each[0] == each[-1]).all() else each for each in polygons]
        if [len(each) for each in polygons] != [4]:
            raise OnnxportError(
                f"{where}: the segmentation of an object is not four corners.",
                "Export oriented boxes from your labelling tool as YOLO OBB or DOTA.",
            )
    reach = 2 * (max(size.width, size.height) if size else max(_corners(annotation, where)))
    if not polygons or any(len(part) % 2 for part in parts) or max(np.abs(each).max() for each in polygons) > reach:
        raise OnnxportError(
            f"{where}: the object at {list(annotation.bbox)} has no outline within the picture.",
            "Give each object a segmentation: an RLE, or lists of x and y in pixels, for three points or more.",
        )
    if max(each.max() for each in polygons) <= 1 < max(annotation.bbox):
        raise OnnxportError(f"{where}: no point of an outline is above 1.", "Write each segmentation in pixels.")
    return Outline(polygons)


def _parse(path: Path, annotation: Any) -> _Coco[Any]:
    try:
        coco = _Coco[annotation].model_validate_json(read_text(path))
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
    if are_probably_corners(written / sizes, boxes / sizes):
        raise OnnxportError(
            f"{path}: {overruns(boxes / sizes).sum():,} of {len(boxes):,} boxes extend outside their pictures, so "
            "the numbers are probably corners: x1, y1, x2, y2.",
            _BBOX,
        )
    require_pixels(boxes, sizes, path, _BBOX)
