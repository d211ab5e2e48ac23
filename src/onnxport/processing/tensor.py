"""Steps on tensors of any meaning."""

from typing import Literal

import numpy as np
from pydantic import Field

from onnxport.processing.base import Array, Step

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
