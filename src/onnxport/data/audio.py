"""Recordings as samples. A long one is cut at its pauses, as attention needs memory for the square of its length."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.running import Sample
from onnxport.data.reader import Entry, Reader, required_array
from onnxport.data.video import AAC_SUFFIXES, VIDEO_SUFFIXES, needs_video_library, require_video_library
from onnxport.errors import OnnxportError
from onnxport.formats.files import require_content
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Input

LONGEST_SECONDS = 29
"""sherpa-onnx drops what comes after 29.5 s of Whisper's input."""
_EARLIEST_CUT, _LATEST_CUT = 14, 24
"""Seconds. After a later cut, the last piece is often nothing but the silence at the end."""
_FRAMES_A_SECOND, _PAUSE_FRAMES = 100, 41


def cut_at_pauses(blocks: Iterable[Array], rate: int) -> Iterator[Array]:
    """Yield pieces of `LONGEST_SECONDS` at most, from blocks of any size. A short recording stays whole."""
    waiting = np.zeros(0, np.float32)
    for block in blocks:
        waiting = np.concatenate([waiting, block]) if len(waiting) else block
        while len(waiting) > LONGEST_SECONDS * rate:
            cut = quietest_place(waiting, rate, _EARLIEST_CUT * rate, _LATEST_CUT * rate)
            yield waiting[:cut]
            waiting = waiting[cut:]
    yield waiting


def join_texts(texts: Iterable[str]) -> str:
    """Join the transcripts of a recording's pieces, leaving out the empty ones."""
    return " ".join(filter(None, texts))


def quietest_place(audio: Array, rate: int, start: int, end: int) -> int:
    """Return the position of the quietest pause between `start` and `end`, all counted in audio samples.

    The window is wide enough to tell a pause from the closure of a p or a t, and is heaviest where the cut falls.
    """
    hop = rate // _FRAMES_A_SECOND
    count = (end - start) // hop
    loudness = audio[start : start + count * hop].reshape(count, hop).std(axis=1)
    frame = int(np.convolve(loudness, np.hanning(_PAUSE_FRAMES), "valid").argmin()) + _PAUSE_FRAMES // 2
    return start + frame * hop


def bursts_of_noise(seconds: int, rate: int) -> Array:
    """Generate audio that reaches a recogniser, which steady noise would not."""
    is_loud = np.arange(seconds * rate) * 4 // rate % 2 == 1
    return np.random.default_rng(0).normal(0, np.where(is_loud, 0.05, 0.005)).astype(np.float32)


RECORDING_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", *AAC_SUFFIXES)
_BLOCK = 1 << 16
_MIN_SAMPLE_RATE = 1000
_CANCELLED = 0.1
_MIN_SECONDS = 0.05


class AudioReader(Reader):
    """Reads recordings. One that is longer than `LONGEST_SECONDS` stays in its file until it is needed."""

    suffixes = (*RECORDING_SUFFIXES, *VIDEO_SUFFIXES)
    min_seconds = _MIN_SECONDS

    def entries(self, paths: Sequence[Path]) -> list[Entry]:
        entries = super().entries(paths)
        require_video_library(file for entry in entries for file in entry.files)
        return entries

    def read(self, entry: Entry) -> Iterator[Sample]:
        (port,) = self.ports
        (path,) = entry.files
        assert port.sample_rate
        rate = port.sample_rate
        blocks = []
        for block in audio_blocks(path, rate, self.min_seconds):
            blocks.append(block)
            if sum(map(len, blocks)) > LONGEST_SECONDS * rate:
                yield Sample(entry.name, lambda: {port.key: read_audio(path, rate)}, file=path)
                return
        yield Sample(entry.name, {port.key: np.concatenate(blocks)}, file=path)

    def from_arrays(self, given: Any) -> Tensors:
        audio = required_array(given, "mono audio, as floats with one axis", ndim=1, kinds="f")
        return {self.ports[0].key: audio.astype(np.float32)}

    def pieces(self, sample: Sample) -> list[Sample]:
        pieces = list(pieces_of(sample, self.ports[0]))
        if len(pieces) == 1:
            return [sample]
        return [replace(piece, name=f"{sample.name}[{index}]") for index, piece in enumerate(pieces)]


def pieces_of(sample: Sample, port: Input) -> Iterator[Sample]:
    """Cut a recording at its pauses. A long file is never in memory as a whole."""
    assert port.sample_rate
    pieces = cut_at_pauses(blocks_of(sample, port), port.sample_rate)
    return (Sample(sample.name, {port.key: piece}) for piece in pieces)


def blocks_of(sample: Sample, port: Input) -> Iterable[Array]:
    """Return the audio of a sample in blocks. Those of a long one come from its file."""
    assert port.sample_rate
    long_file = sample.file if callable(sample.content) else None
    return audio_blocks(long_file, port.sample_rate) if long_file else [sample.values[port.key]]


def read_audio(path: Path, rate: int) -> Array:
    """Read a whole recording as mono float32 at `rate`."""
    return np.concatenate(list(audio_blocks(path, rate)))


def audio_blocks(path: Path, rate: int, min_seconds: float = _MIN_SECONDS) -> Iterator[Array]:
    """Read a recording or a video's sound block by block, as mono float32 at `rate`, where full scale is 1."""
    import soxr

    length = 0
    with _open_video_sound(path) if needs_video_library(path) else _open_recording(path) as (own_rate, blocks):
        if own_rate < _MIN_SAMPLE_RATE:
            raise OnnxportError(f"{path} has a sample rate of {own_rate} Hz.", "Give a recording of speech.")
        resampler = soxr.ResampleStream(own_rate, rate, 1) if own_rate != rate else None
        for channels in blocks:
            length += len(channels)
            block = _mono(channels)
            if not np.isfinite(block).all():
                raise OnnxportError(f"{path} holds samples that are not finite.", "Give another recording.")
            yield resampler.resample_chunk(block) if resampler else block
    if length < min_seconds * own_rate:
        raise OnnxportError(f"{path} holds less than {min_seconds} s of audio.", "Give a longer recording.")
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _mono(channels: Array) -> Array:
    """Return the mean of the channels. Where they cancel, as with a reversed wire, return the first."""
    mean: Array = channels.mean(axis=1, dtype=np.float64)
    first: Array = channels[:, 0]
    cancels = channels.shape[1] > 1 and np.abs(mean).sum() < _CANCELLED * np.abs(first).sum(dtype=np.float64)
    return (first if cancels else mean).astype(np.float32)


@contextmanager
def _open_recording(path: Path) -> Iterator[tuple[int, Iterator[Array]]]:
    """Give a recording's sample rate, and its blocks as float32 [samples, channels]."""
    import soundfile

    def blocks(file: soundfile.SoundFile) -> Iterator[Array]:
        # Not up to the length in the header, because a damaged one can claim any.
        while len(block := file.read(_BLOCK, "float32", always_2d=True)):
            yield block

    require_content(path, "a recording")
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            yield file.samplerate, blocks(file)
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise OnnxportError(
            f"{path} cannot be read as audio: {cause}.", "Give a WAV, FLAC, Ogg, MP3 or M4A file."
        ) from None


def _open_video_sound(path: Path) -> AbstractContextManager[tuple[int, Iterator[Array]]]:
    require_video_library([path])
    from onnxport.data.video.sound import open_sound

    return open_sound(path, _BLOCK)
