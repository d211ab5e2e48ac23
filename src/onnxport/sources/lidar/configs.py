"""Finding a checkpoint's training config, and telling whose it is. None is ever run."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxport.core.job import Job
from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import read_checkpoint
from onnxport.formats.files import read_text, require_content
from onnxport.formats.python_config import read_literal_config
from onnxport.formats.yaml_files import read_yaml
from onnxport.options.lidar import DetectorOptions
from onnxport.processing.lidar_boxes import Limits
from onnxport.sources.lidar.mmdet3d import epsilon_of
from onnxport.sources.lidar.mmdet3d_heads import MMDET3D
from onnxport.sources.lidar.openpcdet import OPENPCDET
from onnxport.sources.lidar.parts import Framework, SparseSetup
from onnxport.sources.lidar.settings import CHECK_CONFIG, Count, Section, Triple

_BASE = "_BASE_CONFIG_"
_GIVE_THE_DUMP = "Give --config the copy that training wrote into its work directory, which is plain data."


@dataclass(frozen=True)
class TrainingConfig:
    framework: Framework
    settings: Section
    files: list[Path] = field(default_factory=list)
    """Empty for one that is stored in the checkpoint."""
    version: str = ""
    """Of mmdet3d, where the checkpoint states it."""
    ambiguities: list[str] = field(default_factory=list)
    """Where the search for a base config found files that differ."""


def find_config(checkpoint: Path, options: DetectorOptions) -> TrainingConfig | None:
    """That of --config, or else the one that the checkpoint holds."""
    if path := options.config:
        require_content(path, "a config")
        if path.suffix.lower() == ".py":
            return _of(read_literal_config(read_text(path), path, _GIVE_THE_DUMP), str(path), [path])
        files, ambiguities = [path], list[str]()
        try:
            values = _merged({}, _read_yaml(path), files, ambiguities)
            return replace(_of(values, str(path), files), ambiguities=ambiguities)
        except RecursionError:
            raise OnnxportError(f"{path} refers to itself.", CHECK_CONFIG) from None
    content = read_checkpoint(checkpoint)
    meta = content.get("meta") if isinstance(content, Mapping) else None
    text = meta.get("cfg", meta.get("config")) if isinstance(meta, Mapping) else None
    if not (meta and isinstance(text, str) and text.strip()):
        return None
    values = read_literal_config(text, checkpoint, _GIVE_THE_DUMP)
    return _of(values, f"the config inside {checkpoint}", [], str(meta.get("mmdet3d_version", "")))


def config_option(checkpoint: Path, job: Job) -> list[str]:
    """Empty if the checkpoint holds a config that can be read."""
    with suppress(OnnxportError):
        if find_config(checkpoint, DetectorOptions()):
            return []
    return ["--config", "TRAINING_CONFIG"]


def _of(values: dict[str, Any], origin: str, files: list[Path], version: str = "") -> TrainingConfig:
    if not values.keys() & {"MODEL", "model", "voxel_generator"}:
        raise OnnxportError(f"There is no MODEL in {origin}, so it describes no detector.", CHECK_CONFIG)
    is_openpcdet = bool(values.keys() & {"MODEL", "DATA_CONFIG"})
    framework = OPENPCDET if is_openpcdet else _DET3D if "voxel_generator" in values else MMDET3D
    return TrainingConfig(framework, Section(values, origin), files, version)


def _read_yaml(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise OnnxportError(f"{path} holds no settings.", CHECK_CONFIG)
    return values


def _merged(config: dict[str, Any], new: dict[str, Any], files: list[Path], ambiguities: list[str]) -> dict[str, Any]:
    """As in OpenPCDet: a base comes first and has no base of its own, mappings merge, and lists are replaced."""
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
    """OpenPCDet looks in its working directory, which is tools/: above a config, or beside the output's copy of it."""
    relative, above = Path(name.replace("\\", "/")), config.absolute().parents
    if relative.is_absolute() and relative.is_file():
        return relative
    folders = [Path(), *(folder for each in above for folder in (each, each / "tools"))]
    found = [path for path in (*(folder / relative for folder in folders), above[0] / relative.name) if path.is_file()]
    found = [path for path in found if not path.samefile(config)]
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
    most = generator.get("max_voxel_num", Count | tuple[Count, Count])
    return {
        "range": generator.get("range", Limits),
        "voxel_size": generator.get("voxel_size", Triple),
        "max_points": generator.get("max_points_in_voxel", Count),
        "max_voxels": most if isinstance(most, int) else most[1],
    }


def _det3d_setup(config: Section) -> SparseSetup:
    backbone = config.part("model", optional=True).part("backbone", optional=True)
    return SparseSetup(epsilon=epsilon_of(backbone))


_DET3D = Framework("det3d", _det3d_voxels, _det3d_setup)
