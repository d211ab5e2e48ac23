"""The bundle in real sherpa-onnx. That ends its process on a bad model, so it runs in a worker."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from onnxport.core.job import Job
from onnxport.core.manifest import TRANSCRIPTS
from onnxport.core.messages import install_extra
from onnxport.core.running import Candidate, Requirement, Run, Runner
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.speech import AUDIO, TEXT
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.runners.worker import Worker
from onnxport.targets.sherpa.family import Family, Hypothesis
from onnxport.targets.sherpa.files import file_of

_SCRIPT = Path(__file__).with_name("sherpa_script.py")


def installed_version() -> str | None:
    try:
        return version("sherpa-onnx")
    except PackageNotFoundError:
        return None


def why_it_cannot_run(family: Family) -> str | None:
    """Installing the extra mends either cause."""
    installed, least = installed_version(), family.least_version()
    if installed is None:
        return "sherpa-onnx is not installed."
    if _numbers(installed) < _numbers(least.version):
        return f"sherpa-onnx {installed} is installed, and this model needs {least.version} or newer. {least.otherwise}"
    return None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def transcript_candidate(folder: Path, family: Family, precision: Precision, job: Job) -> Candidate:
    constructor, runtime = family.constructor(precision), f"sherpa-onnx {installed_version()}"

    @contextmanager
    def open_recognizer() -> Iterator[Run]:
        if cause := why_it_cannot_run(family):
            raise OnnxportError(f"{folder} cannot run here. {cause}", f"Run: {install_extra('sherpa')}")
        paths = {key: str((folder / file).absolute()) for key, file in constructor.files.items()}
        with Worker(runtime, _SCRIPT, Path(mkdtemp(dir=job.scratch)).absolute(), "sherpa-onnx.log") as worker:

            def decode(audio: Array) -> Hypothesis:
                heard = Hypothesis(
                    **worker.call("transcribe", audio=audio, rate=family.recognizer.inputs[0].sample_rate)
                )
                # When Whisper's graphs raise an error, sherpa-onnx only prints it, and gives an empty text.
                if not heard.tokens and (caught := re.search(r"Caught exception:\s+(.+)", worker.output())):
                    raise RunError(f"It cannot run the graphs: {caught[1][-400:]}", log=worker.log)
                return heard

            worker.call("load", constructor=constructor.name, arguments=paths | constructor.settings)
            yield lambda values: {TEXT: np.array(family.transcribe(values[AUDIO], decode))}

    return Candidate(
        file_of(family.graphs[0], precision),
        Runner(runtime, open_recognizer),
        precision,
        part=TRANSCRIPTS,
        interface=family.recognizer,
        requirement=Requirement.MEETS_THRESHOLD,
        note=family.why_words_differ if precision is Precision.FP32 else "",
    )
