"""The sound of a video."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from pathlib import Path

import av
import numpy as np

from onnxport.data.video.container import open_container
from onnxport.errors import OnnxportError
from onnxport.processing import Array

_MIN_DELAY, _MAX_DELAY = 0.05, 3600
"""Seconds. Less is a codec's own delay, and more is a damaged file."""


@contextmanager
def open_sound(path: Path, block_size: int) -> Iterator[tuple[int, Iterator[Array]]]:
    """Give the sample rate of a video's main sound track, and its blocks as float32 [block_size, channels]."""
    with open_container(path) as container:
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
            raise OnnxportError(
                f"{path} has no sound that can be read, and this model takes audio.",
                "Give a recording, or a video with sound.",
            )
        blocks = _blocks(container.decode(stream), stream.rate, block_size)
        yield stream.rate, chain(_silence_before(stream, container.start_time), blocks)


def _silence_before(stream: av.AudioStream, video_start: int | None) -> Iterator[Array]:
    """A track may start after the picture, and subtitles count from the start of the video."""
    start = float((stream.start_time or 0) * (stream.time_base or 0))
    delay = start - (video_start or 0) / av.time_base
    if _MIN_DELAY < delay < _MAX_DELAY:
        for position in range(0, count := round(delay * stream.rate), stream.rate):
            yield np.zeros((min(stream.rate, count - position), 1), np.float32)


def _blocks(frames: Iterator[av.AudioFrame], rate: int, block_size: int) -> Iterator[Array]:
    # A broadcast changes its channels on the way, and a resampler takes only one form.
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=block_size)
        for frame in chain(alike, [None]):
            for block in resampler.resample(frame):
                yield block.to_ndarray().reshape(block.samples, -1)
