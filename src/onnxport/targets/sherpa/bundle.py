"""Writing a bundle in one number format, and the ways to run it."""

from pathlib import Path

from pydantic import BaseModel

from onnxport.core.interface import Interface
from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.options import Precision
from onnxport.core.running import Candidate
from onnxport.core.target import Built
from onnxport.formats.speech import Speech, speech_model
from onnxport.targets.sherpa.candidates import graph_candidates
from onnxport.targets.sherpa.files import HOTWORDS, file_of, write_files
from onnxport.targets.sherpa.recognizer import INSTALL, installed_version, loading_call, transcript_candidate


class Details(BaseModel):
    speech: Speech


def write_bundle(model: Model, job: Job, folder: Path, precision: Precision = "fp32") -> Built:
    speech = speech_model(model).speech
    weight_files = write_files(model, folder, precision)
    ports = model.interface()
    interfaces = {
        file_of(graph, precision): Interface(
            inputs=[port for port in ports.inputs if port.graph == graph],
            outputs=[port for port in ports.outputs if port.graph == graph],
        )
        for graph in speech.graphs
    }
    advice = [
        loading_call(speech, precision),
        *(f"Keep {path.name} in the same folder: it holds weights." for path in weight_files),
    ]
    if speech_model(model).vocabulary.scores and speech.head != "ctc" and not speech.streaming:
        advice.append(
            'For hotwords, add hotwords_file, decoding_method="modified_beam_search", modeling_unit="bpe" '
            f'and bpe_vocab="{HOTWORDS}".'
        )
    main, sherpa = file_of(speech.graphs[0], precision), installed_version()
    return Built(
        main,
        interfaces.pop(main),
        bundle_candidates(folder, speech, precision, job) if job.options.verify else [],
        other_parts=interfaces,
        details=Details(speech=speech),
        versions={"sherpa-onnx": sherpa} if sherpa and job.options.verify else {},
        advice=advice,
        weight_files=[path.name for path in weight_files],
    )


def bundle_candidates(folder: Path, speech: Speech, precision: Precision, job: Job) -> list[Candidate]:
    candidates = graph_candidates(folder, speech, precision, job.scratch)
    if installed_version():
        return [*candidates, transcript_candidate(folder, speech, precision, job)]
    job.warn(f"sherpa-onnx is not installed, so it did not load the bundle. Run: {INSTALL}")
    return candidates
