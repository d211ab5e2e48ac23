"""Resizing as Pillow does it, to the last bit. transformers and timm prepare their pictures with it.

Pixels that are not uint8 stand for a network's input that someone has prepared already, and keep their size.
"""

from typing import Literal

import numpy as np
from pydantic import PositiveInt

from onnxport.processing.base import Array, Step

Filter = Literal["bilinear", "bicubic", "lanczos"]


def filter_taps(length: int, size: int, kernel: str) -> tuple[Array, Array]:
    """For each new pixel, the old ones that it is made of and their weights, with 22 bits after the point."""
    scale = length / size
    spread = max(scale, 1.0)  # When shrinking, the filter widens, which is the antialiasing.
    support = {"bilinear": 1, "bicubic": 2, "lanczos": 3}[kernel] * spread
    centres = (np.arange(size)[:, None] + 0.5) * scale
    places = np.maximum(centres - support + 0.5, 0).astype(np.intp) + np.arange(2 * int(np.ceil(support)) + 1)
    x = np.abs((places - centres + 0.5) * (1 / spread))
    if kernel == "bilinear":
        weights = np.maximum(1 - x, 0)
    elif kernel == "bicubic":
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2))
    else:
        weights = np.sinc(x) * np.sinc(x / 3) * (x < 3)
    weights = weights * (places < np.minimum(centres + support + 0.5, length).astype(np.intp))
    weights = weights / weights.sum(1, keepdims=True)
    return np.minimum(places, length - 1), (weights * (1 << 22) + np.copysign(0.5, weights)).astype(np.int32)


def resample(pixels: Array, height: int, width: int, kernel: str) -> Array:
    """The width first and then the height, each rounded to uint8."""
    for axis, size in ((2, width), (1, height)):
        if pixels.shape[axis] != size:
            places, weights = filter_taps(pixels.shape[axis], size, kernel)
            lines = np.ascontiguousarray(np.moveaxis(pixels, axis, 0))
            total = np.full((size, *lines.shape[1:]), 1 << 21, np.int32)
            for place, weight in zip(places.T, weights.T, strict=True):
                total += lines[place] * weight[:, None, None, None]
            pixels = np.moveaxis((total >> 22).clip(0, 255).astype(np.uint8), 0, axis)
    return pixels


def resample_and_crop(
    pixels: Array, height: int, width: int, resized: int | tuple[int, int], kernel: str, crop_rounding: str
) -> Array:
    if pixels.dtype != np.uint8:
        if pixels.shape[1:3] == (height, width):
            return pixels
        pixels = np.rint(pixels.clip(0, 255)).astype(np.uint8)
    if isinstance(resized, int):
        high, wide = (int(resized * side / min(pixels.shape[1:3])) for side in pixels.shape[1:3])
    else:
        high, wide = resized
    top, left = (round(spare / 2) if crop_rounding == "even" else spare // 2 for spare in (high - height, wide - width))
    return resample(pixels, high, wide, kernel)[:, top : top + height, left : left + width]


def resample_within(pixels: Array, shorter: int, longer: int, kernel: str) -> Array:
    if pixels.dtype != np.uint8:
        return pixels
    short, long = sorted(pixels.shape[1:3])
    exact = longer * short / long if long / short * shorter > longer else shorter
    if round(exact) != short:
        short, long = max(round(exact), 1), int(exact * long / short)
    height, width = (long, short) if pixels.shape[2] < pixels.shape[1] else (short, long)
    return resample(pixels, height, width, kernel)


class ResampleAndCrop(Step):
    function, keeps_pixels = resample_and_crop, True
    op: Literal["resample_and_crop"] = "resample_and_crop"
    height: PositiveInt
    width: PositiveInt
    resized: PositiveInt | tuple[PositiveInt, PositiveInt]
    """The size before the crop: that of the shorter side, or the height and the width."""
    kernel: Filter
    crop_rounding: Literal["down", "even"] = "down"
    """Of a margin that is not whole. transformers rounds it down, and torchvision to the even number."""

    def describe(self) -> str:
        how = f"{self.kernel} with antialiasing, as Pillow does it"
        crop = f"crop {self.height}x{self.width} from the centre"
        if isinstance(self.resized, int):
            return f"resize the shorter side to {self.resized} ({how}), and {crop}"
        resize = "resize to {}x{} (height x width, {})".format(*self.resized, how)
        return resize if self.resized == (self.height, self.width) else f"{resize}, and {crop}"


class ResampleWithin(Step):
    """For a model whose height and width are open."""

    function, keeps_pixels = resample_within, True
    op: Literal["resample_within"] = "resample_within"
    shorter: PositiveInt
    longer: PositiveInt
    kernel: Filter

    def describe(self) -> str:
        return (
            f"resize the shorter side to {self.shorter}, or less where the longer one would exceed {self.longer} "
            f"({self.kernel} with antialiasing, as Pillow does it)"
        )
