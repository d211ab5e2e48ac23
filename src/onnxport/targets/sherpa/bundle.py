"""Writing a bundle in one number format, and the ways to run it."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from onnxport.core.install import install_extra
from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.options import Precision
from onnxport.core.running import Candidate
from onnxport.core.target import Artifacts
from onnxport.errors import OnnxportError
from onnxport.formats.speech import Speech, speech_model
from onnxport.formats.speech_whisper import Whisper, WhisperModel
from onnxport.program.ports import Interface, optional
from onnxport.targets.sherpa.family import Family
from onnxport.targets.sherpa.files import file_of, write_graphs
from onnxport.targets.sherpa.nemo import NemoFamily
from onnxport.targets.sherpa.recognizer import installed_version, transcript_candidate, why_it_cannot_run
from onnxport.targets.sherpa.whisper import WhisperFamily


class Details(BaseModel):
    speech: Speech | None = optional()
    whisper: Whisper | None = optional()
    least_version: str | None = optional()
    """Of sherpa-onnx."""

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(whisper=model.whisper) if isinstance(model, WhisperModel) else cls(speech=speech_model(model).speech)

    @property
    def family(self) -> Family:
        if self.whisper:
            return WhisperFamily(self.whisper)
        if self.speech:
            return NemoFamily(self.speech)
        raise OnnxportError("The manifest has no valid target.speech.", "Restore it, or export again.")


def write_bundle(model: Model, job: Job, folder: Path, precision: Precision = "fp32") -> Artifacts:
    details = Details.of(model)
    family, ports = details.family, model.interface()
    weight_files = write_graphs(model, folder, precision)
    family.write_tokens(model, folder)
    interfaces = {
        file_of(graph, precision): Interface(
            inputs=[port for port in ports.inputs if port.graph == graph],
            outputs=[port for port in ports.outputs if port.graph == graph],
        )
        for graph in family.graphs
    }
    constructor, least = family.constructor(precision), family.least_version()
    arguments = ", ".join(f"{k}={json.dumps(value)}" for k, value in (constructor.files | constructor.settings).items())
    advice = [
        f"Load it with:\n  sherpa_onnx.{constructor.name}({arguments})",
        f"Use sherpa-onnx {least.version} or newer. {least.otherwise}",
        *(f"Keep {path.name} in the same folder: it holds weights." for path in weight_files),
        *family.advice(model),
    ]
    candidates, versions = family.candidates(folder, precision, job.scratch) if job.options.verify else [], {}
    if candidates and (cause := why_it_cannot_run(family)):
        job.warn(f"{cause} So it did not load the bundle. Run: {install_extra('sherpa')}")
    elif candidates:
        candidates.append(transcript_candidate(folder, family, precision, job))
        versions["sherpa-onnx"] = str(installed_version())
    main = file_of(family.graphs[0], precision)
    return Artifacts(
        main,
        interfaces.pop(main),
        candidates,
        other_parts=interfaces,
        details=details.model_copy(update={"least_version": least.version}),
        versions=versions,
        advice=advice,
        weight_files=[path.name for path in weight_files],
    )


def reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    family, precision = manifest.target.details(Details).family, manifest.target.precision
    candidates = family.candidates(folder, precision, job.scratch)
    if installed_version():
        return [*candidates, transcript_candidate(folder, family, precision, job)]
    job.warn(f"sherpa-onnx is not installed, so it did not load the bundle. Run: {install_extra('sherpa')}")
    return candidates
