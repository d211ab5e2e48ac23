"""The voxel grid of a training config, held against the options that also speak of it."""

import math
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from onnxport.core.job import Job
from onnxport.errors import OnnxportError
from onnxport.formats.sparse import Grid, Network
from onnxport.options.lidar import VoxelOptions
from onnxport.processing.points import GridStep, Voxelize
from onnxport.sources.lidar.checkpoint import Backbone
from onnxport.sources.lidar.configs import TrainingConfig
from onnxport.sources.lidar.settings import CHECK_CONFIG
from onnxport.sources.sparse import PRESETS, USUAL_LIMITS, network_grid

_OPTIONS = {"range": "point_range", "voxel_size": "voxel_size", "max_points": "max_points", "max_voxels": "max_voxels"}


def stated_grid(
    config: TrainingConfig, options: VoxelOptions, job: Job, channels: int | None, *, backbone_alone: bool = False
) -> GridStep:
    """`channels` is what the weights take. A backbone alone works on any range that has the same voxels."""
    stated, origin = config.framework.voxels(config.settings), config.settings.origin
    for key in ("voxel_size", "range") if options.preset else ():
        preset = PRESETS[str(options.preset)][key]
        if getattr(options, _OPTIONS[key]) is None and _differ(preset, stated[key]):
            raise OnnxportError(
                f"--preset {options.preset} has the {key.replace('_', ' ')} {_text(preset)}, "
                f"and {origin} states {_text(stated[key])}.",
                "Leave out --preset: the config gives the grid.",
            )
    for key, option in _OPTIONS.items():
        given = getattr(options, option)
        if given is not None and key in stated and _differ(given, stated[key]):
            conflict = f"{options.flag(option)} is {_text(given)}, and {origin} states {_text(stated[key])}."
            if key == "voxel_size" or (key == "range" and not backbone_alone):
                raise OnnxportError(conflict, "Leave it out: the config gives the grid.")
            job.warn(f"{conflict} The option was followed.")
        stated |= {key: given} if given is not None else {}
    defaults = USUAL_LIMITS | stated.pop("default_limits", {})
    for key in sorted(USUAL_LIMITS.keys() - stated.keys()):
        stated[key] = (PRESETS[options.preset] if options.preset else defaults)[key]
        assumed = f"{options.flag(key)} is assumed to be {stated[key]:,}, as {origin} sets no such limit."
        if backbone_alone or options.preset:
            job.warn(assumed)
        else:
            job.doubt_processing(f"{assumed} Give {options.flag(key)} the value that the detector was tested with.")
    for ambiguity in config.ambiguities:
        if backbone_alone and options.gives_grid:
            job.warn(ambiguity)
        else:
            job.doubt_processing(ambiguity)

    columns = stated.pop("columns", None) or list(range(channels or 4))
    if channels and channels != len(columns) and backbone_alone and not config.files:
        job.warn(f"The weights take points of {channels} columns, and {origin} loads {len(columns)}.")
        columns = list(range(channels))
    elif channels not in (None, len(columns)):
        raise OnnxportError(
            f"The weights take points of {channels} columns, and {origin} gives them {len(columns)}.", CHECK_CONFIG
        )
    try:
        return GridStep(**stated, channels=len(columns), columns=None if columns == [*range(len(columns))] else columns)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise OnnxportError(f"The voxel grid in {origin} is impossible: {cause}.", CHECK_CONFIG) from None


def configured_network(
    backbone: Backbone, config: TrainingConfig, options: VoxelOptions, job: Job, *, backbone_alone: bool = False
) -> tuple[Voxelize, Network]:
    setup, origin = config.framework.sparse_setup(config.settings), config.settings.origin
    grid = stated_grid(config, options, job, backbone.channels, backbone_alone=backbone_alone)
    step = Voxelize(**dict(grid), order=backbone.architecture.order)
    cells = setup.grid if setup.grid and not options.point_range else network_grid(step)
    if not _holds(cells, step):
        cause = f"has the sparse_shape {list(cells)}, which cannot hold its {list(step.grid)} voxels (z, y, x)"
        raise OnnxportError(f"The backbone in {origin} {cause}.", CHECK_CONFIG)
    return step, backbone.configured(setup, origin).network(cells)


def _holds(cells: Grid, step: Voxelize) -> bool:
    needed = step.grid if step.order == "zyx" else step.grid[::-1]
    return all(have >= need for have, need in zip(cells, needed, strict=True))


def _listed(value: Any) -> Sequence[float]:
    return value if isinstance(value, Sequence) else [value]


def _differ(first: Any, second: Any) -> bool:
    return not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(_listed(first), _listed(second), strict=True))


def _text(value: Any) -> str:
    return ",".join(f"{each:.10g}" for each in _listed(value))
