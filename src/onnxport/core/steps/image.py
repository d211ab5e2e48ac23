"""Steps on pictures. They start from a batch of RGB pixels, [N, H, W, 3] on the 0-255 scale."""

from typing import Literal

import numpy as np

from onnxport.core.steps.base import Array, Step

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def interpolate(value: Array, axis: int, size: int, *, align_corners: bool = False) -> Array:
    """Linear resize of one axis without antialiasing, as OpenCV and PyTorch do it."""
    length = value.shape[axis]
    if length == size:
        return value
    if align_corners:
        position = np.linspace(0, length - 1, size)
    else:
        position = np.clip((np.arange(size) + 0.5) * length / size - 0.5, 0, length - 1)
    below = position.astype(np.intp)
    above = np.minimum(below + 1, length - 1)
    weight = (position - below).astype(np.float32).reshape(-1, *[1] * (value.ndim - 1 - axis))
    blended: Array = value.take(below, axis) * (1 - weight) + value.take(above, axis) * weight
    return blended


def _like(pixels: Array, original: Array) -> Array:
    return np.rint(pixels).astype(np.uint8) if original.dtype == np.uint8 else pixels


class Resize(Step):
    op: Literal["resize"] = "resize"
    height: int
    width: int

    def apply(self, value: Array) -> Array:
        if value.shape[1:3] == (self.height, self.width):
            return value
        return _like(interpolate(interpolate(value, 1, self.height), 2, self.width), value)

    def describe(self) -> str:
        return f"resize to {self.height}x{self.width} (height x width, bilinear)"


class ChannelOrder(Step):
    op: Literal["channel_order"] = "channel_order"
    order: Literal["rgb", "bgr", "grey"]

    def apply(self, value: Array) -> Array:
        if self.order == "grey" and value.shape[-1] == 3:
            return _like((value @ _LUMA)[..., None], value)
        return value[..., ::-1] if self.order == "bgr" else value

    def describe(self) -> str:
        return "convert to grey" if self.order == "grey" else f"order the channels {self.order.upper()}"


class Normalize(Step):
    op: Literal["normalize"] = "normalize"
    mean: list[float]
    std: list[float]

    def apply(self, value: Array) -> Array:
        return np.asarray((value - np.array(self.mean)) / np.array(self.std), np.float32)

    def describe(self) -> str:
        return f"subtract {_numbers(self.mean)} and divide by {_numbers(self.std)}"


def _numbers(values: list[float]) -> str:
    return f"{values[0]:g}" if len(set(values)) == 1 else "(" + ", ".join(f"{v:g}" for v in values) + ")"
