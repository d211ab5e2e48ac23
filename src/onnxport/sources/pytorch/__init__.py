"""PyTorch as a source: a live module, `file.py:factory` or a .pt2 file. torch is imported on use."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxport.core.errors import OnnxportError
from onnxport.core.route import Job, Loaded, Missing, Source
from onnxport.sources.dense import DENSE_OPTIONS, DENSE_TARGETS
from onnxport.sources.factory import factory_parts
from onnxport.sources.pytorch.files import describe_weights, file_kind, refuse_unless_program

TRACING_OPTIONS = frozenset({"input_names", "output_names", "checkpoint"})
_INSTALL = 'pip install "onnxport[torch]"'


def routes_with(options: frozenset[str]) -> dict[str, frozenset[str]]:
    """Only onnxruntime takes open sizes."""
    return {target: options | ({"dynamic"} if target == "onnx" else set()) for target in DENSE_TARGETS}


def _recognises(subject: Any) -> bool:
    if isinstance(subject, Path):
        return bool(factory_parts(subject) or file_kind(subject))
    torch = sys.modules.get("torch")  # Whoever holds a module has imported it.
    return torch is not None and isinstance(subject, torch.nn.Module | torch.export.ExportedProgram)


def _missing() -> list[Missing]:
    return [] if find_spec("torch") else [Missing("PyTorch", _INSTALL)]


def _require_model_and_torch(subject: Any) -> None:
    if isinstance(subject, Path) and not factory_parts(subject):
        refuse_unless_program(subject)
    if _missing():
        raise OnnxportError(f"{subject} is a PyTorch model, and PyTorch is not installed.", f"Add it with: {_INSTALL}")


def _load(subject: Any, job: Job) -> Loaded:
    _require_model_and_torch(subject)
    from onnxport.sources.pytorch.load import load

    return load(subject, job)


def _inspect(subject: Any, job: Job) -> dict[str, Any]:
    if isinstance(subject, Path) and file_kind(subject) == "weights":
        return describe_weights(subject)
    _require_model_and_torch(subject)
    from onnxport.sources.pytorch.load import describe

    return describe(subject)


SOURCE = Source(
    name="pytorch",
    routes=routes_with(DENSE_OPTIONS | TRACING_OPTIONS | {"example_inputs"}),
    recognises=_recognises,
    load=_load,
    inspect=_inspect,
    missing=_missing,
)
