"""Writing a bundle in one number format, and running it in real sherpa-onnx.

sherpa-onnx ends its process on a bad model, so it runs in a worker.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.manifest import TRANSCRIPTS
from onnxport.core.messages import install_extra
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Requirement, Run, Runner
from onnxport.core.target import Artifacts
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.speech import AUDIO, NemoDetails, Speech, TimedOutputs, Word
from onnxport.formats.speech_whisper import Whisper, WhisperDetails
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.processing.base import optional
from onnxport.runners.worker import Worker
from onnxport.targets.sherpa.family import Family, Hypothesis, file_of, weights_file, write_graphs
from onnxport.targets.sherpa.nemo import NemoFamily
from onnxport.targets.sherpa.whisper import WhisperFamily

_SCRIPT = Path(__file__).with_name("sherpa_script.py")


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
    """Write the graphs and the vocabulary into `folder`. The graphs must be in `precision` already."""
    details = Details.of(model)
    family = details.family
    weight_files = write_graphs(model, folder, precision)
    family.write_tokens(model, folder)
    program = model.measured().renamed(lambda graph: file_of(graph, precision))
    constructor, oldest = family.constructor(precision), family.min_version()
    arguments = ", ".join(f"{k}={json.dumps(value)}" for k, value in (constructor.files | constructor.settings).items())
    advice = [
        f"Load it with:\n  sherpa_onnx.{constructor.name}({arguments})",
        f"Use sherpa-onnx {oldest.version} or newer. {oldest.otherwise}",
        *(f"Keep {path.name} beside the .onnx files: it holds weights." for path in weight_files),
        *family.advice(model),
    ]
    candidates = family.candidates(folder, precision, job.scratch) if job.verifies else []
    versions = {}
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
        details=details.model_copy(update={"least_version": oldest.version}),
        versions=versions,
        advice=advice,
    )


def installed_version() -> str | None:
    try:
        return version("sherpa-onnx")
    except PackageNotFoundError:
        return None


def why_it_cannot_run(family: Family) -> str | None:
    """Say that sherpa-onnx is missing or too old, or return None. Installing the extra mends either cause."""
    installed, oldest = installed_version(), family.min_version()
    if installed is None:
        return "sherpa-onnx is not installed."
    if _numbers(installed) < _numbers(oldest.version):
        return (
            f"sherpa-onnx {installed} is installed, and this model needs {oldest.version} or newer. {oldest.otherwise}"
        )
    return None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def transcript_candidate(folder: Path, family: Family, precision: Precision, job: Job) -> Candidate:
    """Return the bundle in real sherpa-onnx, from audio to text."""
    constructor, runtime = family.constructor(precision), f"sherpa-onnx {installed_version()}"

    @contextmanager
    def open_recognizer() -> Iterator[Run]:
        if cause := why_it_cannot_run(family):
            raise OnnxportError(f"{folder} cannot run here. {cause}", f"Run: {install_extra('sherpa')}")
        paths = {key: str((folder / file).absolute()) for key, file in constructor.files.items()}
        with Worker(runtime, _SCRIPT, Path(mkdtemp(dir=job.scratch)).absolute(), "sherpa-onnx.log") as worker:

            def decode(audio: Array) -> Hypothesis:
                hypothesis = Hypothesis(
                    **worker.call("transcribe", audio=audio, rate=family.recognizer.inputs[0].sample_rate)
                )
                # When Whisper's graphs raise an error, sherpa-onnx only prints it, and gives an empty text.
                if not hypothesis.tokens and (caught := re.search(r"Caught exception:\s+(.+)", worker.output())):
                    raise RunError(f"It cannot run the graphs: {caught[1][-400:]}", log=worker.log)
                return hypothesis

            worker.call(
                "load",
                constructor=constructor.name,
                arguments=paths | constructor.settings,
                has_weight_files=any((folder / weights_file(file)).exists() for file in constructor.files.values()),
            )
            yield lambda values: _transcribe(family, values[AUDIO], decode)

    return Candidate(
        file_of(family.graphs[0], precision),
        Runner(runtime, open_recognizer),
        precision,
        part=TRANSCRIPTS,
        interface=family.recognizer,
        requirement=Requirement.MEETS_THRESHOLD,
        note=family.why_words_differ if precision is Precision.FP32 else "",
    )


def _transcribe(family: Family, audio: Array, decode: Callable[[Array], Hypothesis]) -> TimedOutputs:
    tokens: list[Word] = []

    def decode_with_times(fed: Array) -> Hypothesis:
        hypothesis = decode(fed)
        tokens.extend(family.timed_tokens(hypothesis))
        return hypothesis

    return TimedOutputs(family.transcribe(audio, decode_with_times), tokens)
