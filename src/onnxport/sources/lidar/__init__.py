"""A sparse LiDAR backbone as a source: a training checkpoint, or an ONNX file written for libspconv."""

from pathlib import Path
from typing import Any

from onnxport.core.errors import OnnxportError
from onnxport.core.route import Job, Loaded, Source
from onnxport.formats.checkpoint import looks_like_checkpoint
from onnxport.formats.libspconv import looks_like_libspconv
from onnxport.runtimes.sparse import Executor, sparse_runner
from onnxport.sources.lidar.architectures import EPSILON
from onnxport.sources.lidar.checkpoint import Backbone, backbones_in, read_backbone
from onnxport.sources.lidar.libspconv_file import inspect_file, load_file
from onnxport.sources.sparse import (
    SPARSE_OPTIONS,
    SPARSE_TARGETS,
    choose_voxels,
    describe_network,
    load_sparse,
    network_grid,
)


def _recognises(subject: Any) -> bool:
    if not isinstance(subject, Path):
        return False
    try:
        return looks_like_libspconv(subject) or (looks_like_checkpoint(subject) and bool(backbones_in(subject)))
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
    loaded.details |= _details(backbone) | {"assumed": assumed}
    return loaded


def _assumed(backbone: Backbone) -> list[str]:
    windows = [unit.window for unit in backbone.architecture.units if unit.window]
    strides, paddings = (", ".join(str(list(getattr(w, key))) for w in windows) for key in ("stride", "padding"))
    return [f"strides {strides}", f"paddings {paddings}", f"ReLU, and BatchNorm epsilon {EPSILON:g}"]


def _details(backbone: Backbone) -> dict[str, Any]:
    return {
        "backbone": backbone.architecture.name,
        "framework": backbone.architecture.framework,
        "prefix": backbone.prefix,
        "weight_layout": backbone.layout,
    }


def _inspect(path: Path, job: Job) -> dict[str, Any]:
    if looks_like_libspconv(path):
        return inspect_file(path)
    backbone = read_backbone(path)
    network = backbone.network((41, 41, 41))  # No layer depends on the grid.
    return {
        "size": path.stat().st_size,
        **_details(backbone),
        **describe_network(network),
        "assumed": _assumed(backbone),
    }


SOURCE = Source(
    name="lidar",
    routes=dict.fromkeys(SPARSE_TARGETS, SPARSE_OPTIONS),
    recognises=_recognises,
    load=_load,
    inspect=_inspect,
)
