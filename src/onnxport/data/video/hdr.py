"""HDR frames, as phones record them, in the usual colours that models were trained on.

The curves are those of BT.2100. FFmpeg's own conversion takes seconds to start for each video.
"""

from functools import cache

import numpy as np

from onnxport.processing import Array

_WHITE_NITS = 203
"""The brightness of white paper in HDR, by BT.2408."""
_HLG_PEAK_NITS, _PQ_PEAK_NITS = 1000, 10_000
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)
_KNEE = 0.6
"""Light above this share of white is compressed, so that highlights keep some detail."""
_GAMMA = 2.4


def hlg_to_sdr(signal: Array) -> Array:
    """Convert HLG in BT.2020, uint16 [H, W, 3], to BT.709 as uint8."""
    scene = _hlg_table()[signal]
    return _to_sdr(scene * (_HLG_PEAK_NITS * (scene @ _LUMINANCE)[..., None] ** 0.2))


def pq_to_sdr(signal: Array) -> Array:
    """Convert PQ in BT.2020, uint16 [H, W, 3], to BT.709 as uint8."""
    return _to_sdr(_pq_table()[signal])


def _to_sdr(nits: Array) -> Array:
    light = np.maximum(nits @ (_TO_BT709.T / _WHITE_NITS), 0)
    highlights = (1 - _KNEE) * np.tanh(np.maximum(light - _KNEE, 0) / (1 - _KNEE))
    return np.asarray(np.rint(255 * (np.minimum(light, _KNEE) + highlights) ** (1 / _GAMMA)), np.uint8)


@cache
def _hlg_table() -> Array:
    """The light of the scene, from 0 to 1, for each 16-bit signal."""
    signal = np.linspace(0, 1, 1 << 16)
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright).astype(np.float32)


@cache
def _pq_table() -> Array:
    """The light of the display, in nits, for each 16-bit signal."""
    root = np.linspace(0, 1, 1 << 16) ** (1 / 78.84375)
    light = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    return np.asarray(_PQ_PEAK_NITS * light, np.float32)
