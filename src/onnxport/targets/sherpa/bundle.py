"""Writing a bundle in one number format, and the ways to run it."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.messages import install_extra
from onnxport.core.model import Model
from onnxport.core.running import Candidate
from onnxport.core.target import Artifacts
from onnxport.errors import OnnxportError
from onnxport.formats.speech import NemoDetails, Speech
from onnxport.formats.speech_whisper import Whisper, WhisperDetails
from onnxport.precision import Precision
from onnxport.processing.base import optional
from onnxport.targets.sherpa.family import Family
from onnxport.targets.sherpa.files import file_of, write_graphs
from onnxport.targets.sherpa.nemo import NemoFamily
from onnxport.targets.sherpa.recognizer import installed_version, transcript_candidate, why_it_cannot_run
from onnxport.targets.sherpa.whisper import WhisperFamily


class Details(BaseModel):
    speech: Speech | None = optional()
    whisper: Whisper | None = optional()
    least_version: str | None = optional()
    """The oldest sherpa-onnx that loads this bundle and decodes it rightly."""

    @classmethod
    def of(cls, model: Model) -> Self:
        if isinstance(model.details, WhisperDetails):
            return cls(whisper=model.details.whisper)
        return cls(speech=model.details_as(NemoDetails).speech)

    @property
    def family(self) -> Family:
        if self.whisper:
            return WhisperFamily(self.whisper)
        if self.speech:
            return NemoFamily(self.speech)
        raise OnnxportError("The manifest has no valid target.speech.", "Restore it, or export again.")


def write_bundle(model: Model, job: Job, folder: Path, precision: Precision = Precision.FP32) -> Artifacts:
    details = Details.of(model)
    family = details.family
    weight_files = write_graphs(model, folder, precision)
    family.write_tokens(model, folder)
    program = model.measured().renamed(lambda graph: file_of(graph, precision))
    constructor, least = family.constructor(precision), family.least_version()
    arguments = ", ".join(f"{k}={json.dumps(value)}" for k, value in (constructor.files | constructor.settings).items())
    advice = [
        f"Load it with:\n  sherpa_onnx.{constructor.name}({arguments})",
        f"Use sherpa-onnx {least.version} or newer. {least.otherwise}",
        *(f"Keep {path.name} in the same folder: it holds weights." for path in weight_files),
        *family.advice(model),
    ]
    candidates, versions = family.candidates(folder, precision, job.scratch) if job.verifies else [], {}
    if candidates and (cause := why_it_cannot_run(family)):
        job.warn(f"{cause} So it did not load the bundle. Run: {install_extra('sherpa')}")
    elif candidates:
        candidates.append(transcript_candidate(folder, family, precision, job))
        versions["sherpa-onnx"] = str(installed_version())
    return Artifacts(
        program,
        program.order[0],
        [*program.networks, *(path.name for path in weight_files)],
        candidates,
        details=details.model_copy(update={"least_version": least.version}),
        versions=versions,
        advice=advice,
    )


def load_bundle(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    family, precision = manifest.target.details(Details).family, manifest.target.precision
    candidates = family.candidates(folder, precision, job.scratch)
    if installed_version():
        return [*candidates, transcript_candidate(folder, family, precision, job)]
    job.warn(f"sherpa-onnx is not installed, so it did not load the bundle. Run: {install_extra('sherpa')}")
    return candidates
