"""Operators from the end of a graph, for a device that cannot run them. They lead to the source's own output."""

from typing import Literal

import numpy as np

from onnxport.processing.base import Array, Step
from onnxport.processing.image import interpolate


def softmax_along(value: Array, axis: int, log: bool) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        shifted = value - value.max(axis, keepdims=True)
        total = np.exp(shifted).sum(axis, keepdims=True)
        return np.asarray(shifted - np.log(total) if log else np.exp(shifted) / total)


def logistic(value: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-value)))


def index_of_max(value: Array, axis: int, keepdims: bool) -> Array:
    return np.asarray(value.argmax(axis, keepdims=keepdims), np.int64)


def greater(value: Array, threshold: float) -> Array:
    return np.asarray(value > threshold)


def resize_map(value: Array, height: int, width: int, align_corners: bool) -> Array:
    return interpolate(interpolate(value, 3, width, align_corners), 2, height, align_corners)


def transpose(value: Array, axes: list[int]) -> Array:
    return value.transpose(axes)


class Softmax(Step):
    function = softmax_along
    op: Literal["softmax"] = "softmax"
    axis: int
    log: bool = False

    def describe(self) -> str:
        return f"take the {'log-' if self.log else ''}softmax along axis {self.axis}"


class Sigmoid(Step):
    function = logistic
    op: Literal["sigmoid"] = "sigmoid"

    def describe(self) -> str:
        return "take the sigmoid"


class IndexOfMax(Step):
    function = index_of_max
    op: Literal["index_of_max"] = "index_of_max"
    axis: int
    keepdims: bool

    def describe(self) -> str:
        return f"take the argmax along axis {self.axis}" + (", keeping that axis" if self.keepdims else "")


class Greater(Step):
    function = greater
    op: Literal["greater"] = "greater"
    threshold: float

    def describe(self) -> str:
        return f"mark the values above {self.threshold:g}"


class Interpolate(Step):
    """A bilinear resize of an NCHW tensor."""

    function = resize_map
    op: Literal["interpolate"] = "interpolate"
    height: int
    width: int
    align_corners: bool

    def describe(self) -> str:
        return f"resize to {self.height}x{self.width} (bilinear, align_corners={self.align_corners})"


class Transpose(Step):
    function = transpose
    op: Literal["transpose"] = "transpose"
    axes: list[int]

    def describe(self) -> str:
        return f"transpose to the axes {self.axes}"
