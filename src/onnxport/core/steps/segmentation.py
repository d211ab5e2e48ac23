"""Steps from segmentation logits, [N, classes, H, W], to labels, [N, H, W]."""

from typing import Literal

import numpy as np

from onnxport.core.steps.base import Array, LabelStep
from onnxport.core.steps.image import interpolate


class ResizeLogits(LabelStep):
    """A size of None stands for that of the model's input."""

    op: Literal["resize_logits"] = "resize_logits"
    height: int | None
    width: int | None
    align_corners: bool

    def for_input(self, height: int, width: int) -> "ResizeLogits":
        return self.model_copy(update={"height": self.height or height, "width": self.width or width})

    def apply(self, value: Array) -> Array:
        if self.height is None or self.width is None:
            raise ValueError("call for_input first: the size is open")
        wide = interpolate(value, 3, self.width, align_corners=self.align_corners)
        return interpolate(wide, 2, self.height, align_corners=self.align_corners)

    def describe(self) -> str:
        size = f"{self.height}x{self.width}" if self.height and self.width else "the size of the input"
        return f"resize to {size} (bilinear, align_corners={self.align_corners})"


class Argmax(LabelStep):
    op: Literal["argmax"] = "argmax"
    axis: int = 1

    def apply(self, value: Array) -> Array:
        return np.asarray(value.argmax(self.axis), np.int64)

    def describe(self) -> str:
        return f"take the argmax along axis {self.axis}"


class Threshold(LabelStep):
    """For a head with one channel: label 1 where the sigmoid is above `threshold`, and otherwise 0."""

    op: Literal["threshold"] = "threshold"
    threshold: float

    def apply(self, value: Array) -> Array:
        with np.errstate(over="ignore"):
            probability = 1 / (1 + np.exp(-value[:, 0].astype(np.float32)))
        return np.asarray(probability > self.threshold, np.int64)

    def describe(self) -> str:
        return f"label 1 where the sigmoid is above {self.threshold:g}"


SegmentationStep = ResizeLogits | Argmax | Threshold
