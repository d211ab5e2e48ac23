"""Recognising, loading and inspecting each form of a PyTorch model. This file does not import torch."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxport.core.job import Job, Missing
from onnxport.core.messages import install_extra
from onnxport.core.model import ModelKind
from onnxport.core.source import ImportedModel, Source
from onnxport.errors import OnnxportError
from onnxport.sources.factory import factory_parts
from onnxport.sources.pytorch.files import describe_weights, file_kind, refuse_unless_program
from onnxport.sources.pytorch.options import PytorchOptions


def _recognises(given: Any) -> bool:
    if isinstance(given, Path):
        return bool(factory_parts(given) or file_kind(given))
    torch = sys.modules.get("torch")  # Whoever holds a module has imported it.
    return torch is not None and isinstance(given, torch.nn.Module | torch.export.ExportedProgram)


def _missing() -> list[Missing]:
    return [] if find_spec("torch") else [Missing("PyTorch", install_extra("torch"))]


def _require_model_and_torch(given: Any) -> None:
    if isinstance(given, Path) and not factory_parts(given):
        refuse_unless_program(given)
    if _missing():
        raise OnnxportError(
            f"{given} is a PyTorch model, and PyTorch is not installed.", f"Add it with: {install_extra('torch')}"
        )


def _load(given: Any, options: PytorchOptions, job: Job) -> ImportedModel:
    _require_model_and_torch(given)
    from onnxport.sources.pytorch.load import load

    return load(given, options, job)


def _inspect(given: Any, job: Job) -> dict[str, Any]:
    if isinstance(given, Path) and file_kind(given) == "weights":
        return describe_weights(given)
    _require_model_and_torch(given)
    from onnxport.sources.pytorch.load import describe

    return describe(given)


def _export_arguments(path: Path, job: Job) -> list[Path | str]:
    if file_kind(path) == "weights":
        return ["FILE.py:FUNCTION", "--checkpoint", path, "--shape", "INPUT_SHAPE"]
    from onnxport.sources.pytorch.load import knows_its_inputs

    return [path] if knows_its_inputs(path) else [path, "--shape", "INPUT_SHAPE"]


SOURCE = Source(
    name="pytorch",
    gives=ModelKind.DENSE,
    options=PytorchOptions,
    recognises=_recognises,
    load=_load,
    inspect=_inspect,
    checked_against="The module, in PyTorch",
    missing=_missing,
    export_arguments=_export_arguments,
)
