"""MMSegmentation's checkpoints and configs, and how a model was tested, as far as they can be read without it."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import StoredTensor, looks_like_checkpoint, read_checkpoint, state_dict_of
from onnxport.formats.files import head
from onnxport.formats.python_config import Config, read_literal_config, require_data
from onnxport.program.ports import Scale

_CONFIG = re.compile(rb"^_base_\s*=|^with read_base\(|^model\s*=\s*(dict\(|\{)[\s\S]*decode_head", re.MULTILINE)
_FOR_TRAINING = ("auxiliary_head.", "decode_head.loss_decode.")
Size = tuple[PositiveInt, PositiveInt]
_UNDERSTOOD = frozenset(
    {"LoadImageFromFile", "LoadImageFromNDArray", "LoadAnnotations", "MultiScaleFlipAug", "Resize", "RandomFlip"}
    | {"ResizeToMultiple", "Normalize", "ImageToTensor", "DefaultFormatBundle", "Collect", "PackSegInputs"}
)
_KEEP_PIXEL_VALUES = frozenset({"Pad", "ResizeShortestEdge", "ToTensor", "ToDataContainer"})


@dataclass(frozen=True)
class Checkpoint:
    """What an export needs of a checkpoint. Versions 0.x and 1.x keep these facts under different keys."""

    path: Path
    weights: dict[str, StoredTensor]
    config_text: str | None
    classes: Any
    palette: Any

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        content = read_checkpoint(path)
        meta = section(content, "meta")
        text, dataset = meta.get("cfg", meta.get("config")), section(meta, "dataset_meta")
        return cls(
            path,
            {name: weight for name, weight in state_dict_of(content).items() if not name.startswith(_FOR_TRAINING)},
            text if isinstance(text, str) else None,
            dataset.get("classes", meta.get("CLASSES")),
            dataset.get("palette", meta.get("PALETTE")),
        )

    def config(self) -> Config:
        if not self.config_text:
            raise OnnxportError(f"{self.path} does not hold its config.", "Give the config file with --config.")
        return read_literal_config(self.config_text, self.path)


def section(parent: Any, key: str) -> Mapping[str, Any]:
    """Return the mapping under `key`, or an empty one."""
    found = parent.get(key) if isinstance(parent, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def is_checkpoint(path: Path) -> bool:
    if not looks_like_checkpoint(path):
        return False
    try:
        parts = {name.partition(".")[0] for name in state_dict_of(read_checkpoint(path))}
    except OnnxportError:
        return False  # The PyTorch source says what is wrong with it.
    return {"backbone", "decode_head"} <= parts


def is_config(path: Path) -> bool:
    return path.suffix == ".py" and path.is_file() and bool(_CONFIG.search(head(path, 1 << 20)))


def describe(path: Path) -> dict[str, Any]:
    """Return what `inspect` shows of a checkpoint or a config."""
    if is_config(path):
        return {"form": "config, which is run when it is exported", "next_step": "Give its weights with --checkpoint."}
    checkpoint = Checkpoint.read(path)
    facts: dict[str, Any] = {
        "form": "checkpoint",
        "size": path.stat().st_size,
        "parameters": sum(math.prod(weight.shape) for weight in checkpoint.weights.values()),
    }
    if isinstance(checkpoint.classes, list | tuple):
        facts["classes"] = [name for name in checkpoint.classes if isinstance(name, str)]
    with suppress(OnnxportError):
        config = checkpoint.config()
        setup = read_test_setup(config, path)
        return facts | architecture(config) | setup.model_dump(mode="json", exclude_defaults=True)
    return facts | {"next_step": "It holds no config that can be read as data. Give the config file with --config."}


def architecture(config: Config) -> dict[str, str]:
    """Return the type names of the backbone, the neck and the head."""

    def names(part: Any) -> str:
        kinds = [each.get("type") for each in (part if isinstance(part, list) else [part]) if isinstance(each, dict)]
        return ", ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)

    model = section(config, "model")
    return {key: names(model[key]) for key in ("backbone", "neck", "decode_head") if model.get(key)}


class Setup(BaseModel):
    """How a model was tested. `mean` and `std` are in the order that the network sees."""

    model_config = ConfigDict(validate_assignment=True, allow_inf_nan=False)

    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    channel_order: Literal["rgb", "bgr"]
    scale: Scale | None = None
    window: Size | None = None
    stride: Size | None = None
    padded_size: Size | None = None
    size_divisor: PositiveInt = 1
    training_crop: Size | None = None
    other_transforms: list[str] = []

    @property
    def changes_pixels(self) -> bool:
        """Whether any of the other transforms may change more than the picture's size or container."""
        return not _KEEP_PIXEL_VALUES.issuperset(self.other_transforms)


