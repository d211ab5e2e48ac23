"""Recordings for a model that takes them chunk by chunk. They stay whole, since its state runs through them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.job import Job
from onnxport.core.running import Sample
from onnxport.data.audio import RECORDING_SUFFIXES, AudioReader
from onnxport.data.listing import sample_files
from onnxport.errors import OnnxportError
from onnxport.processing import Array, Tensors
from onnxport.program.ports import shape_text

_SECONDS = 3
_LEVELS = {"loud": 0.3, "quiet": 0.03}


class StreamReader(AudioReader):
    min_seconds = 0.001

    def from_arrays(self, given: Any) -> Tensors:
        audio = np.asarray(given)  # It may be empty: a live stream may have nothing new.
        if audio.ndim != 1 or audio.dtype.kind != "f":
            raise OnnxportError(
                f"The input is {audio.dtype} {shape_text(audio.shape)}, and audio is floats with one axis.",
                "Divide 16-bit samples by 32768, and take the mean of the channels. Only `run` takes a path.",
            )
        if not np.isfinite(audio).all():
            raise OnnxportError("The audio holds samples that are not finite.", "Replace them with zeros.")
        return {self.ports[0].key: audio.astype(np.float32)}

    def pieces(self, sample: Sample) -> list[Sample]:
        return [sample]

    def samples(self) -> list[Sample]:
        (port,) = self.ports
        assert port.sample_rate
        if not self.job.data.samples:
            random = np.random.default_rng(0)
            sounds = {name: level * _vowels(port.sample_rate, random) for name, level in _LEVELS.items()}
            return [Sample(f"generated: {name} vowels", {port.key: each}, True) for name, each in sounds.items()]
        samples = self.given()
        if len(samples) == 1:  # One answer cannot show that the output follows the input.
            audio = samples[0].values[port.key]
            later = audio[len(audio) // 3 :][: _SECONDS * port.sample_rate] / 2
            samples.append(Sample(f"{samples[0].name}, variation 1", {port.key: later}, generated=True))
        return samples


def has_recordings(paths: Sequence[Path], job: Job) -> bool:
    """Whether these files, folders and lists hold recordings, and no arrays."""
    key = tuple(paths)
    if key not in job.are_recordings:
        job.are_recordings[key] = _lists_only_recordings(paths, job)
    return job.are_recordings[key]


def _lists_only_recordings(paths: Sequence[Path], job: Job) -> bool:
    with suppress(OnnxportError):
        files = sample_files(paths, (*RECORDING_SUFFIXES, ".npy", ".npz"), job.unrecorded())
        return bool(files) and all(file.suffix.lower() in RECORDING_SUFFIXES for line in files for file in line)
    return False


def _vowels(rate: int, random: np.random.Generator) -> Array:
    """Return syllables with a gliding pitch and two formants, then a pause, over faint noise."""
    time = np.arange(_SECONDS * rate) / rate
    pitch = random.uniform(110, 190) * (1 + 0.15 * np.sin(2 * np.pi * 0.9 * time))
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    formants = [centre * (1 + 0.35 * np.sin(2 * np.pi * speed * time)) for centre, speed in ((550, 2.3), (1500, 1.7))]
    voice = np.zeros(len(time))
    for harmonic in range(1, int(min(rate / 2, 4000) / pitch.max())):
        voice += sum(1 / (1 + ((harmonic * pitch - each) / 90) ** 2) for each in formants) * np.sin(harmonic * phase)
    syllables = np.abs(np.sin(2 * np.pi * 2 * time)) * (time < 2)
    return np.asarray(voice * syllables / 2 + random.normal(0, 0.01, len(time)), np.float32)
