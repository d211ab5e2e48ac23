"""The bundle in real sherpa-onnx. That ends its process on a bad model, so it runs in a worker."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from onnxport.core.job import Job
from onnxport.core.options import Precision
from onnxport.core.running import TRANSCRIPTS, Candidate, Run, Runner, Tensors
from onnxport.formats.speech import Speech
from onnxport.runtimes.worker import Worker
from onnxport.targets.sherpa.files import TOKENS, file_of

INSTALL = "pip install 'onnxport[sherpa]'"
_SCRIPT = Path(__file__).with_name("sherpa_script.py")
_OWN_FEATURES = "sherpa-onnx computes other features than NeMo, so a correct bundle can hear a word differently."


def installed_version() -> str | None:
    try:
        return version("sherpa-onnx")
    except PackageNotFoundError:
        return None


def constructor(speech: Speech, precision: Precision) -> tuple[str, dict[str, str], dict[str, object]]:
    """Its name, its files and its other arguments. The advice and the check share them."""
    recognizer = "OnlineRecognizer" if speech.streaming else "OfflineRecognizer"
    files = {"model" if graph == "ctc" else graph: file_of(graph, precision) for graph in speech.graphs}
    files["tokens"] = TOKENS
    settings: dict[str, object] = {"feature_dim": speech.features}
    if speech.head == "ctc":
        return f"{recognizer}.from_nemo_ctc", files, settings
    # The online recogniser tells a NeMo model by its decoder, and knows no such model type.
    return (
        f"{recognizer}.from_transducer",
        files,
        settings | {"model_type": "" if speech.streaming else "nemo_transducer"},
    )


def silence(speech: Speech) -> tuple[int, int]:
    """Samples to put before and after a stream.

    sherpa-onnx takes the start of the first window for the past, and drops what does not fill the last one.
    """
    if not speech.streaming:
        return 0, 0
    hop = round(speech.sample_rate * speech.front_end["window_stride"])
    return speech.streaming.past * hop, (speech.streaming.window - speech.streaming.past) * hop


def loading_call(speech: Speech, precision: Precision) -> str:
    name, files, settings = constructor(speech, precision)
    arguments = ", ".join(f"{key}={json.dumps(value)}" for key, value in (files | settings).items())
    call = f"Load it with:\n  sherpa_onnx.{name}({arguments})"
    if not speech.streaming:
        return call
    before, after = (samples / speech.sample_rate for samples in silence(speech))
    return f"{call}\nFeed {before:g} s of silence first and {after:g} s last, or the ends of a stream are not heard."


def transcript_candidate(folder: Path, speech: Speech, precision: Precision, job: Job) -> Candidate:
    name, files, settings = constructor(speech, precision)
    runtime = f"sherpa-onnx {installed_version()}"

    @contextmanager
    def open_recognizer() -> Iterator[Run]:
        paths = {key: str((folder / file).absolute()) for key, file in files.items()}
        with Worker(runtime, _SCRIPT, Path(mkdtemp(dir=job.scratch)).absolute(), "sherpa-onnx.log") as worker:

            def transcribe(values: Tensors) -> Tensors:
                audio = np.pad(values["audio"], silence(speech))
                return {"text": np.array(worker.call("transcribe", audio=audio, rate=speech.sample_rate))}

            worker.call("load", constructor=name, arguments=paths | settings)
            yield transcribe

    budgeted = job.options.samples and job.options.budget_for(precision)
    return Candidate(
        file_of(speech.graphs[0], precision),
        Runner(runtime, open_recognizer),
        precision,
        part=TRANSCRIPTS,
        interface=speech.recognizer,
        must="agree" if budgeted else "run",
        note=_OWN_FEATURES if precision == "fp32" else "",
    )
