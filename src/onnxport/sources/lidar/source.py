"""A sparse LiDAR network as a source: a training checkpoint, or an ONNX file written for libspconv."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.model import ModelKind
from onnxport.core.source import ImportedModel, Source
from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import looks_like_checkpoint
from onnxport.formats.libspconv import looks_like_libspconv
from onnxport.formats.sparse import Dense, Network
from onnxport.options.lidar import DetectorOptions
from onnxport.processing.points import Voxelize
from onnxport.runners.sparse import Executor, sparse_runner
from onnxport.sources.lidar.architectures import EPSILON
from onnxport.sources.lidar.checkpoint import Backbone, backbones_in, read_backbone
from onnxport.sources.lidar.configs import TrainingConfig, config_option, find_config
from onnxport.sources.lidar.detector import load_detector
from onnxport.sources.lidar.grid import configured_network
from onnxport.sources.lidar.libspconv_file import inspect_file, load_file
from onnxport.sources.lidar.options import LidarOptions
from onnxport.sources.lidar.parts import MAP
from onnxport.sources.lidar.settings import Unsupported
from onnxport.sources.lidar.weights import Weights, note_other_copies, tensors_in
from onnxport.sources.sparse import (
    SAY_GRID,
    choose_voxels,
    describe_network,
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
    return load_file(path, options, job) if is_file else _load_backbone(path, options, job)


def _load_backbone(path: Path, options: LidarOptions, job: Job) -> ImportedModel:
    backbone, config = read_backbone(path), _usable_config(path, options, job)
    architecture, assumed = backbone.architecture, []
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
    shape, whole = network.shapes[MAP], architecture.framework in ("OpenPCDet", "mmdet3d")
    assert isinstance(shape, Dense)
    next_step = f"For the whole detector and its boxes, add --task detection{'' if config else ' --config FILE'}."
    Weights(path, tensors_in(path), backbone.prefix).account_for_all_but_the_backbone(
        shape.shape[1], job, next_step * whole
    )
    files, metadata = [path, *(config.files if config else ())], {"backbone": architecture.name}
    imported = load_sparse(network, step, sparse_runner(Executor(network)), options, job, files, metadata)
    return replace(imported, details=_details(backbone, assumed))


def _usable_config(path: Path, options: LidarOptions, job: Job) -> TrainingConfig | None:
    """A backbone can do without the config in its checkpoint, since the options can give the grid."""
    try:
        if config := find_config(path, options):
            config.framework.voxels(config.settings)
            config.framework.sparse_setup(config.settings)
    except OnnxportError as error:
        if options.config or isinstance(error, Unsupported):
            raise
        if not options.gives_grid:
            raise OnnxportError(error.message, f"{SAY_GRID} {error.hint}") from None
        job.warn(f"The options were not checked against the checkpoint's config. {error.message}")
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
        return inspect_file(path)
    backbone = read_backbone(path)
    network = backbone.network((41, 41, 41))  # No layer depends on the grid.
    return {
        "size": path.stat().st_size,
        **_details(backbone, _assumed(backbone)).model_dump(),
        **describe_network(network),
    }


def _export_arguments(path: Path, job: Job) -> list[Path | str]:
    if looks_like_libspconv(path):
        return [path] if inspect_file(path)["grid"] else [path, "--preset", "DATA_SET"]
    has_head = any(re.search(r"(^|\.)(dense_head|(pts_)?bbox_head)\.", name) for name in tensors_in(path))
    is_whole = has_head and read_backbone(path).architecture.framework in ("OpenPCDet", "mmdet3d")
    return [path, *["--task", "detection"] * is_whole, *config_option(path, job)]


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
