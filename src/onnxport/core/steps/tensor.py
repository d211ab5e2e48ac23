"""Steps on tensors of any meaning."""

from typing import Literal

import numpy as np
from pydantic import Field

from onnxport.core.steps.base import Array, Step

USUAL_EPSILON = 1e-12
Guard = Literal["max", "add", "add_to_square"]


class Layout(Step):
    """Moves a 4-D tensor from the other layout into this one."""

    op: Literal["layout"] = "layout"
    layout: Literal["NCHW", "NHWC"]

    def apply(self, value: Array) -> Array:
        return value.transpose((0, 3, 1, 2) if self.layout == "NCHW" else (0, 2, 3, 1))

    def describe(self) -> str:
        return f"transpose to {self.layout}"


class Cast(Step):
    op: Literal["cast"] = "cast"
    dtype: str

    def apply(self, value: Array) -> Array:
        return value.astype(self.dtype, copy=False)

    def describe(self) -> str:
        return f"convert to {self.dtype}"


class Reshape(Step):
    op: Literal["reshape"] = "reshape"
    shape: list[int]

    def apply(self, value: Array) -> Array:
        return value.reshape(self.shape)

    def describe(self) -> str:
        return f"reshape to {self.shape}"


class L2Normalize(Step):
    """`scale * x / norm(x)`, kept from dividing by zero in the way that the source was."""

    op: Literal["l2_normalize"] = "l2_normalize"
    axis: int
    scale: float = 1.0
    epsilon: float = Field(default=USUAL_EPSILON, exclude_if=lambda value: value == USUAL_EPSILON)
    guard: Guard = Field(default="max", exclude_if=lambda value: value == "max")

    def apply(self, value: Array) -> Array:
        wide = value.astype(np.float64)
        with np.errstate(all="ignore"):
            square = np.sum(wide * wide, axis=self.axis, keepdims=True)
            if self.guard == "max":
                norm = np.maximum(np.sqrt(square), self.epsilon)
            elif self.guard == "add":
                norm = np.sqrt(square) + self.epsilon
            else:
                norm = np.sqrt(square + self.epsilon)
            result: Array = (self.scale * wide / norm).astype(np.promote_types(value.dtype, np.float32))
        return result

    def describe(self) -> str:
        text = f"L2-normalise along axis {self.axis}"
        if self.epsilon > USUAL_EPSILON:
            divisor = {"max": "max(norm, {:g})", "add": "norm + {:g}", "add_to_square": "sqrt(norm^2 + {:g})"}
            text += f", dividing by {divisor[self.guard].format(self.epsilon)}"
        return text if self.scale == 1 else f"{text}, then multiply by {self.scale:g}"
