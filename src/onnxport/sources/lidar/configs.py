"""Finding a checkpoint's training config, telling whose it is, and reading its voxel grid. No config is ever run."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from onnxport.core.job import Job
from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import read_checkpoint
from onnxport.formats.files import read_text, require_content
from onnxport.formats.python_config import read_literal_config
from onnxport.formats.sparse import Grid, Network
from onnxport.formats.yaml_files import read_yaml
from onnxport.options.lidar import DetectorOptions, VoxelOptions
from onnxport.processing.lidar_boxes import Limits
from onnxport.processing.points import GridStep, Voxelize
from onnxport.sources.lidar.backbones import Backbone, SparseSetup
from onnxport.sources.lidar.mmdet3d import epsilon_of
from onnxport.sources.lidar.mmdet3d_heads import MMDET3D
from onnxport.sources.lidar.openpcdet import OPENPCDET
from onnxport.sources.lidar.parts import Framework
from onnxport.sources.lidar.settings import CHECK_CONFIG, Count, Section, Triple
from onnxport.sources.sparse import PRESETS, USUAL_LIMITS, network_grid

_BASE = "_BASE_CONFIG_"
_GIVE_THE_DUMP = "Give --config the copy that training wrote into its work directory, which is plain data."
_OPTIONS = {"range": "point_range", "voxel_size": "voxel_size", "max_points": "max_points", "max_voxels": "max_voxels"}


@dataclass(frozen=True)
class TrainingConfig:
    framework: Framework
    settings: Section
    files: list[Path] = field(default_factory=list)
    """Empty for one that is stored in the checkpoint."""
    version: str = ""
    """The version of mmdet3d, where the checkpoint states it."""
    ambiguities: list[str] = field(default_factory=list)
    """A sentence for each base config for which the search found files that differ."""


def find_config(checkpoint: Path, options: DetectorOptions) -> TrainingConfig | None:
    """Read the config that --config names, or else the one that the checkpoint holds, if any."""
    if path := options.config:
        require_content(path, "a config")
        if path.suffix.lower() == ".py":
            return _training_config(read_literal_config(read_text(path), path, _GIVE_THE_DUMP), str(path), [path])
        files = [path]
        ambiguities: list[str] = []
        try:
            values = _merged({}, _read_yaml(path), files, ambiguities)
            return replace(_training_config(values, str(path), files), ambiguities=ambiguities)
        except RecursionError:
            raise OnnxportError(f"{path} refers to itself.", CHECK_CONFIG) from None
    content = read_checkpoint(checkpoint)
    meta = content.get("meta") if isinstance(content, Mapping) else None
    text = meta.get("cfg", meta.get("config")) if isinstance(meta, Mapping) else None
    if not (meta and isinstance(text, str) and text.strip()):
        return None
    values = read_literal_config(text, checkpoint, _GIVE_THE_DUMP)
    return _training_config(values, f"the config inside {checkpoint}", [], str(meta.get("mmdet3d_version", "")))


def config_option(checkpoint: Path) -> list[str]:
    """Return the --config for a suggested command, or nothing if the checkpoint holds a config that can be read."""
    with suppress(OnnxportError):
        if find_config(checkpoint, DetectorOptions()):
            return []
    return ["--config", "TRAINING_CONFIG"]


def _training_config(values: dict[str, Any], origin: str, files: list[Path], version: str = "") -> TrainingConfig:
    if not values.keys() & {"MODEL", "model", "voxel_generator"}:
        raise OnnxportError(f"There is no MODEL in {origin}, so it describes no detector.", CHECK_CONFIG)
    if values.keys() & {"MODEL", "DATA_CONFIG"}:
        framework = OPENPCDET
    elif "voxel_generator" in values:
        framework = _DET3D
    else:
        framework = MMDET3D
    return TrainingConfig(framework, Section(values, origin), files, version)


def _read_yaml(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise OnnxportError(f"{path} holds no settings.", CHECK_CONFIG)
    return values


def _merged(config: dict[str, Any], new: dict[str, Any], files: list[Path], ambiguities: list[str]) -> dict[str, Any]:
    """Merge `new` into `config` as OpenPCDet does. The base configs that it reads are added to `files`.

    A base comes first and has no base of its own, mappings merge, and lists are replaced.
    """
    config = dict(config)
    if _BASE in new:
        files.append(_find_base(str(new[_BASE]), files[0], ambiguities))
        config |= _read_yaml(files[-1])
    for key, value in new.items():
        before = config[key] if isinstance(config.get(key), dict) else {}
        config[key] = _merged(before, value, files, ambiguities) if isinstance(value, dict) else value
    config.pop(_BASE, None)
    return config


def _find_base(name: str, config: Path, ambiguities: list[str]) -> Path:
    """Find the base config `name`. If files that differ are found, note that in `ambiguities`.

    OpenPCDet looks in its working directory, which is tools/: above a config, or beside the output's copy of it.
    """
    relative, above = Path(name.replace("\\", "/")), config.absolute().parents
    if relative.is_absolute() and relative.is_file():
        return relative
    folders = [Path(), *(folder for each in above for folder in (each, each / "tools"))]
    places = [*(folder / relative for folder in folders), above[0] / relative.name]
    found = [path for path in places if path.is_file() and not path.samefile(config)]
    if not found:
        raise OnnxportError(
            f"{config} builds on {name} ({_BASE}), which is not beside it, above it or in the working directory.",
            f"Run this in OpenPCDet's tools folder, or copy {relative.name} beside the config.",
        )
    settings = _read_yaml(found[0])
    if others := [path for path in found[1:] if read_yaml(path) != settings]:
        ambiguities.append(
            f"{_BASE} was read from {found[0]}, and {others[0]} differs from it. "
            f"In the file that you give with --config, set {_BASE} to the full path of the one that training used."
        )
    return found[0]


def _det3d_voxels(config: Section) -> dict[str, Any]:
    generator = config.part("voxel_generator")
    max_voxels = generator.get("max_voxel_num", Count | tuple[Count, Count])
    return {
        "range": generator.get("range", Limits),
        "voxel_size": generator.get("voxel_size", Triple),
        "max_points": generator.get("max_points_in_voxel", Count),
        "max_voxels": max_voxels if isinstance(max_voxels, int) else max_voxels[1],
    }


def _det3d_setup(config: Section) -> SparseSetup:
    backbone = config.part("model", optional=True).part("backbone", optional=True)
    return SparseSetup(epsilon=epsilon_of(backbone))


_DET3D = Framework("det3d", _det3d_voxels, _det3d_setup)


def stated_grid(
    config: TrainingConfig, options: VoxelOptions, job: Job, channels: int | None, *, backbone_alone: bool = False
) -> GridStep:
    """Return the voxel grid of a config, checked against the options that also speak of it.

    `channels` is what the weights take. With `backbone_alone`, any range that has the same voxels works.
    """
    stated, origin = config.framework.voxels(config.settings), config.settings.origin
    for key in ("voxel_size", "range"):
        preset = PRESETS[options.preset][key] if options.preset else None
        if preset and getattr(options, _OPTIONS[key]) is None and _differ(preset, stated[key]):
            raise OnnxportError(
                f"--preset {options.preset} has the {key.replace('_', ' ')} {_text(preset)}, "
                f"and {origin} states {_text(stated[key])}.",
                "Leave out --preset: the config gives the grid.",
            )
    for key, option in _OPTIONS.items():
        given = getattr(options, option)
        if given is None:
            continue
        if key in stated and _differ(given, stated[key]):
            conflict = f"{options.flag(option)} is {_text(given)}, and {origin} states {_text(stated[key])}."
            if key == "voxel_size" or (key == "range" and not backbone_alone):
                raise OnnxportError(conflict, "Leave it out: the config gives the grid.")
            job.warn(f"{conflict} The option was followed.")
        stated[key] = given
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
        return GridStep(
            **stated, channels=len(columns), columns=None if columns == list(range(len(columns))) else columns
        )
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise OnnxportError(f"The voxel grid in {origin} is impossible: {cause}.", CHECK_CONFIG) from None


def configured_network(
    backbone: Backbone, config: TrainingConfig, options: VoxelOptions, job: Job, *, backbone_alone: bool = False
) -> tuple[Voxelize, Network]:
    """Return the voxelising step and the sparse network, as the config sets them up."""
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
