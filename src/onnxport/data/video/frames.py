"""The frames of a video: all of them, or a few that are spread over its length. Times are seconds from its start."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from onnxport.core.messages import Warn, log
from onnxport.data.video.container import open_container
from onnxport.data.video.pixels import Display
from onnxport.errors import OnnxportError
from onnxport.processing import Array

_MIN_STEP = 0.5
"""Seconds between samples. Frames that are closer are nearly copies."""
_MAX_SAMPLED_PIXELS = 200 * 1920 * 1088
"""Sampled frames wait on disk, where this many pixels take 1.25 GB."""
_USUAL_RATE = 25
_MAX_MISSING_SECONDS = 1
_AFTER_ANY_END = 1e8


@dataclass(frozen=True)
class Frame:
    seconds: float
    pixels: Array
    """Upright RGB, uint8 [height, width, 3]."""


def all_frames(path: Path, warn: Warn) -> Iterator[Frame]:
    """Yield every frame in the order in which it is shown."""
    length = _measure(path, warn)
    with _open_track(path, warn) as track:
        frame = None
        for seconds, frame in track.decode():
            log.info("Going through %s", path.name, extra={"count": f"{seconds:.0f}/{length:.0f} s"})
            yield Frame(seconds, track.display.pixels(frame))
        if frame is None:
            raise _no_frames(path)


def spread_frames(path: Path, max_count: int, warn: Warn, share: float = 1) -> Iterator[Frame]:
    """Divide a video into equal stretches, and yield a frame of each: a key frame, or else the one in its middle.

    `max_count` is the limit for all videos together, and `share` is this video's part of it. It gives at least one.
    """
    length = _measure(path, warn)
    # The scout finds out where a seek would land, so that the decoder never goes back over frames that it has had.
    with _open_track(path, warn) as track, _open_track(path, warn) as scout:
        allowed = min(max_count, _MAX_SAMPLED_PIXELS / max(track.stream.width * track.stream.height, 1))
        count = max(int(min(allowed * share, length / _MIN_STEP)), 1)
        step = length / count
        decoded = track.decode()
        position = -math.inf
        for index in range(count):
            start, middle, end = index * step, (index + 0.5) * step, (index + 1) * step
            if position >= middle:  # With a variable frame rate, a stretch may have no frame.
                continue
            wanted = middle
            key = scout.key_frame_near(middle, before=end)
            if key is not None and key > max(position, 0):
                decoded = track.decode(near=middle)
                if key >= start:
                    wanted = key
            if found := _first_from(decoded, wanted):
                position, frame = found
                yield Frame(position, track.display.pixels(frame))
        if position == -math.inf:
            raise _no_frames(path)


def _first_from(decoded: Iterator[tuple[float, av.VideoFrame]], seconds: float) -> tuple[float, av.VideoFrame] | None:
    """Return the first frame at or after `seconds`, or else the last one. None if no frame is left."""
    found = None
    for found in decoded:
        if found[0] >= seconds:
            break
    return found


def _no_frames(path: Path) -> OnnxportError:
    return OnnxportError(
        f"No frame of {path} can be decoded.", "Copy it again. If a player shows it, convert it to MP4."
    )


class _Track:
    """The first video stream of an open file."""

    def __init__(self, path: Path, container: InputContainer, warn: Warn) -> None:
        self._path, self._container, self._warn = path, container, warn
        streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
        if not streams:
            holds = "only sound" if container.streams.audio else "no frames"
            raise OnnxportError(f"{path} holds {holds}, and this model takes pictures.", "Give another video.")
        if len(streams) > 1:
            warn(f"{path.name} holds {len(streams)} video streams, and only the first is used.")
        self.stream = streams[0]
        if self.stream.codec_context is None or self.stream.time_base is None:
            raise _no_frames(path)
        self.display = Display(path, self.stream.sample_aspect_ratio)
        self._time_base = self.stream.time_base
        self._origin = self.stream.start_time or 0
        self._frame_seconds = float(1 / (self.stream.guessed_rate or _USUAL_RATE))
        self._has_times = not container.format.flags & av.format.Flags.no_timestamps.value  # type: ignore[operator]

    def decode(self, near: float | None = None) -> Iterator[tuple[float, av.VideoFrame]]:
        """Yield each frame with its time, which always rises: from the start, or from the key frame `near` a time."""
        last = -math.inf
        for packet in self._container.demux(self.stream) if near is None else self._packets_near(near):
            if packet.is_corrupt:
                self._warn_of_damage()
            try:
                frames = packet.decode()
            except av.FFmpegError:
                self._warn_of_damage()
                continue
            for frame in frames:
                stated = self._seconds(frame.pts)
                last = stated if stated is not None and stated > last else max(last + self._frame_seconds, 0)
                if frame.is_corrupt:
                    self._warn_of_damage()
                else:
                    yield last, frame

    def key_frame_near(self, seconds: float, before: float) -> float | None:
        """Return the time of the key frame that a seek to `seconds` leads to, if it comes `before` that time.

        That is the last one up to `seconds` in a file with an index, and the next one in MPEG-TS.
        """
        if self._seek(seconds):
            for packet in self._container.demux(self.stream):
                time = self._seconds(packet.pts)
                if time is not None and time >= before:
                    break
                if packet.is_keyframe:
                    return time
        return None

    def length_from_the_end(self) -> float:
        """Return the time at which the last frame ends, or 0 if a seek does not find it."""
        return self._end_of(self._container.demux(self.stream)) if self._seek(_AFTER_ANY_END) else 0

    def length_from_the_start(self) -> float:
        """Return the time at which the last frame ends. It reads the whole file, and decodes nothing."""
        return self._end_of(self._container.demux(self.stream))

    def warn_if_cut_short(self, length: float) -> None:
        """Warn if the header promises more than `length` seconds."""
        if self.stream.duration:
            stated = float(self.stream.duration * self._time_base)
        else:  # Matroska states only where the whole file ends.
            stated = (self._container.duration or 0) / av.time_base - float(self._origin * self._time_base)
        if stated > length + _MAX_MISSING_SECONDS:
            self._warn(f"The frames of {self._path.name} end at {length:.1f} s of {stated:.1f} s. It may be cut short.")

    def _end_of(self, packets: Iterator["av.Packet[av.VideoStream]"]) -> float:
        end = 0.0
        for packet in packets:
            if packet.size and not packet.is_discard:
                start = self._seconds(packet.dts if packet.pts is None else packet.pts)
                duration = float((packet.duration or 0) * self._time_base) or self._frame_seconds
                end = max(end, (end if start is None else start) + duration)
        return end

    def _packets_near(self, seconds: float) -> Iterator["av.Packet[av.VideoStream]"]:
        self._seek(seconds)
        return dropwhile(lambda packet: not packet.is_keyframe, self._container.demux(self.stream))

    def _seek(self, seconds: float) -> bool:
        if not self._has_times:
            return False
        try:
            self._container.seek(self._origin + int(seconds / self._time_base), stream=self.stream)
        except av.FFmpegError:
            return False
        return True

    def _seconds(self, timestamp: int | None) -> float | None:
        if timestamp is None or not self._has_times:
            return None
        return float((timestamp - self._origin) * self._time_base)

    def _warn_of_damage(self) -> None:
        self._warn(f"{self._path.name} is damaged. Frames with errors are left out, and the next ones may be smeared.")


@contextmanager
def _open_track(path: Path, warn: Warn) -> Iterator[_Track]:
    with open_container(path) as container:
        yield _Track(path, container, warn)


def _measure(path: Path, warn: Warn) -> float:
    """Return a video's length from its packets. The header has none in a live recording, and too much in a cut one."""
    with _open_track(path, warn) as track:
        length = track.length_from_the_end()
    with _open_track(path, warn) as track:
        length = length or track.length_from_the_start()
        track.warn_if_cut_short(length)
    return length
