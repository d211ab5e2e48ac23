"""Steps from segmentation logits, [N, classes, H, W], to labels, [N, H, W], and steps around a whole model.

A manifest lists the steps for one pass of the model. `Rescale` and `SlidingWindow` follow from its `scale`, `window`
and `stride`. They lead from a picture of any size to its mask, as MMSegmentation tests one.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from pydantic import Field

from onnxport.processing.base import Array, Call, LabelStep, Step
from onnxport.processing.image import interpolate, resize
from onnxport.processing.keys import Key

INPUT_SIZE = "input size"
"""The named value that holds the height and the width of the model's first input."""


def classes_first(logits: Array) -> Array:
    return logits.transpose(0, 3, 1, 2)


def resize_logits(logits: Array, size: tuple[int, int], align_corners: bool) -> Array:
    return interpolate(interpolate(logits, 3, size[1], align_corners), 2, size[0], align_corners)


def argmax(logits: Array, axis: int) -> Array:
    return np.asarray(logits.argmax(axis), np.int64)


def above_threshold(logits: Array, threshold: float, sigmoid: bool) -> Array:
    scores = logits[:, 0].astype(np.float32)
    with np.errstate(over="ignore"):
        return np.asarray((1 / (1 + np.exp(-scores)) if sigmoid else scores) > threshold, np.int64)


class ClassesFirst(LabelStep):
    """Transposes logits from NHWC to NCHW."""

    function = classes_first
    op: Literal["classes_first"] = "classes_first"

    def describe(self) -> str:
        return "transpose to NCHW"


class ResizeLogits(LabelStep):
    """Resizes logits to `height` by `width`, or without those to the size of the model's input."""

    op: Literal["resize_logits"] = "resize_logits"
    height: int | None
    width: int | None
    align_corners: bool

    def calls(self, source: Key, result: Key) -> list[Call]:
        settings: dict[str, Any] = {"align_corners": self.align_corners}
        if self.height and self.width:
            return [Call(resize_logits, (source,), (result,), {"size": (self.height, self.width), **settings})]
        return [Call(resize_logits, (source, INPUT_SIZE), (result,), settings)]

    def describe(self) -> str:
        size = f"{self.height}x{self.width}" if self.height and self.width else "the size of the input"
        return f"resize to {size} (bilinear, align_corners={self.align_corners})"


class Argmax(LabelStep):
    function = argmax
    op: Literal["argmax"] = "argmax"
    axis: int = 1

    def describe(self) -> str:
        return f"take the argmax along axis {self.axis}"


class Threshold(LabelStep):
    """Labels the one channel of a head: 1 above `threshold`, and otherwise 0."""

    function = above_threshold
    op: Literal["threshold"] = "threshold"
    threshold: float
    sigmoid: bool = Field(default=True, exclude_if=bool)
    """False where the graph itself ends in a sigmoid."""

    @property
    def on_scores(self) -> float:
        """The same threshold, for the values that the model gives."""
        share = min(max(self.threshold, 1e-30), 1 - 1e-15)
        return math.log(share / (1 - share)) if self.sigmoid else self.threshold

    def describe(self) -> str:
        return f"label 1 where the {'sigmoid' if self.sigmoid else 'value'} is above {self.threshold:g}"


INFER = "infer"
"""The named value that is the model itself: a function from pixels to scores, [1, classes, h, w]."""


def rescale(pixels: Array, height: int, width: int, keep_ratio: bool) -> Array:
    """Resize to the size at which the model was tested. With `keep_ratio`, that is a bound on the two sides."""
    if keep_ratio:
        sides = pixels.shape[1:3]
        factor = min(max(height, width) / max(sides), min(height, width) / min(sides))
        height, width = (max(1, int(side * factor + 0.5)) for side in sides)
    return resize(pixels, height, width)


