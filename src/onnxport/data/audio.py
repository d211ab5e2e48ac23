"""Recordings as samples."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.errors import OnnxportError
from onnxport.core.running import Sample, Tensors
from onnxport.data.reader import Entry, Reader, required_array
from onnxport.formats.files import require_content
from onnxport.processing import Array

_BLOCK = 1 << 16
_LOWEST_RATE = 1000
_SHORTEST_SECONDS = 0.05


class AudioReader(Reader):
    suffixes = (".wav", ".flac", ".ogg")

    def read(self, entry: Entry) -> Iterator[Sample]:
        (port,), (path,) = self.ports, entry.files
        assert port.sample_rate
        yield Sample(entry.name, {port.key: read_audio(path, port.sample_rate)}, file=path)

    def from_arrays(self, given: Any) -> Tensors:
        audio = required_array(given, "mono audio, as floats with one axis", ndim=1, kinds="f")
        return {self.ports[0].key: audio.astype(np.float32)}


def read_audio(path: Path, rate: int) -> Array:
    """Mono float32 at `rate`, where full scale is 1."""
    import soundfile
    import soxr

    require_content(path, "a recording")
    blocks = []
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            # In blocks, because a damaged header can claim any length.
            while len(block := file.read(_BLOCK, "float32", always_2d=True)):
                blocks.append(block.mean(axis=1, dtype=np.float64).astype(np.float32))
            own_rate = file.samplerate
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise OnnxportError(f"{path} cannot be read as audio: {cause}.", "Give a WAV, FLAC or Ogg file.") from None
    if own_rate < _LOWEST_RATE:
        raise OnnxportError(f"{path} has a sample rate of {own_rate} Hz.", "Give a recording of speech.")
    if sum(map(len, blocks)) < _SHORTEST_SECONDS * own_rate:
        raise OnnxportError(f"{path} holds less than {_SHORTEST_SECONDS} s of audio.", "Give a longer recording.")
    audio = np.concatenate(blocks)
    if not np.isfinite(audio).all():
        raise OnnxportError(f"{path} holds samples that are not finite.", "Give another recording.")
    return audio if own_rate == rate else np.asarray(soxr.resample(audio, own_rate, rate))
