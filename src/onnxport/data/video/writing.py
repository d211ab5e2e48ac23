"""Writing pictures as a video that any player shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from onnxport.data.video.container import ffmpeg_url
from onnxport.errors import OnnxportError
from onnxport.processing import Array

_TIME_BASE = Fraction(1, 90_000)


class VideoWriter:
    """Encodes H.264 in BT.709. The first picture sets the size, and later ones are scaled to it."""

    def __init__(self, container: OutputContainer) -> None:
        self._container = container
        self._stream = container.add_stream("h264", options={"preset": "veryfast", "crf": "20"})
        self._stream.pix_fmt = "yuv420p"
        codec = self._stream.codec_context
        codec.time_base = self._stream.time_base = _TIME_BASE
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        # With B-frames and a variable frame rate, the file would state a wrong length.
        codec.max_b_frames = 0
        self._reformatter = VideoReformatter()
        self._last_pts = -1

    def add(self, pixels: Array, seconds: float) -> None:
        """Add RGB pixels, uint8 [height, width, 3], to be shown from this time on."""
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # 4:2:0 needs even sides. Padding leaves every pixel in its place.
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if self._last_pts < 0:
            self._stream.height, self._stream.width = pixels.shape[:2]
        frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            self._stream.width,
            self._stream.height,
            "yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        self._last_pts = max(round(seconds / _TIME_BASE), self._last_pts + 1)
        frame.pts, frame.time_base = self._last_pts, _TIME_BASE
        self._container.mux(self._stream.encode(frame))

    def flush(self) -> None:
        self._container.mux(self._stream.encode(None))


@contextmanager
def writing_video(path: Path) -> Iterator[VideoWriter]:
    """Write an MP4 file. It is complete when the block ends without an error."""
    try:
        with av.open(ffmpeg_url(path), "w", "mp4") as container:
            writer = VideoWriter(container)
            yield writer
            writer.flush()
    except av.FFmpegError as error:
        if isinstance(error, OSError):  # Such as a full disk, which has a message of its own.
            raise OSError(error.errno, error.strerror, path.name) from None
        raise OnnxportError(
            f"{path.name} cannot be written as H.264: {error.strerror}.",
            "Convert the input to an MP4 of at most 8K.",
        ) from None
