"""What `onnxport.load` returns."""

import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from onnxport.core.errors import OnnxportError
from onnxport.core.options import Options
from onnxport.core.route import temporary_job
from onnxport.core.running import Sample, Tensors
from onnxport.core.speech import TRANSCRIPTS
from onnxport.core.steps import Array
from onnxport.formats.bundle import changed_files
from onnxport.usage.inputs import Reader
from onnxport.usage.opening import end_to_end, open_manifest, with_postprocess
from onnxport.usage.pictures import birds_eye, overlay
from onnxport.usage.segmentation import Segmenter


@dataclass(frozen=True)
class Result:
    """What a bundle made of one input. The parts that its task does not have are None."""

    name: str
    outputs: Tensors = field(default_factory=dict)
    """Under the source's names, after the host steps."""
    text: str | None = None
    mask: Array | None = None
    """A label for each pixel of the picture that was given."""
    picture: Array | None = None
    """RGB pixels: the mask over the picture, or the bird's-eye map."""


class Bundle:
    """A bundle in the runtime of this machine. It stays loaded until it is closed or dropped."""

    def __init__(self, folder: Path) -> None:
        self.path, self.manifest = folder, open_manifest(folder)
        with ExitStack() as stack:
            job = stack.enter_context(temporary_job(self.manifest.target.name, Options()))
            if changed := changed_files(folder, self.manifest):
                job.warn(f"Changed since the export, so not verified: {', '.join(changed)}.")
            if self.manifest.verdict != "passed":
                job.warn(f"The export's verdict was {self.manifest.verdict}. {self.manifest.reason or ''}".strip())
            candidate = end_to_end(folder, with_postprocess(self.manifest, lambda port: port.score_steps), job)
            self._run = stack.enter_context(candidate.runner.open())
            self._close = weakref.finalize(self, stack.pop_all().close)
        self.file, self.runtime, self.warnings = candidate.file, candidate.runner.runtime, job.warnings
        self._speaks = candidate.subject == TRANSCRIPTS
        self._interface = self.manifest.interface_of(candidate.file)
        self._segmenter = Segmenter.of(self._interface)
        self._reader = Reader(self.manifest, self._interface.inputs, job, keep_size=bool(self._segmenter))

    def run(self, given: Any) -> Result:
        """One input: a file, an array, or a dict with an array for each of the model's inputs."""
        if not isinstance(given, str | os.PathLike):
            return self._result(self._reader.arrays(given))
        first, *others = self._reader.files(Path(given))
        if others:
            raise OnnxportError(f"{given} holds {1 + len(others)} inputs.", "Use run_all, which gives each result.")
        return self._result(first)

    def run_all(self, *paths: str | os.PathLike[str]) -> Iterator[Result]:
        """Each input in these files, folders and list files."""
        for path in paths:
            yield from map(self._result, self._reader.files(Path(path)))

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _result(self, sample: Sample) -> Result:
        if not self._close.alive:
            raise OnnxportError(f"The bundle {self.path} is closed.", "Load it again.")
        if self._segmenter:
            output, (picture, *others) = self._segmenter.output, sample.values[self._segmenter.image.key]
            if any((other != picture).any() for other in others):
                raise OnnxportError(f"{sample.name} holds {1 + len(others)} pictures.", "Give them one at a time.")
            answer, mask = self._segmenter(self._run, picture)
            return Result(sample.name, {output.key: answer}, mask=mask, picture=overlay(picture, mask, output.palette))
        outputs = self._run(sample.values)
        if self._speaks:
            return Result(sample.name, text=str(outputs["text"].item()))
        maps = [value for value in outputs.values() if value.ndim >= 4 and self._interface.inputs[0].kind == "points"]
        return Result(sample.name, outputs, picture=birds_eye(maps[0]) if maps else None)
