"""Recordings as samples."""

from pathlib import Path

import numpy as np

from onnxport.core.errors import OnnxportError
from onnxport.core.route import Job
from onnxport.core.running import Sample
from onnxport.core.steps import Array
from onnxport.formats.files import require_content
from onnxport.formats.samples.listing import sample_files

AUDIO_SUFFIXES = (".wav", ".flac")
_BLOCK = 1 << 16
_LOWEST_RATE = 1000
_SHORTEST_SECONDS = 0.05


def audio_samples(job: Job, rate: int) -> list[Sample]:
    """Each recording that `--samples` names, under the key `audio`."""
    paths = [path for files in sample_files(job, AUDIO_SUFFIXES) for path in files]
    return [Sample(path.name, {"audio": read_audio(path, rate)}) for path in paths]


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
        raise OnnxportError(f"{path} cannot be read as audio: {cause}.", "Give a WAV or FLAC file.") from None
    if own_rate < _LOWEST_RATE:
        raise OnnxportError(f"{path} has a sample rate of {own_rate} Hz.", "Give a recording of speech.")
    if sum(map(len, blocks)) < _SHORTEST_SECONDS * own_rate:
        raise OnnxportError(f"{path} holds less than {_SHORTEST_SECONDS} s of audio.", "Give a longer recording.")
    audio = np.concatenate(blocks)
    if not np.isfinite(audio).all():
        raise OnnxportError(f"{path} holds samples that are not finite.", "Give another recording.")
    return audio if own_rate == rate else np.asarray(soxr.resample(audio, own_rate, rate))
