"""A sparse LiDAR backbone as a source: a training checkpoint, or an ONNX file written for libspconv."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onnxport.core.errors import OnnxportError
from onnxport.core.job import Job
from onnxport.core.source import Loaded, Source
from onnxport.formats.checkpoint import looks_like_checkpoint
from onnxport.formats.libspconv import looks_like_libspconv
from onnxport.runtimes.sparse import Executor, sparse_runner
from onnxport.sources.lidar.architectures import EPSILON
from onnxport.sources.lidar.checkpoint import Backbone, backbones_in, read_backbone
from onnxport.sources.lidar.libspconv_file import inspect_file, load_file
from onnxport.sources.sparse import SPARSE_OPTIONS, choose_voxels, describe_network, load_sparse, network_grid


def _recognises(given: Any) -> bool:
    if not isinstance(given, Path):
        return False
    try:
        return looks_like_libspconv(given) or (looks_like_checkpoint(given) and bool(backbones_in(given)))
    except OnnxportError:
        return False


def _load(path: Path, job: Job) -> Loaded:
    if looks_like_libspconv(path):
        return load_file(path, job)
    backbone = read_backbone(path)
    architecture = backbone.architecture
    step = choose_voxels(path.name, job, backbone.channels).model_copy(update={"order": architecture.order})
    network = backbone.network(network_grid(step))
    assumed = [f"the grid {list(network.grid)} ({network.order})", *_assumed(backbone)]
    for note in backbone.notes:
        job.warn(note)
    job.warn(
        f"A checkpoint holds only weights. Assumed, as in {architecture.framework}'s {architecture.name}: "
        f"{'; '.join(assumed)}. The comparison cannot show that training used these."
    )
    loaded = load_sparse(network, step, sparse_runner(Executor(network)), job, [path], {"backbone": architecture.name})
    return replace(loaded, details=_details(backbone, assumed))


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


SOURCE = Source(
    name="lidar",
    gives="sparse network",
    options=SPARSE_OPTIONS,
    recognises=_recognises,
    load=_load,
    inspect=_inspect,
)
