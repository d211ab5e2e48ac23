"""Recognising, loading and inspecting a pillar detector. The code that reads it is in the `lidar` package."""

import math
from pathlib import Path
from typing import Any

from onnxport.core.job import Job
from onnxport.core.model import ModelKind
from onnxport.core.source import ImportedModel, Source
from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import looks_like_checkpoint
from onnxport.sources.lidar.configs import config_option
from onnxport.sources.lidar.detector import load_detector, pillar_encoders_in
from onnxport.sources.lidar.options import LidarOptions
from onnxport.sources.lidar.weights import tensors_in
from onnxport.sources.pillars.options import PillarOptions
from onnxport.tasks.choice import only_task


def _recognises(given: Any) -> bool:
    try:
        return isinstance(given, Path) and looks_like_checkpoint(given) and bool(pillar_encoders_in(tensors_in(given)))
    except OnnxportError:
        return False


def _load(path: Path, options: PillarOptions, job: Job) -> ImportedModel:
    only_task("detection", options)
    return load_detector(path, options.select(LidarOptions), job)


def _inspect(path: Path, job: Job) -> dict[str, Any]:
    tensors = tensors_in(path)
    return {
        "size": path.stat().st_size,
        "prefix": pillar_encoders_in(tensors)[0],
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors.values()),
    }


SOURCE = Source(
    name="pillars",
    gives=ModelKind.PILLARS,
    options=PillarOptions,
    recognises=_recognises,
    load=_load,
    inspect=_inspect,
    checked_against="A NumPy forward pass, which the tests compare with OpenPCDet's boxes",
    export_arguments=lambda path, job: [path, "--task", "detection", *config_option(path)],
)
