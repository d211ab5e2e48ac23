"""Results as pictures at full size, in the report's colours."""

from collections.abc import Sequence

import numpy as np

from onnxport.core.steps import Array
from onnxport.report.pictures import RAMPS, Colour, colour_of

Palette = Sequence[Colour] | None
_HEAT = np.array(RAMPS["size"])


def colours(palette: Palette, count: int) -> Array:
    return np.array([colour_of(label, palette) for label in range(count)], np.uint8)


def overlay(picture: Array, mask: Array, palette: Palette) -> Array:
    blend: Array = picture.clip(0, 255).astype(np.uint8) // 2 + colours(palette, mask.max() + 1)[mask] // 2
    return blend


def birds_eye(features: Array) -> Array:
    """The length of each cell's features, from dark to bright, with the first row at the bottom."""
    planes = np.nan_to_num(features.reshape(-1, *features.shape[-2:]).astype(np.float32), posinf=0, neginf=0)
    strength = np.sqrt(np.einsum("chw,chw->hw", planes, planes))[::-1]
    level = strength / (np.quantile(strength[strength > 0], 0.99) if strength.any() else 1)
    stops = np.linspace(0, 1, len(_HEAT))
    return np.stack([np.interp(level, stops, channel) for channel in _HEAT.T], -1).astype(np.uint8)
