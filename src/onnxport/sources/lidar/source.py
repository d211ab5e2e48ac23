"""Recognising and loading a sparse backbone, from a training checkpoint or from a file for libspconv."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.model import ModelKind
from onnxport.core.records import finding_sentences
from onnxport.core.source import ImportedModel, Source
from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import looks_like_checkpoint
from onnxport.formats.libspconv import LibspconvFile, looks_like_libspconv, read_libspconv
from onnxport.formats.sparse import CONVOLUTION, Dense, Network
from onnxport.options.lidar import DetectorOptions
from onnxport.precision import Precision
from onnxport.processing.points import Voxelize
from onnxport.runners.sparse import Executor, sparse_runner
from onnxport.sources.lidar.backbones import EPSILON, Backbone, backbones_in, read_backbone
from onnxport.sources.lidar.configs import TrainingConfig, config_option, configured_network, find_config
from onnxport.sources.lidar.detector import load_detector
from onnxport.sources.lidar.options import LidarOptions
from onnxport.sources.lidar.parts import MAP
from onnxport.sources.lidar.settings import Unsupported
from onnxport.sources.lidar.weights import Weights, note_other_copies, tensors_in
from onnxport.sources.sparse import (
    SAY_GRID,
    choose_voxels,
    describe_network,
    fitted,
    load_sparse,
    network_grid,
)


def _recognises(given: Any) -> bool:
    if not isinstance(given, Path):
        return False
    try:
        return looks_like_libspconv(given) or (looks_like_checkpoint(given) and bool(backbones_in(tensors_in(given))))
    except OnnxportError:
        return False


def _load(path: Path, options: LidarOptions, job: Job) -> ImportedModel:
    is_file = looks_like_libspconv(path)
    if not is_file and options.task_name == "detection":
        return load_detector(path, options, job)
    for_a_detector = set(DetectorOptions.keywords()) if is_file else {"classes"}
    options.refuse_others(set(LidarOptions.model_fields) - for_a_detector, "to a backbone alone")
    return _load_file(path, options, job) if is_file else _load_backbone(path, options, job)


def _load_backbone(path: Path, options: LidarOptions, job: Job) -> ImportedModel:
    backbone, config = read_backbone(path), _usable_config(path, options, job)
    architecture = backbone.architecture
    assumed = []
    note_other_copies(backbones_in(tensors_in(path)), job)
    for reason in backbone.doubts:
        job.doubt(reason)
    if config:
        step, network = configured_network(backbone, config, options, job, backbone_alone=True)
    else:
        step, network = _from_options(backbone, options, job)
        assumed = [f"the grid {list(network.grid)} ({network.order})", *_assumed(backbone)]
        job.warn(
            f"These values are assumed, as in {architecture.framework}'s {architecture.name}: {'; '.join(assumed)}. "
            "The comparison cannot check them. To be sure, give the training config with --config."
        )
    shape = network.shapes[MAP]
    assert isinstance(shape, Dense)
    next_step = ""
    if architecture.framework in ("OpenPCDet", "mmdet3d"):
        next_step = f"For the whole detector and its boxes, add --task detection{'' if config else ' --config FILE'}."
    Weights(path, tensors_in(path), backbone.prefix).account_for_all_but_the_backbone(shape.shape[1], job, next_step)
    files = [path, *config.files] if config else [path]
    metadata = {"backbone": architecture.name}
    imported = load_sparse(network, step, sparse_runner(Executor(network)), options, job, files, metadata)
    return replace(imported, details=_details(backbone, assumed))


def _usable_config(path: Path, options: LidarOptions, job: Job) -> TrainingConfig | None:
    """Return the training config, or None if there is none or the checkpoint's own cannot be read.

    A backbone can do without the config in its checkpoint, since the options can give the grid.
    """
    try:
        if config := find_config(path, options):
            config.framework.voxels(config.settings)
            config.framework.sparse_setup(config.settings)
    except OnnxportError as error:
        if options.config or isinstance(error, Unsupported):
            raise
        if not options.gives_grid:
            raise OnnxportError(error.message, f"{SAY_GRID} {error.hint}") from None
        job.warn(f"The options were not checked against the checkpoint's config: {error.message}")
        return None
    return config


def _from_options(backbone: Backbone, options: LidarOptions, job: Job) -> tuple[Voxelize, Network]:
    step = choose_voxels(backbone.path.name, options, job, backbone.channels)
    step = step.model_copy(update={"order": backbone.architecture.order})
    return step, backbone.network(network_grid(step))


def _assumed(backbone: Backbone) -> list[str]:
    windows = [unit.window for unit in backbone.architecture.units if unit.window]
    strides, paddings = (", ".join(str(list(getattr(w, key))) for w in windows) for key in ("stride", "padding"))
    return [f"strides {strides}", f"paddings {paddings}", f"ReLU, and BatchNorm epsilon {EPSILON:g}"]


class _Details(BaseModel):
    backbone: str
    framework: str
    prefix: str
    weight_layout: str
    assumed: list[str]


def _details(backbone: Backbone, assumed: list[str]) -> _Details:
    name, framework = backbone.architecture.name, backbone.architecture.framework
    return _Details(
        backbone=name, framework=framework, prefix=backbone.prefix, weight_layout=backbone.layout, assumed=assumed
    )


def _inspect(path: Path, job: Job) -> dict[str, Any]:
    if looks_like_libspconv(path):
        return _inspect_file(path)
    backbone = read_backbone(path)
    network = backbone.network((41, 41, 41))  # No layer depends on the grid.
    return {
        "size": path.stat().st_size,
        **_details(backbone, _assumed(backbone)).model_dump(),
        **describe_network(network),
    }


def _export_arguments(path: Path, job: Job) -> list[Path | str]:
    if looks_like_libspconv(path):
        return [path] if _inspect_file(path)["grid"] else [path, "--preset", "DATA_SET"]
    has_head = any(re.search(r"(^|\.)(dense_head|(pts_)?bbox_head)\.", name) for name in tensors_in(path))
    is_whole = has_head and read_backbone(path).architecture.framework in ("OpenPCDet", "mmdet3d")
    task = ["--task", "detection"] if is_whole else []
    return [path, *task, *config_option(path)]


SOURCE = Source(
    name="lidar",
    gives=ModelKind.SPARSE,
    options=LidarOptions,
    recognises=_recognises,
    load=_load,
    inspect=_inspect,
    checked_against="Our sparse executor and NumPy head, which the tests compare with spconv and OpenPCDet's boxes",
    export_arguments=_export_arguments,
)


class _FileDetails(BaseModel):
    backbone: str | None
    precision: Precision = Precision.FP16


def _load_file(path: Path, options: LidarOptions, job: Job) -> ImportedModel:
    """Load an ONNX file that was written for libspconv, by us or by anybody."""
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
    return replace(imported, details=_FileDetails(backbone=file.metadata.get("backbone")), precision=Precision.FP16)


def _recorded_voxels(file: LibspconvFile) -> dict[str, Any]:
    """Return the voxel settings that onnxport wrote into the file's metadata, if any."""
    try:
        recorded = json.loads(file.metadata.get("voxelize", "{}"))
    except (ValueError, RecursionError):
        return {}
    return {key: recorded[key] for key in recorded.keys() - {"take", "order"}} if isinstance(recorded, dict) else {}


def _inspect_file(path: Path) -> dict[str, Any]:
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
