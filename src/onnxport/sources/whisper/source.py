"""Recognising, loading and inspecting a Whisper model in a Hugging Face folder."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxport.core.job import Job, Missing
from onnxport.core.messages import install_extra
from onnxport.core.model import ModelKind
from onnxport.core.source import ImportedModel, Source
from onnxport.formats.hub import HubFolder, hub_folder
from onnxport.formats.speech_whisper import WhisperDetails
from onnxport.sources.whisper.options import WhisperOptions
from onnxport.tasks.choice import only_task


def _recognises(given: Any) -> bool:
    folder = hub_folder(given)
    return folder is not None and folder.config.get("model_type") == "whisper"


def _missing() -> list[Missing]:
    if find_spec("torch") and find_spec("transformers"):
        return []
    return [Missing("transformers", install_extra("whisper"), only_for_checks=True)]


def _load(path: Path, options: WhisperOptions, job: Job) -> ImportedModel:
    from onnxport.sources.whisper.graphs import build_model
    from onnxport.sources.whisper.references import Library, references
    from onnxport.sources.whisper.settings import read_settings

    task = only_task("speech", options)
    folder = HubFolder(path)
    model = build_model(folder, read_settings(folder, options.language))
    details = model.details_as(WhisperDetails)
    library = None if _missing() else Library(folder, details.whisper)
    unchecked = (
        f"transformers is not installed, so the files were not compared with it. Run: {install_extra('whisper')}"
    )
    return ImportedModel(
        model,
        task,
        references(details, library, job),
        folder.files(),
        details=folder.details,
        versions=library.versions if library else {},
        unchecked="" if library else unchecked,
    )


def _inspect(path: Path, job: Job) -> dict[str, Any]:
    from onnxport.sources.whisper.settings import read_settings

    folder = HubFolder(path)
    settings = read_settings(folder, None)
    return {
        **settings.config.model_dump(include={"num_mel_bins", "d_model", "encoder_layers", "decoder_layers"}),
        "vocab_size": settings.config.vocab_size,
        "languages": " ".join(sorted(settings.whisper.languages)) or "en",
        **folder.details.model_dump(),
    }


SOURCE = Source(
    name="whisper",
    gives=ModelKind.SPEECH,
    options=WhisperOptions,
    recognises=_recognises,
    load=_load,
    inspect=_inspect,
    checked_against="transformers, with its own features",
    missing=_missing,
)
