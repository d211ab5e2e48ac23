"""Steps on tensors of any meaning.

Those from `Softmax` on stand for operators at the end of a graph, for a device that cannot run them. They lead to the
source's own output.
"""

from typing import Literal

import numpy as np
from pydantic import Field

from onnxport.processing.base import Array, Step
from onnxport.processing.image import interpolate

USUAL_EPSILON = 1e-12
Guard = Literal["max", "add", "add_to_square"]


def to_layout(value: Array, layout: str) -> Array:
    return value.transpose((0, 3, 1, 2) if layout == "NCHW" else (0, 2, 3, 1))


def convert(value: Array, dtype: str) -> Array:
    return value.astype(dtype, copy=False)


def reshape(value: Array, shape: list[int]) -> Array:
    return value.reshape(shape)


def l2_normalize(value: Array, axis: int, scale: float, epsilon: float, guard: str) -> Array:
    """Return `scale * value / norm` along `axis`. `guard` says how `epsilon` keeps the norm from being zero."""
    with np.errstate(all="ignore"):
        square = np.square(value, dtype=np.float64).sum(axis, keepdims=True)
        if guard == "max":
            norm = np.maximum(np.sqrt(square), epsilon)
        elif guard == "add":
            norm = np.sqrt(square) + epsilon
        else:
            norm = np.sqrt(square + epsilon)
        return np.asarray(value / norm * scale, np.promote_types(value.dtype, np.float32))


class Layout(Step):
    """Moves a 4-D tensor from the other layout into this one."""

    function = to_layout
    op: Literal["layout"] = "layout"
    layout: Literal["NCHW", "NHWC"]

    def describe(self) -> str:
        return f"transpose to {self.layout}"


class Cast(Step):
    function = convert
    op: Literal["cast"] = "cast"
    dtype: str

    def describe(self) -> str:
        return f"convert to {self.dtype}"


class Reshape(Step):
    function = reshape
    op: Literal["reshape"] = "reshape"
    shape: list[int]

    def describe(self) -> str:
        return f"reshape to {self.shape}"


class L2Normalize(Step):
    """`scale * x / norm(x)`, kept from dividing by zero in the way that the source was."""

    function = l2_normalize
    op: Literal["l2_normalize"] = "l2_normalize"
    axis: int
    scale: float = 1.0
    epsilon: float = Field(default=USUAL_EPSILON, exclude_if=lambda value: value == USUAL_EPSILON)
    guard: Guard = Field(default="max", exclude_if=lambda value: value == "max")

    def describe(self) -> str:
        text = f"L2-normalise along axis {self.axis}"
        if self.epsilon > USUAL_EPSILON:
            divisor = {"max": "max(norm, {:g})", "add": "norm + {:g}", "add_to_square": "sqrt(norm^2 + {:g})"}
            text += f", dividing by {divisor[self.guard].format(self.epsilon)}"
        return text if self.scale == 1 else f"{text}, then multiply by {self.scale:g}"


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
