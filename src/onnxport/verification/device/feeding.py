"""The usual ways to feed a picture wrongly, each as a change to the tensor that the device should have got."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from onnxport.core.manifest import Manifest
from onnxport.processing import Array, ChannelOrder, Normalize
from onnxport.program.images import image_axes, image_layout, normalization
from onnxport.program.ports import Input

_OFFSET = 128


@dataclass(frozen=True)
class Mistake:
    name: str
    """For the `mistakes` of the result, so it may never change."""
    words: str


Change = Callable[[Array], Array]
Feeding = tuple[tuple[Mistake, ...], Change]
_TWICE = Mistake("normalised-twice", "the input was normalised twice")
_NEVER = Mistake("not-normalised", "the input was not normalised with the model's mean and std")
_UNIT = Mistake("scaled-to-0-1", "the pixels were divided by 255")
_BLANK = Mistake("blank-input", "the input was all zeros")
_NO_OFFSET = Mistake("128-offset", "the 128 offset is missing: the model takes each pixel minus 128")
_EXTRA_OFFSET = Mistake("128-offset", "the 128 offset was applied once too often")
_SIGNED = Mistake("128-offset", "bytes were mixed up with signed bytes, whose range has an offset of 128")


def source_normalization(manifest: Manifest, port: Input) -> Normalize | None:
    """The mean and std of the source, wherever the export put them."""
    twins = [twin for each in manifest.companions.values() for twin in each.inputs if twin.name == port.name]
    return port.baked or next(filter(None, map(normalization, [*twins, port])), None)


def wrong_feedings(port: Input, shape: tuple[int, ...], source: Normalize | None) -> list[Feeding]:
    """Every combination of at most one mistake in channel order, in scaling and in layout."""
    layout = image_layout(port)
    if layout is None:
        return []
    axis, own = image_axes(layout)[2], normalization(port)
    host = own or Normalize(mean=[0], std=[1])
    swapped = "RGB for BGR" if ChannelOrder(order="bgr") in port.preprocess else "BGR for RGB"
    swap = Mistake("channel-order", f"the channels were swapped, {swapped}")
    orders = [None, swap] if shape[axis] == 3 else [None]
    other = "NHWC" if layout == "NCHW" else "NCHW"
    layouts = [None, Mistake("layout", f"the input was given as {other} for {layout}")] if shape[axis] > 1 else [None]

    def feeding(order: Mistake | None, scaling: tuple[Mistake | None, Change], wrong_layout: Mistake | None) -> Feeding:
        def change(tensor: Array) -> Array:
            pixels = _restored(np.moveaxis(tensor, axis, -1), host)
            fed = scaling[1](pixels[..., ::-1] if order else pixels)
            channels_first = (layout == "NCHW") != bool(wrong_layout)
            return (np.moveaxis(fed, -1, 1) if channels_first else fed).reshape(tensor.shape)

        return tuple(filter(None, (order, scaling[0], wrong_layout))), change

    scalings = [(None, host.apply), *_scalings(port, host, source, inside=own != source)]
    feedings = [feeding(*each) for each in product(orders, scalings, layouts)][1:]
    if swap in orders:  # A swap after normalising takes each channel's mean and std along.
        for wrong_layout in layouts:
            mistakes, change = feeding(None, scalings[0], wrong_layout)
            feedings.append(((swap, *mistakes), partial(_swapped_first, change, axis)))
    return feedings


def _swapped_first(change: Change, axis: int, tensor: Array) -> Array:
    return change(np.flip(tensor, axis))


def _restored(tensor: Array, step: Normalize) -> Array:
    restored: Array = tensor * np.array(step.std) + np.array(step.mean)
    return restored


def _as_bytes(values: Array, dtype: type[np.integer] = np.uint8) -> Array:
    """As a cast in C or NumPy wraps them."""
    return np.trunc(values.round(3)).astype(np.int64).astype(dtype)


def _scalings(
    port: Input, host: Normalize, source: Normalize | None, *, inside: bool
) -> Iterator[tuple[Mistake, Change]]:
    """From pixels to what was fed. `inside` says that the model or the device applies the source's mean and std."""
    if inside and set(host.mean) == {_OFFSET}:
        yield _NO_OFFSET, lambda pixels: pixels
        yield _EXTRA_OFFSET, lambda pixels: pixels - 2 * _OFFSET
        yield _SIGNED, lambda pixels: _as_bytes(pixels, np.int8)
        yield _SIGNED, lambda pixels: _as_bytes(pixels - _OFFSET)
    else:
        yield _EXTRA_OFFSET, lambda pixels: host.apply(pixels - _OFFSET)
        yield _SIGNED, lambda pixels: host.apply(_as_bytes(pixels, np.int8))
        yield _SIGNED, lambda pixels: host.apply(_as_bytes(pixels - _OFFSET))
    if source:
        yield _TWICE, lambda pixels: host.apply(source.apply(pixels))
    if source and inside:
        yield _TWICE, source.apply
        yield _NEVER, lambda pixels: host.apply(_restored(pixels, source))
        if port.dtype == "uint8":
            yield _TWICE, lambda pixels: _as_bytes(source.apply(pixels))
    elif source:
        yield _NEVER, lambda pixels: pixels
        yield _NEVER, lambda pixels: pixels / 255
        yield Mistake("128-offset", "the 128 offset took the place of the mean and std"), lambda p: p - _OFFSET
    yield _UNIT, lambda pixels: host.apply(pixels / 255)
    yield _BLANK, np.zeros_like  # Or it would pass for one of the mistakes that make a picture nearly black.
