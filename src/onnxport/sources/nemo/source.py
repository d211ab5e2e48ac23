"""Recognising, loading and inspecting a .nemo archive."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.messages import install_extra
from onnxport.core.model import ModelKind
from onnxport.core.source import ImportedModel, Source
from onnxport.errors import OnnxportError
from onnxport.formats.speech import NemoDetails, speech_model
from onnxport.sources.nemo.archive import looks_like_nemo, read_archive
from onnxport.sources.nemo.options import NemoOptions
from onnxport.tasks.choice import only_task


class _Details(BaseModel):
    model_class: str
    nemo_version: str


def _load(path: Path, options: NemoOptions, job: Job) -> ImportedModel:
    from onnxport.sources.nemo.framework import Nemo
    from onnxport.sources.nemo.graphs import build_graphs
    from onnxport.sources.nemo.network import read_network
    from onnxport.sources.nemo.references import InNumpy, references

    task = only_task("speech", options)
    network = read_network(read_archive(path, job.scratch), options, job)
    nemo = Nemo.if_installed(network, job)
    wanted = options.verify_with
    if wanted and not job.verifies:
        raise OnnxportError("--verify-with has no effect with --no-verify.", "Leave out one of them.")
    if wanted == "nemo" and nemo is None:
        raise OnnxportError("--verify-with nemo needs NeMo, which is not installed.", f"Run: {install_extra('nemo')}")
    graphs, speech = build_graphs(network, nemo, job)
    needs_nemo = nemo is not None and nemo.has_exported
    if wanted == "numpy" and needs_nemo:
        raise OnnxportError(f"{path} has modules that only NeMo can run.", "Leave out --verify-with.")
    return ImportedModel(
        speech_model(graphs, "audio_signal", NemoDetails(speech, network.vocabulary)),
        task,
        references(network, nemo if nemo and (needs_nemo or wanted == "nemo") else InNumpy(network), job),
        network.archive.files,
        details=_Details(model_class=network.model_class, nemo_version=network.archive.nemo_version),
        versions=nemo.versions if nemo else {},
    )


def _inspect(path: Path, job: Job) -> dict[str, Any]:
    from onnxport.sources.nemo.framework import refuse_unsupported
    from onnxport.sources.nemo.graphs import build_graph
    from onnxport.sources.nemo.network import read_network
    from onnxport.sources.speech import NotUnderstood

    archive = read_archive(path, job.scratch)
    description: dict[str, Any] = {
        "size": sum(file.stat().st_size for file in archive.files),
        "saved_by": f"NeMo {archive.nemo_version}".strip(),
        "parameters": archive.parameters,
        "weight_types": sorted({w.dtype.numpy().name for w in archive.weights.values() if w.dtype.is_floating_point()}),
    }
    try:
        network = read_network(archive, NemoOptions(), job)
        refuse_unsupported(network)
        speech, needs_nemo = network.speech, []
        for name in speech.graphs:
            try:
                build_graph(name, network)
            except NotUnderstood as error:
                needs_nemo.append(str(error))
    except OnnxportError as error:
        return description | {"cannot_be_exported": error.message}
    shown = ("n_layers", "d_model", "n_heads", "subsampling", "self_attention_model", "att_context_style")
    return description | {
        "model_class": network.model_class,
        "heads": [speech.head, "ctc"] if speech.hybrid else [speech.head],
        **speech.model_dump(include={"durations", "vocab_size", "subsampling_factor", "sample_rate", "features"}),
        "normalize": speech.normalize or "none",
        "encoder": {key: str(network.config["encoder"][key]) for key in shown if key in network.config["encoder"]},
        "streaming_look_aheads_ms": list(network.look_aheads),
        "needs_nemo_for": needs_nemo,
    }


SOURCE = Source(
    name="nemo",
    gives=ModelKind.SPEECH,
    options=NemoOptions,
    recognises=lambda given: isinstance(given, Path) and looks_like_nemo(given),
    load=_load,
    inspect=_inspect,
    checked_against="A NumPy forward pass that the tests compare with NeMo, or NeMo itself",
)