def slide(
    pixels: Array,
    infer: Callable[[Array], Array],
    window: tuple[int, int],
    stride: tuple[int, int],
    fill: list[float],
    align_corners: bool,
) -> Array:
    """Run `infer` on each window, and return scores at the picture's size, averaged where windows overlap.

    The last window ends at the edge. `fill` pads a picture that is smaller than the window.
    """
    height, width = pixels.shape[1:3]
    if height < window[0] or width < window[1]:
        canvas = np.full((1, max(height, window[0]), max(width, window[1]), pixels.shape[3]), fill, np.float32)
        canvas[:, :height, :width] = pixels
        pixels = canvas
    total = np.zeros((1, 0, *pixels.shape[1:3]), np.float32)
    visits = np.zeros(pixels.shape[1:3], np.float32)
    last_top, last_left = pixels.shape[1] - window[0], pixels.shape[2] - window[1]
    for top in [*range(0, last_top, stride[0]), last_top]:
        for left in [*range(0, last_left, stride[1]), last_left]:
            rows, columns = slice(top, top + window[0]), slice(left, left + window[1])
            scores = resize_logits(infer(pixels[:, rows, columns]), window, align_corners)
            if scores.shape[1] > total.shape[1]:
                total = np.pad(total, ((0, 0), (0, scores.shape[1] - total.shape[1]), (0, 0), (0, 0)))
            total[:, : scores.shape[1], rows, columns] += scores
            visits[rows, columns] += 1
    total /= np.maximum(visits, 1)
    return total[..., :height, :width]


def infer_once(pixels: Array, infer: Callable[[Array], Array]) -> Array:
    return infer(pixels)


def fixed_size(height: int, width: int) -> tuple[int, int]:
    return height, width


def as_scores(answer: Array, kind: str) -> Array:
    """Return [1, classes, h, w] for the first picture of a batch. A model that gives labels casts a vote with each."""
    if kind == "labels":
        labels = answer[0].reshape(1, 1, *(answer.shape[1:3] if answer.shape[-1] == 1 else answer.shape[-2:]))
        return np.asarray(labels == np.arange(labels.max() + 1).reshape(-1, 1, 1), np.float32)
    return np.asarray(answer[:1].transpose(0, 3, 1, 2) if kind == "NHWC" else answer[:1], np.float32)


def to_mask(
    scores: Array,
    input_size: tuple[int, int],
    picture_size: tuple[int, int],
    placement: Array | None = None,
    *,
    align_corners: bool,
    threshold: float | None,
) -> Array:
    """Return a label for each pixel of the picture. It resizes one class at a time, as all can take gigabytes."""
    best = np.full(picture_size, -np.inf, np.float32)
    labels = np.zeros(picture_size, np.int64)
    for label in range(scores.shape[1]):
        plane = resize_logits(scores[:1, label : label + 1], input_size, align_corners)
        if placement is not None:
            top, left, height, width = placement
            plane = plane[..., top : top + height, left : left + width]
        plane = resize_logits(plane, picture_size, align_corners)[0, 0]
        labels[plane > best] = label
        np.fmax(best, plane, out=best)
    return labels if threshold is None else np.asarray(best > threshold, np.int64)


class Rescale(Step):
    function = rescale
    height: int
    width: int
    keep_ratio: bool

    def describe(self) -> str:
        if self.keep_ratio:
            sides = f"{max(self.height, self.width)} and {min(self.height, self.width)}"
            return f"resize the picture, with the aspect ratio kept, until a side reaches its bound of {sides}"
        return f"resize the picture to {self.height}x{self.width}"


class SlidingWindow(Step):
    window: tuple[int, int]
    stride: tuple[int, int]
    fill: list[float]
    """The pixel that pads a picture which is smaller than the window."""
    align_corners: bool

    def calls(self, source: Key, result: Key) -> list[Call]:
        return [Call(slide, (source, INFER), (result,), self.settings())]

    def describe(self) -> str:
        return "move a window of {}x{} over it in steps of {}x{}, and average the scores where windows overlap".format(
            *self.window, *self.stride
        )
