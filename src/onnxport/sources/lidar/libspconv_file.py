"""An ONNX file that was written for libspconv, by us or by anybody."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.records import finding_sentences
from onnxport.core.source import ImportedModel
from onnxport.formats.libspconv import LibspconvFile, read_libspconv
from onnxport.formats.sparse import CONVOLUTION, Dense
from onnxport.precision import Precision
from onnxport.runners.sparse import Executor, sparse_runner
from onnxport.sources.lidar.options import LidarOptions
from onnxport.sources.sparse import choose_voxels, describe_network, fitted, load_sparse, network_grid


class _Details(BaseModel):
    backbone: str | None
    precision: Precision = Precision.FP16


def load_file(path: Path, options: LidarOptions, job: Job) -> ImportedModel:
    file = read_libspconv(path)
    grid = file.stated_grid
    channels = (file.interpret(grid)[0] or file.network(grid)).channels
    step = choose_voxels(path.name, options, job, channels, grid, _recorded_voxels(file))
    step = fitted(step, grid, path.name, (file.order,)) if grid else step.model_copy(update={"order": file.order})
    network = file.network(grid or network_grid(step))
    if "int8" in file.attributes(CONVOLUTION, "precision"):
        job.warn(f"{path.name} has int8 layers. They are run and written in fp16, as an fp16 engine treats them.")
    name, *others = network.outputs
    if not others and isinstance(network.shapes[name], Dense) and "bev" not in network.shapes:
        network = network.with_layers(network.layers, {name: "bev"})  # NVIDIA's exporters number their tensors.
    # A target that computes in fp32 is held to the file's weights without rounding in between.
    reference = sparse_runner(
        Executor(network, half=job.constraints.default_precision is Precision.FP16, warn=job.warn)
    )
    imported = load_sparse(network, step, reference, options, job, [path], file.metadata)
    return replace(imported, details=_Details(backbone=file.metadata.get("backbone")), precision=Precision.FP16)


def _recorded_voxels(file: LibspconvFile) -> dict[str, Any]:
    try:
        recorded = json.loads(file.metadata.get("voxelize", "{}"))
    except (ValueError, RecursionError):
        return {}
    return {key: recorded[key] for key in recorded.keys() - {"take", "order"}} if isinstance(recorded, dict) else {}


def inspect_file(path: Path) -> dict[str, Any]:
    file = read_libspconv(path)
    network, findings = file.interpret(file.stated_grid)
    return {
        "size": path.stat().st_size,
        "dialect": "libspconv",
        "grid": list(file.stated_grid or ()),
        **(describe_network(network) if network else {}),
        "metadata": file.metadata,
        "problems": finding_sentences(findings),
    }
