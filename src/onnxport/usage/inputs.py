"""Files and arrays as the values that a bundle's host steps start from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.errors import OnnxportError
from onnxport.core.images import as_image, image_layout
from onnxport.core.interface import Input, shape_text
from onnxport.core.manifest import Manifest
from onnxport.core.route import Job
from onnxport.core.running import Sample
from onnxport.core.speech import SPEECH
from onnxport.core.steps import Array, Layout, Resize, apply_steps
from onnxport.formats.samples.audio import AUDIO_SUFFIXES, audio_samples
from onnxport.formats.samples.dense import SUFFIXES, read_samples
from onnxport.formats.samples.listing import sample_files
from onnxport.formats.samples.points import POINT_SUFFIXES, POINTS, given_samples, voxelize_step

_AUDIO = "audio"


def before_steps(port: Input) -> Input:
    """Samples are fitted to the source's side of the host steps, which a tensor's own steps would obscure."""
    if port.kind == "tensor" and port.preprocess == [Layout(layout="NCHW")] and port.shape:
        return port.model_copy(update={"shape": [port.shape[i] for i in (0, 2, 3, 1)], "layout": "NHWC"})
    return port


class Reader:
    """`keep_size` leaves pictures as large as they are, for a caller that draws on them."""

    def __init__(self, manifest: Manifest, ports: Sequence[Input], job: Job, *, keep_size: bool = False) -> None:
        self._job, self._ports = job, [before_steps(port) for port in ports]
        self._voxelize = voxelize_step(ports)
        self._rate: int | None = getattr(manifest.target, SPEECH, {}).get("sample_rate")
        self._suffixes = AUDIO_SUFFIXES if self._rate else POINT_SUFFIXES if self._voxelize else SUFFIXES
        for index, port in enumerate(self._ports if keep_size else ()):
            steps = [step for step in port.preprocess if not isinstance(step, Resize)]
            self._ports[index] = port.model_copy(update={"preprocess": steps})

    def files(self, path: Path) -> Iterator[Sample]:
        """What a file, a folder or a list file holds, read as `--samples` reads it."""
        if not path.exists():
            raise OnnxportError(f"{path} does not exist.", "Check the path.")
        entries = sample_files(self._job_for(path), self._suffixes)
        if any(len(files) > 1 for files in entries):
            yield from self._read(self._job_for(path))
            return
        # One at a time, as a folder can be larger than memory. Either file of a pair of tensor files names both.
        for file in (files[0] for files in entries):
            if file.suffix != ".coors" or (file.with_suffix(".voxels"),) not in entries:
                yield from self._read(self._job_for(file))

    def listed(self, paths: Sequence[Path]) -> list[Path]:
        """The files that an export records for these samples."""
        job = self._job_for(*paths)
        if self._voxelize:
            self._read(job)  # Only reading finds the other file of a pair.
        else:
            sample_files(job, self._suffixes)
        return job.sample_files

    def _job_for(self, *paths: Path) -> Job:
        return replace(self._job, options=self._job.options.model_copy(update={"samples": [*paths]}), sample_files=[])

    def _read(self, job: Job) -> list[Sample]:
        if self._rate:
            return audio_samples(job, self._rate)
        return given_samples(self._voxelize, job) if self._voxelize else read_samples(self._ports, job)

    def arrays(self, given: Any) -> Sample:
        if self._rate:
            audio = _required(given, "mono audio, as floats with one axis", ndim=1, kinds="f")
            return Sample("the array", {_AUDIO: audio.astype(np.float32)})
        if self._voxelize:
            columns = max(self._voxelize.channels, 3)
            cloud = _required(given, f"a cloud of [points, {columns}]", ndim=2, columns=columns)
            return Sample("the array", {POINTS: cloud})
        keys = [port.key for port in self._ports]
        values = given if isinstance(given, Mapping) else {keys[0]: given}
        if set(values) != set(keys):
            raise OnnxportError(f"The model takes {', '.join(keys)}.", "Give a dict with one array under each name.")
        return Sample("the array", {port.key: _dense(np.asarray(values[port.key]), port) for port in self._ports})


def _required(given: Any, what: str, *, ndim: int, kinds: str = "fiu", columns: int = 1) -> Array:
    array = np.asarray(given)
    if array.ndim != ndim or array.dtype.kind not in kinds or not array.size or array.shape[-1] < columns:
        raise OnnxportError(f"The input is {array.dtype} {shape_text(array.shape)}.", f"Give a path, or {what}.")
    return array


def _dense(array: Array, port: Input) -> Array:
    is_picture = array.dtype == np.uint8 and array.shape[2:] == (3,) and image_layout(port)
    if port.kind == "image" or is_picture:
        batch = array[None] if array.ndim == 3 else array
        if batch.shape[3:] != (3,) or batch.dtype != np.uint8 or not batch.size:
            raise OnnxportError(
                f"The input is {array.dtype} {shape_text(array.shape)}, and {port.key!r} takes a picture.",
                "Give a path, or RGB pixels as uint8 [height, width, 3]. The host steps normalise them.",
            )
        return batch if port.kind == "image" else apply_steps(as_image(port).preprocess, batch)
    if port.dtype and not np.can_cast(array.dtype, port.dtype, "same_kind"):
        raise OnnxportError(f"The input is {array.dtype}, and {port.key!r} takes {port.dtype}.", "Convert it.")
    array = array.astype(port.dtype or array.dtype, copy=False)
    return array[None] if port.shape and array.ndim == len(port.shape) - 1 else array
