"""Steps on pictures. They start from a batch of RGB pixels, [N, H, W, 3] on the 0-255 scale."""

from collections.abc import Callable
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt

from onnxport.processing.base import Array, Call, Step
from onnxport.processing.keys import Key

PICTURE_SIZE, PLACEMENT = "picture size", "placement"
"""The named values that lead back to the picture that the model's first input was made from."""


def interpolate(value: Array, axis: int, size: int, align_corners: bool = False) -> Array:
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
    if weight.ndim == 2:  # NumPy is slow where it repeats a weight along an axis as short as the channels.
        weight = weight.repeat(value.shape[-1], 1)
    # `take` is faster, and would first copy the whole of a picture that is turned or mirrored.
    parts = []
    for at in (below, above):
        if value.flags.c_contiguous:
            part = value.take(at, axis)
        else:
            part = np.ascontiguousarray(value[(slice(None),) * axis + (at,)])
        parts.append(part.astype(np.result_type(value, weight), copy=False))
        del part  # Or the uint8 copy would stay in memory beside the floats.
    first, second = parts
    first *= 1 - weight
    second *= weight
    first += second
    return first


def resize(pixels: Array, height: int, width: int) -> Array:
    if pixels.shape[1:3] == (height, width):
        return pixels
    resized = interpolate(interpolate(pixels, 1, height), 2, width)
    return np.rint(resized).astype(np.uint8) if pixels.dtype == np.uint8 else resized


def letterbox(pixels: Array, placement: Array, height: int, width: int, pad_value: int) -> Array:
    """Resize the picture to its `placement`, and pad it to `height` by `width`."""
    top, left, high, wide = placement
    canvas = np.full((len(pixels), height, width, pixels.shape[3]), pad_value, pixels.dtype)
    canvas[:, top : top + high, left : left + wide] = resize(pixels, high, wide)
    return canvas


def letterbox_placement(pixels: Array, height: int, width: int, centered: bool) -> Array:
    """Return where the resized picture lies in the model's input: its top, left, height and width."""
    factor = min(height / pixels.shape[1], width / pixels.shape[2])
    high, wide = (max(1, round(side * factor)) for side in pixels.shape[1:3])
    top, left = ((height - high) // 2, (width - wide) // 2) if centered else (0, 0)
    return np.array([top, left, high, wide])


def stretch_placement(pixels: Array, height: int, width: int) -> Array:
    return np.array([0, 0, height, width])


def crop_placement(pixels: Array, height: int, width: int) -> Array:
    """Return where the resized picture lies for a centre crop: its top left corner is outside the model's input."""
    factor = max(height / pixels.shape[1], width / pixels.shape[2])
    high, wide = (round(side * factor) for side in pixels.shape[1:3])
    return np.array([-((high - height) // 2), -((wide - width) // 2), high, wide])


def center_crop(pixels: Array, height: int, width: int) -> Array:
    top, left, high, wide = crop_placement(pixels, height, width)
    return resize(pixels, high, wide)[:, -top : height - top, -left : width - left]


def order_channels(pixels: Array, order: str) -> Array:
    """Convert RGB to `order`: "rgb", "bgr" or "grey"."""
    if order == "grey" and pixels.shape[-1] == 3:
        # Summed in a fixed order. A matrix product rounds differently from one machine to the next.
        shares = pixels * np.array([0.299, 0.587, 0.114], np.float32)
        grey: Array = shares[..., :1] + shares[..., 1:2] + shares[..., 2:]
        return np.rint(grey).astype(np.uint8) if pixels.dtype == np.uint8 else grey
    return pixels[..., ::-1] if order == "bgr" else pixels


def normalize(pixels: Array, mean: list[float], std: list[float]) -> Array:
    """Return `(pixels - mean) / std` in float32, with a mean and a std for each channel."""
    if pixels.dtype != np.uint8:
        return np.asarray((pixels - np.array(mean)) / np.array(std), np.float32)
    # The same values from a table, which is several times as fast.
    tables = (np.arange(256)[:, None].repeat(pixels.shape[-1], 1) - np.array(mean)) / np.array(std)
    planes = np.empty((pixels.shape[-1], *pixels.shape[:-1]), np.float32)
    for channel, table in enumerate(tables.T.astype(np.float32)):
        table.take(pixels[..., channel], out=planes[channel, ...], mode="clip")
    return np.moveaxis(planes, 0, -1)


def fill_batch(value: Array, batch: int) -> Array:
    """Repeat a single picture, for a model that takes `batch` pictures at once."""
    return value.repeat(batch, 0) if len(value) == 1 else value


def size_of(value: Array, axes: tuple[int, int]) -> tuple[int, int]:
    """Return the height and the width, which lie along `axes`."""
    return value.shape[axes[0]], value.shape[axes[1]]


class FitStep(Step):
    """Brings a picture of any size to the size that the model takes."""

    keeps_pixels = True
    op: str
    height: int
    width: int

    place: ClassVar[Callable[..., Array]]

    def placement(self, source: Key, result: Key) -> Call:
        """The call that says where the picture lies in the model's input: its top, left, height and width."""
        settings = self.model_dump(include={"height", "width", "centered"})
        return Call(type(self).place, (source,), (result,), settings)


class Resize(FitStep):
    function, place = resize, stretch_placement
    op: Literal["resize"] = "resize"

    def describe(self) -> str:
        return f"resize to {self.height}x{self.width} (height x width, bilinear)"


class Letterbox(FitStep):
    place = letterbox_placement
    op: Literal["letterbox"] = "letterbox"
    centered: bool
    pad_value: int = Field(ge=0, le=255)

    def calls(self, source: Key, result: Key) -> list[Call]:
        place = self.placement(source, f"{source} placement")
        settings = self.model_dump(include={"height", "width", "pad_value"})
        return [place, Call(letterbox, (source, *place.gives), (result,), settings)]

    def describe(self) -> str:
        sides = "evenly on both sides" if self.centered else "at the right and the bottom"
        return (
            f"resize to fit inside {self.height}x{self.width} (height x width, bilinear) with the aspect ratio kept, "
            f"and pad with {self.pad_value} {sides}"
        )


class CenterCrop(FitStep):
    function, place = center_crop, crop_placement
    op: Literal["center_crop"] = "center_crop"

    def describe(self) -> str:
        return (
            f"resize to cover {self.height}x{self.width} (height x width, bilinear) with the aspect ratio kept, "
            "and crop the centre"
        )


class ChannelOrder(Step):
    function, keeps_pixels = order_channels, True
    op: Literal["channel_order"] = "channel_order"
    order: Literal["rgb", "bgr", "grey"]

    def calls(self, source: Key, result: Key) -> list[Call]:
        return [] if self.order == "rgb" and source == result else super().calls(source, result)

    def describe(self) -> str:
        return "convert to grey" if self.order == "grey" else f"put the channels in {self.order.upper()} order"


class Normalize(Step):
    function = normalize
    op: Literal["normalize"] = "normalize"
    mean: list[float]
    std: list[float]

    def describe(self) -> str:
        divide = f"divide by {_numbers(self.std)}"
        return f"subtract {_numbers(self.mean)} and {divide}" if any(self.mean) else divide


def _numbers(values: list[float]) -> str:
    return f"{values[0]:g}" if len(set(values)) == 1 else "(" + ", ".join(f"{v:g}" for v in values) + ")"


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
