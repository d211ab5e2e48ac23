"""Steps from segmentation logits, [N, classes, H, W], to labels, [N, H, W]."""

import math
from typing import Any, Literal

import numpy as np
from pydantic import Field

from onnxport.processing.base import Array, Call, LabelStep
from onnxport.processing.image import interpolate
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
    """For a head with one channel: label 1 above `threshold`, and otherwise 0."""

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
