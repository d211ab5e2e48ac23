"""From a picture and one row of a detector's answer to the pixels that the next stage of an application takes."""

from typing import Literal

import numpy as np
from pydantic import PositiveInt

from onnxport.processing.base import Array, Call, Step
from onnxport.processing.keys import Key

PICTURE = "picture"
"""The named value that every region is cut from: RGB pixels, [1, H, W, 3]."""


def crop_box(pixels: Array, region: Array) -> Array:
    """Return every pixel that the box touches, and at least one. `region` starts with x1, y1, x2, y2."""
    last = np.array(pixels.shape[2:0:-1]) - 1
    left, top = np.floor(region[:2]).clip(0, last).astype(int)
    right, bottom = np.ceil(region[2:4]).clip((left + 1, top + 1), last + 1).astype(int)
    return whole_levels(pixels[:1, top:bottom, left:right])


def align_face(pixels: Array, region: Array, height: int, width: int) -> Array:
    """Turn, scale and shift a face, so that its five landmarks lie nearest to ArcFace's template.

    `region` has the landmarks from column 6 on. The template is scaled to `height`, and centred in `width`. As in
    InsightFace, pixels are interpolated linearly, and are black outside the picture.
    """
    template = [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
    wanted = np.array(template) * (height / 112) + ((width - height) / 2, 0)
    found = region[6:16].astype(np.float64).reshape(5, 2)
    # The least-squares similarity from the picture to the template, and then its inverse.
    start, end = found - found.mean(0), wanted - wanted.mean(0)
    along = (start * end).sum()
    across = (start[:, 0] * end[:, 1] - start[:, 1] * end[:, 0]).sum()
    factor = (start * start).sum() / max(along * along + across * across, 1e-30)
    cos, sin = along * factor, across * factor
    v, u = np.indices((height, width)) - wanted.mean(0)[::-1, None, None]
    x, y = cos * u + sin * v + found[:, 0].mean(), cos * v - sin * u + found[:, 1].mean()
    return sample_pixels(pixels, x, y, is_cubic=False, repeats_edge=False)


def straighten(pixels: Array, region: Array, turns_tall: bool) -> Array:
    """Map a quadrilateral to an upright rectangle of its own size, as PaddleOCR does.

    `region` starts with x and y of four corners, clockwise from the top left. With `turns_tall`, a result that is at
    least 1.5 times as high as wide is turned a quarter anticlockwise.
    """
    corners = region[:8].astype(np.float64).reshape(4, 2)
    top, right, bottom, left = np.sqrt(np.square(corners - np.roll(corners, -1, 0)).sum(1))
    longest = pixels.shape[1] + pixels.shape[2]
    width, height = (int(min(max(*sides, 1), longest)) for sides in ((top, bottom), (left, right)))
    # The projective map from the unit square, after Heckbert.
    first, second, skew = corners[1] - corners[2], corners[3] - corners[2], corners[::2].sum(0) - corners[1::2].sum(0)
    area = first[0] * second[1] - first[1] * second[0]
    g = (skew[0] * second[1] - skew[1] * second[0]) / area if area else 0.0
    h = (first[0] * skew[1] - first[1] * skew[0]) / area if area else 0.0
    v, u = np.indices((height, width)) / np.array([height, width])[:, None, None]
    depth = np.maximum(g * u + h * v + 1, 1e-9)
    x, y = (((b - a + g * b) * u + (d - a + h * d) * v + a) / depth for a, b, _, d in corners.T)
    upright = sample_pixels(pixels, x, y, is_cubic=True, repeats_edge=True)
    return np.ascontiguousarray(np.rot90(upright, axes=(1, 2))) if turns_tall and height >= 1.5 * width else upright


def sample_pixels(pixels: Array, x: Array, y: Array, is_cubic: bool, repeats_edge: bool) -> Array:
    """Return the first picture's values at these places, as uint8. A whole number is the centre of a pixel."""
    rows = sampling_taps(y, pixels.shape[1], is_cubic, repeats_edge)
    columns = sampling_taps(x, pixels.shape[2], is_cubic, repeats_edge)
    total = np.zeros((*x.shape, pixels.shape[3]))
    for row, row_weight in rows:
        for column, column_weight in columns:
            total += pixels[0, row, column] * (row_weight * column_weight)[..., None]
    return whole_levels(total[None])


def sampling_taps(places: Array, length: int, is_cubic: bool, repeats_edge: bool) -> list[tuple[Array, Array]]:
    """Return the positions and the weights of the pixels around each place on one axis. The cubic is OpenCV's."""
    places = places.clip(-3, length + 2)
    below = np.floor(places)
    taps = []
    for offset in (-1, 0, 1, 2) if is_cubic else (0, 1):
        at = below + offset
        d = np.abs(places - at)
        weight = 1 - d
        if is_cubic:
            weight = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3)
        inside = at.clip(0, length - 1)
        taps.append((inside.astype(np.intp), weight if repeats_edge else weight * (inside == at)))
    return taps


def whole_levels(pixels: Array) -> Array:
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels.clip(0, 255)).astype(np.uint8)


class RegionStep(Step):
    """Takes one row of a detector's answer, and gives that region of the value `PICTURE` as a picture of its own."""

    def calls(self, source: Key, result: Key) -> list[Call]:
        return [Call(type(self).function, (PICTURE, source), (result,), self.settings())]

    def cut(self, pixels: Array, region: Array) -> Array:
        return type(self).function(pixels, region, **self.settings())


class CropBox(RegionStep):
    function = crop_box
    op: Literal["crop_box"] = "crop_box"

    def describe(self) -> str:
        return "crop the box"


class AlignFace(RegionStep):
    function = align_face
    op: Literal["align_face"] = "align_face"
    height: PositiveInt = 112
    width: PositiveInt = 112

    def describe(self) -> str:
        return f"align the five landmarks with ArcFace's template, at {self.height}x{self.width} (height x width)"


class Straighten(RegionStep):
    function = straighten
    op: Literal["straighten"] = "straighten"
    turns_tall: bool

    def describe(self) -> str:
        return "straighten the quadrilateral" + (", and turn it if it is tall" if self.turns_tall else "")


def step_for_boxes(columns: int, size: tuple[int, int] | None = None) -> CropBox | AlignFace:
    """Return the step for detections with so many columns. A face is aligned at `size`, a height and a width."""
    if columns != 6 + 2 * 5:
        return CropBox()
    return AlignFace(height=size[0], width=size[1]) if size else AlignFace()
