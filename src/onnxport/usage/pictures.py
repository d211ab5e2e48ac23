"""Results as pictures."""

import colorsys
from collections.abc import Sequence

import numpy as np

from onnxport.core.steps import Array

Palette = Sequence[tuple[int, int, int]] | None
_GOLDEN_RATIO = 0.618034
_HEAT = np.array([(0, 0, 0), (70, 20, 120), (210, 70, 70), (250, 170, 30), (255, 255, 210)])


def colours(palette: Palette, count: int) -> Array:
    """The model's colours, and hues that lie far apart for the labels that have none."""
    made = [[255 * part for part in colorsys.hsv_to_rgb(i * _GOLDEN_RATIO % 1, 0.7, 0.95)] for i in range(count)]
    return np.array([*(palette or ()), *made[len(palette or ()) :]]).clip(0, 255).astype(np.uint8)


def overlay(picture: Array, mask: Array, palette: Palette) -> Array:
    blend: Array = picture.clip(0, 255).astype(np.uint8) // 2 + colours(palette, mask.max() + 1)[mask] // 2
    return blend


def birds_eye(features: Array) -> Array:
    """The length of each cell's features, from black to white, with the first row at the bottom."""
    planes = np.nan_to_num(features.reshape(-1, *features.shape[-2:]).astype(np.float32), posinf=0, neginf=0)
    strength = np.sqrt(np.einsum("chw,chw->hw", planes, planes))[::-1]
    level = strength / (np.quantile(strength[strength > 0], 0.99) if strength.any() else 1)
    stops = np.linspace(0, 1, len(_HEAT))
    return np.stack([np.interp(level, stops, channel) for channel in _HEAT.T], -1).astype(np.uint8)
