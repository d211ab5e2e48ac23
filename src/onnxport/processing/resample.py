"""Resizing with Pillow's antialiased filters, as transformers and timm prepare their pictures.

Pixels that are not uint8 stand for a network's input that someone has prepared already, and keep their size.
"""

from typing import Literal

import numpy as np
from pydantic import PositiveInt

from onnxport.processing.base import Array, Step

Filter = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]


def resample(pixels: Array, height: int, width: int, kernel: str) -> Array:
    """Resize with one of Pillow's antialiased filters, as transformers and timm do.

    Only Pillow gives its result to the last bit: it rounds between two passes, whose order varies.
    """
    from PIL import Image

    how = Image.Resampling[kernel.upper()]
    return np.stack([np.asarray(Image.fromarray(each).resize((width, height), how)) for each in pixels])


def resample_and_crop(
    pixels: Array, height: int, width: int, resized: int | tuple[int, int], kernel: str, crop_rounding: str
) -> Array:
    """Resize to `resized`, which is the shorter side or both sides, and crop `height` by `width` from the centre.

    Pixels that are not uint8 and have that size already stand for a prepared input, and stay as they are.
    """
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
    """Resize the shorter side to `shorter`, or less where the longer one would exceed `longer`.

    Pixels that are not uint8 stand for a prepared input, and keep their size.
    """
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
    """How a margin that is not whole is rounded. transformers rounds it down, and torchvision to the even number."""

    def describe(self) -> str:
        how = _filter_text(self.kernel)
        crop = f"crop {self.height}x{self.width} from the centre"
        if isinstance(self.resized, int):
            return f"resize the shorter side to {self.resized} ({how}), and {crop}"
        first = "resize to {}x{} (height x width, {})".format(*self.resized, how)
        return first if self.resized == (self.height, self.width) else f"{first}, and {crop}"


class ResampleWithin(Step):
    """A resize for a model whose height and width are dynamic."""

    function, keeps_pixels = resample_within, True
    op: Literal["resample_within"] = "resample_within"
    shorter: PositiveInt
    longer: PositiveInt
    kernel: Filter

    def describe(self) -> str:
        return (
            f"resize the shorter side to {self.shorter}, or less where the longer one would exceed {self.longer} "
            f"({_filter_text(self.kernel)})"
        )


def _filter_text(kernel: Filter) -> str:
    return f"Pillow's {kernel} filter{'' if kernel == 'nearest' else ', with antialiasing'}"
