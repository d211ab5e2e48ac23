"""Recognising, loading and inspecting MMSegmentation's files. The library is imported only to load one."""

from importlib.util import find_spec
from pathlib import Path

from onnxport.core.job import Job, Missing
from onnxport.core.messages import install_extra
from onnxport.core.model import ModelKind
from onnxport.core.source import ImportedModel, Source
from onnxport.errors import OnnxportError
from onnxport.sources.mmseg.files import describe, is_checkpoint, is_config
from onnxport.sources.mmseg.options import MmsegOptions


def _missing() -> list[Missing]:
    present = all(find_spec(name) for name in ("torch", "mmengine", "mmcv", "mmseg"))
    return [] if present else [Missing("MMSegmentation", install_extra("mmseg"))]


def _load(path: Path, options: MmsegOptions, job: Job) -> ImportedModel:
    if _missing():
        raise OnnxportError(
            f"{path} needs MMSegmentation, which is not installed.", f"Add it with: {install_extra('mmseg')}"
        )
    from onnxport.sources.mmseg.load import load

    return load(path, options, job)


def _export_arguments(path: Path, job: Job) -> list[Path | str]:
    if is_config(path):
        return [path, "--checkpoint", "WEIGHTS"]
    return [path, "--config", "TRAINING_CONFIG"] if "next_step" in describe(path) else [path]


SOURCE = Source(
    name="mmseg",
    gives=ModelKind.DENSE,
    options=MmsegOptions,
    recognises=lambda given: isinstance(given, Path) and (is_checkpoint(given) or is_config(given)),
    load=_load,
    inspect=lambda path, job: describe(path),
    checked_against="MMSegmentation, with its own preprocessing and masks",
    missing=_missing,
    export_arguments=_export_arguments,
)
