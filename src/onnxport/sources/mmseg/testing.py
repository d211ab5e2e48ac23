"""How a model was tested, from the config of either generation: normalisation, channel order and size.

Pipelines give sizes as (width, height). Everything else in a config gives them as (height, width).
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from onnxport.errors import OnnxportError
from onnxport.formats.python_config import Config, require_data
from onnxport.program.ports import Scale

Size = tuple[PositiveInt, PositiveInt]
_UNDERSTOOD = frozenset(
    {"LoadImageFromFile", "LoadImageFromNDArray", "LoadAnnotations", "MultiScaleFlipAug", "Resize", "RandomFlip"}
    | {"ResizeToMultiple", "Normalize", "ImageToTensor", "DefaultFormatBundle", "Collect", "PackSegInputs"}
)
_KEEP_PIXEL_VALUES = frozenset({"Pad", "ResizeShortestEdge", "ToTensor", "ToDataContainer"})


class Setup(BaseModel):
    """`mean` and `std` are in the order that the network sees."""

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
    try:
        return _read(config, path)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        cause = " ".join(str(error).split("[type=")[0].split())
        raise OnnxportError(
            f"The test settings in {path} make no sense: {type(error).__name__}: {cause}.",
            "Check the test pipeline, data_preprocessor and test_cfg. --cfg-options can fix them.",
        ) from None


def tested_dataset(config: Config) -> Config:
    """Top-level names such as `test_pipeline` are only variables, and can disagree with what was used."""
    data = config.get("data") or {}
    for dataset in (config.get("test_dataloader"), data.get("test"), config.get("val_dataloader"), data.get("val")):
        while dataset and not (isinstance(dataset, dict) and "pipeline" in dataset):
            wrapper = dataset[0] if isinstance(dataset, list | tuple) else dataset
            dataset = wrapper if wrapper is not dataset else wrapper.get("dataset") or wrapper.get("datasets")
        if dataset:
            return dict(dataset)
    return {"pipeline": config.get("test_pipeline") or []}


def _read(config: Config, path: Path) -> Setup:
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
        setup.mean, setup.std = (values and values[::-1] for values in (setup.mean, setup.std))
    if mean is not None or std is not None:
        old_mean, old_std = np.array(setup.mean or [0.0]), np.array(setup.std or [1.0])
        setup.mean, setup.std = (old_mean + old_std * mean).tolist(), (old_std * std).tolist()
