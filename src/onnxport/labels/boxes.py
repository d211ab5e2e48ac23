"""What the readers of box labels share: the boxes, the model's class for a label's, and signs of another layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np

from onnxport.core.messages import Warn, some_of
from onnxport.errors import OnnxportError
from onnxport.labels.classes import class_numbers
from onnxport.labels.matching import LabelEntry
from onnxport.labels.outlines import Outline
from onnxport.processing import Array
from onnxport.program.ports import Output

FORM = "Give a folder of YOLO's or DOTA's text files, their data set's YAML file, or COCO's JSON."
_SLACK = 0.02
"""Of the picture's side: how far a labelling tool lets a box slip over the edge."""


@dataclass(frozen=True)
class Wanted:
    """What the labels must give for each object, beside its box."""

    part: Literal["keypoints", "outline", "corners"] | None = None
    keypoints: int = 0
    """How many the model has."""


BOXES = Wanted()


@dataclass(frozen=True)
class TrueKeypoints:
    points: Array
    """[K, keypoints, 3] as x, y, and a number that is above 0 where the keypoint is labelled."""
    areas: Array
    """Of the objects, in pixels. 0 where the labels do not say."""
    sigmas: Array | None = None
    """How far each keypoint may stray, where the data set says."""


@dataclass(frozen=True)
class TrueBoxes:
    """The labelled boxes of one picture."""

    rows: Array
    """[K, 6] as x1, y1, x2, y2, whether it is a crowd, and its class."""
    in_pixels: bool
    """Whether the corners are pixels, and not shares of the picture from 0 to 1."""
    keypoints: TrueKeypoints | None = None
    outlines: Sequence[Outline] = ()
    """These two are there where they are `Wanted`. Four corners are an outline too."""

    @property
    def labels(self) -> Array:
        return self.rows[:, 5].astype(np.int64)

    @property
    def is_crowd(self) -> Array:
        return np.asarray(self.rows[:, 4] != 0)

    @property
    def is_ignored(self) -> Array:
        """For each object, whether a model need not find it: a crowd, or one without a labelled keypoint."""
        lacks_keypoints = ~(self.keypoints.points[..., 2] > 0).any(1) if self.keypoints else False
        return np.asarray(self.is_crowd | lacks_keypoints)

    def in_picture(self, size: tuple[int, int]) -> Self:
        """Return the labels in the pixels of a picture with this height and width."""
        if self.in_pixels:
            return self
        x, y = size[::-1]
        keypoints = self.keypoints and replace(self.keypoints, points=self.keypoints.points * (x, y, 1))
        outlines = [replace(each, polygons=[part * (x, y) for part in each.polygons]) for each in self.outlines]
        return type(self)(self.rows * (x, y, x, y, 1, 1), True, keypoints, outlines)


@dataclass(frozen=True)
class ModelClasses:
    """Finds the model's class for a class of the labels. `where` is the file and line, for a message."""

    port: Output
    count: int | None
    warn: Warn

    def numbered(self, number: int, where: str) -> int:
        """Return the class for a label that is a number. Raise if the model has fewer classes."""
        if self.count is not None and number >= self.count:
            raise OnnxportError(
                f"{where}: there is no class {number}.", f"The classes count from 0 to {self.count - 1}."
            )
        return number

    def called(self, name: str, where: str) -> int:
        """Return the class for a label that is a name. Raise if the model has none of that name."""
        return class_numbers([LabelEntry("", name, where)], self.port, self.count, self.warn, in_order=False)[name]

    def listed(self, names: list[str], position: int, origin: Path, where: str) -> int:
        """Return the class for `names[position]`, which the file `origin` lists.

        It is found by name, or by position if the model has no names.
        """
        own = self.port.classes
        name = names[position]
        if not own:
            if self.count not in (None, len(names)):
                raise OnnxportError(
                    f"{origin} has {len(names)} classes, and the model has {self.count} classes without names.",
                    "Export it with --classes FILE, so that they can be matched by name.",
                )
            return position
        if names == own:
            return position
        # A name such as "3" must not pass for class number 3, unless it is only a stand-in for that number.
        if name.isdecimal() and name not in own and (name != str(position) or any(map(str.isdecimal, own))):
            raise OnnxportError(
                f"{where}: {origin.name} calls this class {name!r}, and the model's classes are {some_of(own)}.",
                f"Use the model's names in {origin}.",
            )
        return self.called(name, f"{where}, by the names in {origin}")


def overruns(boxes: Array) -> Array:
    """Return for each box whether it leaves its picture. The boxes are [K, 4] corners from 0 to 1."""
    return np.asarray(((boxes < -_SLACK) | (boxes > 1 + _SLACK)).any(1))


def require_pixels(boxes: Array, sizes: Array, path: Path, hint: str) -> None:
    """Raise if the corners in `boxes` cannot be pixels. `sizes` has each one's picture's width and height, twice."""
    if np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).max() <= 1:
        raise OnnxportError(f"{path}: no number of any box is above 1, so they are not pixels.", hint)
    outside = int(overruns(boxes / sizes).sum())
    if outside >= 3 and 2 * outside > len(boxes):
        raise OnnxportError(
            f"{path}: {outside:,} of {len(boxes):,} boxes extend outside their pictures, so they have another "
            "layout or are for larger pictures.",
            hint,
        )


def are_probably_corners(written: Array, boxes: Array) -> bool:
    """Whether many `boxes` leave their pictures, and all would fit if the `written` numbers were x1, y1, x2, y2."""
    if not len(boxes):
        return False
    fit_as_corners = (written[:, 2:] >= written[:, :2]).all() and not overruns(written).any()
    return bool(fit_as_corners and overruns(boxes).mean() >= 0.1)
