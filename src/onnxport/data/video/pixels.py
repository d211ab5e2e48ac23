"""A decoded frame as a player shows it: upright RGB of 8 bits, with square pixels."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorTrc, Interpolation, VideoReformatter

from onnxport.data.image import MAX_PIXELS
from onnxport.data.video.hdr import hlg_to_sdr, pq_to_sdr
from onnxport.errors import OnnxportError
from onnxport.processing import Array

_TO_SDR: dict[int, Callable[[Array], Array]] = {ColorTrc.ARIB_STD_B67: hlg_to_sdr, ColorTrc.SMPTE2084: pq_to_sdr}
_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
"""FFmpeg's quick conversion is a level or two too dark."""


class Display:
    """Converts the frames of one video. FFmpeg takes the colour matrix and the range from each frame's tags."""

    def __init__(self, path: Path, pixel_aspect: Fraction | None) -> None:
        self._path = path
        self._pixel_aspect = pixel_aspect or 1
        self._reformatter = VideoReformatter()
        self._matrix: Array | None = None

    def pixels(self, frame: av.VideoFrame) -> Array:
        """Return the frame as uint8 [height, width, 3]."""
        width = max(round(frame.width * self._pixel_aspect), 1)
        if width * frame.height > MAX_PIXELS:
            raise OnnxportError(
                f"The frames of {self._path} have more than {MAX_PIXELS // 10**6} million pixels, which is the limit.",
                "Scale the video down.",
            )
        to_sdr = _TO_SDR.get(frame.color_trc)
        # Planar, because with these flags FFmpeg 8 gives wrong colours in rgb48.
        rgb = self._reformatter.reformat(frame, width, format="gbrp16le" if to_sdr else "rgb24", interpolation=_EXACT)
        pixels = to_sdr(rgb.to_ndarray()) if to_sdr else rgb.to_ndarray()
        if self._matrix is None:  # Only once: a frame whose side data was read waits for the garbage collector.
            self._matrix = _display_matrix(frame)
        return np.ascontiguousarray(_upright(pixels, self._matrix))


def _display_matrix(frame: av.VideoFrame) -> Array:
    """Return the 2x2 matrix that takes a stored place, as the row (x, y), to its place on the screen."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return np.eye(2)
    return np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2]


def _upright(pixels: Array, matrix: Array) -> Array:
    """Apply the quarter turns and the mirroring of a display matrix."""
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    if matrix[0, 0] < 0:
        pixels = pixels[:, ::-1]
    if matrix[1, 1] < 0:
        pixels = pixels[::-1]
    return pixels
