"""Recognising, loading and inspecting a model in the layout of the Hugging Face Hub."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxport.core.job import Job, Missing
from onnxport.core.messages import install_extra
from onnxport.core.model import ModelKind
from onnxport.core.source import ImportedModel, Source
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder, hub_folder
from onnxport.sources.hub.kinds import KINDS, architecture, kind_of
from onnxport.sources.hub.options import HubOptions


def _recognises(given: Any) -> bool:
    """Whether this is a Hub folder with any model but Whisper and NeMo's, which have sources of their own."""
    folder = hub_folder(given)
    if folder is None or folder.is_parakeet or folder.nemo_file:
        return False
    return bool({"model_type", "architecture"} & folder.config.keys()) and folder.config.get("model_type") != "whisper"


def _missing() -> list[Missing]:
    libraries = dict.fromkeys(["torch", *(name for kind in KINDS for name in kind.libraries)])
    lacking = [name for name in libraries if not find_spec(name)]
    return [Missing(", ".join(lacking), install_extra("hub"))] if lacking else []


def _load(path: Path, options: HubOptions, job: Job) -> ImportedModel:
    folder = HubFolder(path)
    kind = kind_of(folder)
    if lacking := [name for name in ("torch", *kind.libraries) if not find_spec(name)]:
        raise OnnxportError(
            f"{folder.name} needs {lacking[0]}, which is not installed.", f"Add it with: {install_extra('hub')}"
        )
    from onnxport.sources.hub.load import load

    return load(folder, kind, options, job)


def _inspect(path: Path, job: Job) -> dict[str, Any]:
    folder = HubFolder(path)
    kind = kind_of(folder)
    found = {"library": kind.libraries[0], "architecture": architecture(folder), "takes": kind.takes, "task": kind.task}
    return found | folder.details.model_dump()


SOURCE = Source(
    name="hub",
    gives=ModelKind.DENSE,
    options=HubOptions,
    recognises=_recognises,
    load=_load,
    inspect=_inspect,
    checked_against="transformers, timm or sentence-transformers, with their own preprocessing",
    missing=_missing,
)