def read_test_setup(config: Config, path: Path) -> Setup:
    """Read the normalisation, the channel order and the size from a config of either generation.

    Pipelines give sizes as (width, height). Everything else in a config gives them as (height, width).
    """
    try:
        return _read_setup(config, path)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        cause = " ".join(str(error).split("[type=")[0].split())
        raise OnnxportError(
            f"The test settings in {path} make no sense: {type(error).__name__}: {cause}.",
            "Check the test pipeline, data_preprocessor and test_cfg. --cfg-options can fix them.",
        ) from None


def tested_dataset(config: Config) -> Config:
    """Return the config of the data set that the model was tested on, with its pipeline.

    Top-level names such as `test_pipeline` are only variables, and can disagree with what was used.
    """
    data = config.get("data") or {}
    for dataset in (config.get("test_dataloader"), data.get("test"), config.get("val_dataloader"), data.get("val")):
        while dataset and not (isinstance(dataset, dict) and "pipeline" in dataset):
            if isinstance(dataset, list | tuple):
                dataset = dataset[0]
            else:
                dataset = dataset.get("dataset") or dataset.get("datasets")
        if dataset:
            return dict(dataset)
    return {"pipeline": config.get("test_pipeline") or []}


def _read_setup(config: Config, path: Path) -> Setup:
    model = config["model"]
    pipeline = tested_dataset(config)["pipeline"]
    preprocessor = model.get("data_preprocessor") or config.get("data_preprocessor") or {}
    test = model.get("test_cfg") or config.get("test_cfg") or {}
    require_data([pipeline, preprocessor, test], path)

    setup = Setup(channel_order="bgr")  # As OpenCV loads a file.
    for kind, step in _transforms(pipeline):
        if kind == "Normalize":
            _normalize(setup, step["mean"], step["std"], swap=step.get("to_rgb", True))
        elif kind == "ResizeToMultiple":
            setup.size_divisor = step.get("size_divisor", 32)
        elif kind not in _UNDERSTOOD:
            setup.other_transforms = [*setup.other_transforms, kind]
        if kind in ("Resize", "MultiScaleFlipAug"):
            _resize(setup, kind, step)
    if not pipeline and not preprocessor and (usual := config.get("img_norm_cfg")):
        _normalize(setup, usual["mean"], usual["std"], swap=usual.get("to_rgb", True))
    swap = preprocessor.get("bgr_to_rgb") or preprocessor.get("rgb_to_bgr")
    _normalize(setup, preprocessor.get("mean"), preprocessor.get("std"), swap=swap)

    padding = preprocessor.get("test_cfg") or {}
    setup.padded_size = padding.get("size")
    setup.size_divisor = padding.get("size_divisor") or setup.size_divisor
    setup.training_crop = _pair(preprocessor.get("size") or config.get("crop_size"))
    if test.get("mode") == "slide":
        setup.window, setup.stride = _pair(test["crop_size"]), _pair(test["stride"])
    return setup


def _transforms(pipeline: Any) -> Iterator[tuple[str, Config]]:
    for step in pipeline:
        yield getattr(step["type"], "__name__", str(step["type"])).rpartition(".")[2], step
        if step.get("transforms") and isinstance(step["transforms"][0], dict):
            yield from _transforms(step["transforms"])


def _pair(size: Any) -> Any:
    return (size, size) if isinstance(size, int) else size


def _resize(setup: Setup, kind: str, step: Config) -> None:
    size = _pair(step.get("scale") or step.get("img_scale"))
    if size:
        width, height = size[0] if isinstance(size[0], list | tuple) else size
        setup.scale = Scale(height=height, width=width, keep_ratio=False)
    if setup.scale and kind == "Resize":
        setup.scale.keep_ratio = bool(step.get("keep_ratio", "scale" not in step))  # The default changed in 1.x.


def _normalize(setup: Setup, mean: Any, std: Any, *, swap: Any) -> None:
    """Add one stage, which swaps the channels and then normalises, to those before it."""
    if swap:
        setup.channel_order = "rgb" if setup.channel_order == "bgr" else "bgr"
        if setup.mean:
            setup.mean = setup.mean[::-1]
        if setup.std:
            setup.std = setup.std[::-1]
    if mean is not None or std is not None:
        old_mean, old_std = np.array(setup.mean or [0.0]), np.array(setup.std or [1.0])
        setup.mean, setup.std = (old_mean + old_std * mean).tolist(), (old_std * std).tolist()
