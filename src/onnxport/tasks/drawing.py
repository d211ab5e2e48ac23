"""Label maps and bird's-eye maps as pictures: small ones that live inside the report, and results at full size."""

import base64
import colorsys
import io
import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from onnxport.core.panels import Colour
from onnxport.processing import Array

_SIDE = 400
_CAPTION_ROWS = 4
_DIFFERENT = (255, 45, 85)
RAMPS = {
    "size": [(12, 16, 32), (38, 70, 140), (30, 160, 165), (150, 220, 110), (255, 250, 190)],
    "error": [(12, 16, 32), (110, 30, 100), (225, 60, 80), (255, 160, 70), (255, 245, 200)],
}


def colour_of(label: int, palette: Sequence[Colour] | None) -> Colour:
    """Return a class's colour. Without a palette, the hues are a golden angle apart."""
    if palette and 0 <= label < len(palette):
        red, green, blue = (min(max(part, 0), 255) for part in palette[label])
    else:
        red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.7, 0.95))
    return red, green, blue


def colours(palette: Sequence[Colour] | None, count: int) -> Array:
    """Return the colours of the first `count` classes, as [count, 3]."""
    return np.array([colour_of(label, palette) for label in range(count)], np.uint8)


def backdrop(pixels: Array | None, labels: Array) -> Image.Image:
    """Return `pixels`, [H, W, channels], in grey and in the proportions of the labels. It is blank without pixels."""
    size = _fitted(labels)
    if pixels is None:
        return Image.new("L", size, 128)
    colours = np.broadcast_to(np.nan_to_num(pixels).clip(0, 255).astype(np.uint8), (*pixels.shape[:2], 3))
    return Image.fromarray(colours).convert("L").resize(size, Image.Resampling.BILINEAR)


def overlay(under: Image.Image, labels: Array, palette: Sequence[Colour] | None) -> str:
    """Paint the labels on a grey picture, so that every colour is the palette's. Return a data URL."""
    present, places = np.unique(_sampled(labels, under.size), return_inverse=True)
    colours = np.array([colour_of(int(label), palette) for label in present], np.uint8)
    painted = Image.fromarray(colours[places.reshape(under.size[::-1])])
    return data_url(Image.blend(under.convert("RGB"), painted, 0.6), "JPEG", quality=72)


def differing(under: Image.Image, mask: Array) -> str:
    """Mark the pixels of `mask` on a dimmed picture, and return a data URL. A few pixels are drawn larger."""
    marks = Image.fromarray(_sampled(_largest(mask), under.size).astype(np.uint8) * 255)
    if 0 < mask.mean() < 1e-3:
        marks = marks.filter(ImageFilter.MaxFilter(5))
    dimmed = under.point(lambda grey: 16 + grey // 3).convert("RGB")
    dimmed.paste(_DIFFERENT, mask=marks)
    return data_url(dimmed, "JPEG", quality=72, subsampling=0)


def heat_map(values: Array, top: float, ramp: str) -> str:
    """Draw values with the first row at the bottom, and return a data URL.

    The colour follows the square root, and is brightest from `top` on and for NaN. `ramp` is a key of `RAMPS`.
    """
    shares = np.nan_to_num(_largest(values[::-1]) / (top or 1), nan=1).clip(0, 1)
    image = Image.fromarray(np.ceil(63 * np.sqrt(shares)).astype(np.uint8))
    stops = np.array(RAMPS[ramp])
    colours = [np.interp(np.linspace(0, len(stops) - 1, 64), range(len(stops)), part) for part in stops.T]
    image.putpalette(np.stack(colours, 1).astype(np.uint8).tobytes())
    return data_url(image, "PNG")


def birds_eye(features: Array) -> Array:
    """Draw the length of each cell's features, from dark to bright, with the first row at the bottom."""
    planes = np.nan_to_num(features.reshape(-1, *features.shape[-2:]).astype(np.float32), posinf=0, neginf=0)
    strength = np.sqrt(np.einsum("chw,chw->hw", planes, planes))[::-1]
    level = strength / (np.quantile(strength[strength > 0], 0.99) if strength.any() else 1)
    ramp = np.array(RAMPS["size"])
    stops = np.linspace(0, 1, len(ramp))
    return np.stack([np.interp(level, stops, channel) for channel in ramp.T], -1).astype(np.uint8)


def with_caption(pixels: Array, lines: Sequence[str]) -> Array:
    """Write the lines in the top left corner of RGB pixels, uint8 [H, W, 3]."""
    image = Image.fromarray(pixels)
    size = max(10, image.width // 50)
    columns = max(int(1.8 * image.width / size), 1)
    rows = [row for line in lines for row in textwrap.wrap(line, columns)][:_CAPTION_ROWS]
    font = ImageFont.load_default(size)
    ImageDraw.Draw(image).text(
        (size // 2, size // 2), "\n".join(rows), "white", font, stroke_width=2, stroke_fill="black"
    )
    return np.asarray(image)


def _fitted(plane: Array) -> tuple[int, int]:
    height, width = (max(1, round(side * _SIDE / max(plane.shape))) for side in plane.shape)
    return width, height


def _sampled(plane: Array, size: tuple[int, int]) -> Array:
    rows, columns = (np.arange(new) * old // new for new, old in zip(size[::-1], plane.shape, strict=True))
    return np.asarray(plane[rows[:, None], columns])


def _largest(plane: Array) -> Array:
    """Shrink a large plane by keeping the largest value of each patch, so that no single pixel is lost."""
    for axis, new in enumerate(_fitted(plane)[::-1]):
        if new < plane.shape[axis]:
            plane = np.maximum.reduceat(plane, np.arange(new) * plane.shape[axis] // new, axis)
    return plane


def data_url(image: Image.Image, kind: str, **settings: int) -> str:
    """Encode an image in the format `kind` as a data URL. `settings` go to Pillow."""
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
