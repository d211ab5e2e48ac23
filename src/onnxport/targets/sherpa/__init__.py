"""sherpa-onnx as a target, for speech recognisers."""

from pathlib import Path

from pydantic import ValidationError

from onnxport.core.errors import OnnxportError
from onnxport.core.interface import Interface
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.route import Built, Job, Missing, Target
from onnxport.core.running import Candidate
from onnxport.core.speech import SPEECH, VOCABULARY, Speech
from onnxport.targets.sherpa.candidates import graph_candidates
from onnxport.targets.sherpa.durations import PLACE_DURATIONS
from onnxport.targets.sherpa.files import FILES, HOTWORDS, write_files
from onnxport.targets.sherpa.limits import CHECK_LIMITS
from onnxport.targets.sherpa.metadata import SET_METADATA
from onnxport.targets.sherpa.recognizer import INSTALL, installed_version, loading_call, transcript_candidate


def _build(model: Model, job: Job, folder: Path) -> Built:
    speech: Speech = model.facts[SPEECH]
    weight_files = write_files(model, folder)
    ports = model.interface()
    interfaces = {
        FILES[graph]: Interface(
            inputs=[port for port in ports.inputs if port.graph == graph],
            outputs=[port for port in ports.outputs if port.graph == graph],
        )
        for graph in speech.graphs
    }
    advice = [
        loading_call(speech),
        *(f"Keep {path.name} in the same folder: it holds weights." for path in weight_files),
    ]
    if model.facts[VOCABULARY].scores and speech.head != "ctc" and not speech.streaming:
        advice.append(
            'For hotwords, add hotwords_file, decoding_method="modified_beam_search", modeling_unit="bpe" '
            f'and bpe_vocab="{HOTWORDS}".'
        )
    main, sherpa = FILES[speech.graphs[0]], installed_version()
    return Built(
        main,
        interfaces.pop(main),
        _candidates(folder, speech, job) if job.options.verify else [],
        companions=interfaces,
        details={SPEECH: speech.model_dump(mode="json")},
        versions={"sherpa-onnx": sherpa} if sherpa and job.options.verify else {},
        advice=advice,
    )


def _candidates(folder: Path, speech: Speech, job: Job) -> list[Candidate]:
    candidates = graph_candidates(folder, speech)
    if installed_version():
        return [*candidates, transcript_candidate(folder, speech, job)]
    job.warn(f"sherpa-onnx is not installed, so it did not load the bundle. Run: {INSTALL}")
    return candidates


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    try:
        speech = Speech.model_validate(getattr(manifest.target, SPEECH, None))
    except ValidationError:
        raise OnnxportError(
            f"The manifest in {folder} has no valid target.speech.", "Export the model again."
        ) from None
    return _candidates(folder, speech, job)


TARGET = Target(
    name="sherpa-onnx",
    options=frozenset({"meta"}),
    precisions=("fp32",),
    passes=lambda job: [CHECK_LIMITS, PLACE_DURATIONS, SET_METADATA],
    build=_build,
    reopen=_reopen,
    missing=lambda: [] if installed_version() else [Missing("sherpa-onnx", INSTALL, only_for_checks=True)],
)
