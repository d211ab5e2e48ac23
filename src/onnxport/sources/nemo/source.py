"""Recognising, loading and inspecting a NeMo model: a .nemo archive, or a parakeet in transformers' layout."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxport.core.job import Job
from onnxport.core.messages import install_extra
from onnxport.core.model import ModelKind
from onnxport.core.source import ImportedModel, Source
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubDetails, HubFolder, hub_folder
from onnxport.formats.speech import NemoDetails, speech_model
from onnxport.sources.nemo.archive import Archive, looks_like_nemo, read_archive
from onnxport.sources.nemo.options import NemoOptions
from onnxport.tasks.choice import only_task


class _Details(HubDetails):
    model_class: str
    nemo_version: str


def _recognises(given: Any) -> bool:
    if folder := hub_folder(given):
        return folder.is_parakeet or folder.nemo_file is not None or looks_like_nemo(given)
    return isinstance(given, Path) and looks_like_nemo(given)


def _archive_of(path: Path, job: Job) -> Archive:
    from onnxport.sources.nemo.hub_layout import HubParakeet

    folder = hub_folder(path)
    if folder and folder.is_parakeet:
        return HubParakeet(folder).archive()
    if folder and folder.nemo_file:
        return replace(read_archive(folder.nemo_file, job.scratch), files=folder.files())
    return read_archive(path, job.scratch)


def _load(path: Path, options: NemoOptions, job: Job) -> ImportedModel:
    from onnxport.sources.nemo.framework import Nemo
    from onnxport.sources.nemo.graphs import build_graphs
    from onnxport.sources.nemo.network import read_network
    from onnxport.sources.nemo.references import InNumpy, references

    task = only_task("speech", options)
    folder, wanted = hub_folder(path), options.verify_with
    if wanted == "nemo" and folder and folder.is_parakeet:
        raise OnnxportError(f"NeMo cannot load {folder.name}, which transformers saved.", "Leave out --verify-with.")
    network = read_network(_archive_of(path, job), options, job)
    nemo = Nemo.if_installed(network, job)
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
        details=_Details(
            model_class=network.model_class,
            nemo_version=network.archive.nemo_version,
            revision=folder.revision if folder else None,
        ),
        versions=nemo.versions if nemo else {},
    )


def _inspect(path: Path, job: Job) -> dict[str, Any]:
    from onnxport.sources.nemo.framework import refuse_unsupported
    from onnxport.sources.nemo.graphs import build_graph
    from onnxport.sources.nemo.network import read_network
    from onnxport.sources.speech import NotUnderstood

    if (folder := hub_folder(path)) and folder.is_parakeet:
        return _inspect_settings(folder)
    archive = _archive_of(path, job)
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


def _inspect_settings(folder: HubFolder) -> dict[str, Any]:
    """Describe a parakeet in transformers' layout, without a download of its weights."""
    from onnxport.sources.nemo.hub_layout import HubParakeet

    model = HubParakeet(folder)
    shown = ("num_hidden_layers", "hidden_size", "num_attention_heads")
    return {
        "saved_by": f"transformers {folder.config.get('transformers_version', '')}".strip(),
        "heads": [folder.config["model_type"].removeprefix("parakeet_")],
        **({"durations": model.durations} if model.durations else {}),
        "vocab_size": len(model.vocabulary.pieces),
        "subsampling_factor": model.encoder.subsampling_factor,
        "sample_rate": model.features.sampling_rate,
        "features": model.features.feature_size,
        "encoder": {key: str(getattr(model.encoder, key)) for key in shown},
        **folder.details.model_dump(),
    }


SOURCE = Source(
    name="nemo",
    gives=ModelKind.SPEECH,
    options=NemoOptions,
    recognises=_recognises,
    load=_load,
    inspect=_inspect,
    checked_against="A NumPy forward pass that the tests compare with NeMo and transformers, or NeMo itself",
)
