"""A transformers, timm or sentence-transformers model as a source. Their libraries are imported on use."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxport.core.errors import OnnxportError
from onnxport.core.job import Job, Missing
from onnxport.core.source import Loaded, Source
from onnxport.formats.hub import HubFolder, hub_folder

_INSTALL = 'pip install "onnxport[hub]"'


def _recognises(given: Any) -> bool:
    """Whisper is a speech model, which has a source of its own."""
    folder = hub_folder(given)
    if folder is None:
        return False
    return bool({"model_type", "architecture"} & folder.config.keys()) and folder.config.get("model_type") != "whisper"


def _missing() -> list[Missing]:
    return [] if find_spec("torch") and find_spec("transformers") else [Missing("transformers", _INSTALL)]


def _load(path: Path, job: Job) -> Loaded:
    raise OnnxportError(f"{HubFolder(path).name} cannot be exported yet.")


def _inspect(path: Path, job: Job) -> dict[str, Any]:
    folder = HubFolder(path)
    return {"model_type": folder.config.get("model_type"), "revision": folder.revision}


SOURCE = Source(
    name="hub",
    gives="dense graph",
    options=frozenset(),
    recognises=_recognises,
    load=_load,
    inspect=_inspect,
    missing=_missing,
)
