"""timm's models, with the transform that timm makes for evaluation."""

import math
from typing import Any

import torch
from PIL import Image

from onnxport.core.job import Job
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.processing import Array
from onnxport.processing.image import ResampleAndCrop
from onnxport.sources.hub.network import Network, TorchTensors, given_shape
from onnxport.sources.hub.options import HubOptions
from onnxport.sources.hub.pictures import Preparation, filter_of, odd_pictures, unknown_preparation


def network(folder: HubFolder, options: HubOptions, job: Job) -> Network:
    """Open a timm model, with our steps for its evaluation transform."""
    import timm.data

    if not timm.is_model(name := str(folder.config["architecture"])):
        raise OnnxportError(f"{folder.name} is a {name}, which timm {timm.__version__} does not have.", "Upgrade timm.")
    folder.weights()  # timm takes a pickle only where there is no model.safetensors.
    model = timm.create_model(f"local-dir:{folder.path}", pretrained=True).float().eval()
    settings = timm.data.resolve_model_data_config(model)
    if settings["input_size"][0] != 3:
        raise unknown_preparation(folder, f"{settings['input_size'][0]} channels")
    shape = given_shape(folder, options, 4, "288x288") or [1, *settings["input_size"]]
    for_testing = timm.data.resolve_model_data_config(model, use_test_size=True)
    if tuple(shape[1:]) == tuple(for_testing["input_size"]) != tuple(settings["input_size"]):
        settings = for_testing  # That size has a crop of its own.
    settings["input_size"] = tuple(shape[1:])
    preparation = _preparation(settings, folder)
    transform = timm.data.create_transform(**settings)
    output = "logits" if model.num_classes else "embedding"

    def prepare(pixels: Array) -> TorchTensors:
        return {"pixel_values": torch.stack([transform(Image.fromarray(each)) for each in pixels])}

    return Network(
        model,
        lambda model, inputs: {output: model(inputs["pixel_values"])},
        {"pixel_values": preparation.example(shape[0])},
        preparation.port,
        prepare,
        odd_pictures,
        classes=_class_names(model),
    )


def _preparation(settings: dict[str, Any], folder: HubFolder) -> Preparation:
    from timm.data.transforms import str_to_pil_interp

    height, width = settings["input_size"][1:]
    high, wide = (math.floor(side / settings["crop_pct"]) for side in (height, width))
    is_squashed = settings["crop_mode"] == "squash"
    if settings["crop_mode"] == "border" or high < height or not (is_squashed or high == wide):
        raise unknown_preparation(folder, "pictures that are padded, or cropped to a shape that is not square")
    resize = ResampleAndCrop(
        height=height,
        width=width,
        resized=(high, wide) if is_squashed else high,
        kernel=filter_of(str_to_pil_interp(settings["interpolation"])),
        crop_rounding="even",
    )
    mean, std = ([float(f"{255 * value:.10g}") for value in settings[name]] for name in ("mean", "std"))
    return Preparation(resize, mean, std)


def _class_names(model: Any) -> list[str] | None:
    """Return the model's own class names, or timm's for a model with as many classes as an ImageNet set."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if names := model.pretrained_cfg.get("label_names"):
        listed = [names.get(str(index), index) for index in range(len(names))] if isinstance(names, dict) else names
        return [str(name) for name in listed] if len(listed) == model.num_classes else None
    subset = infer_imagenet_subset(model)
    return list(map(ImageNetInfo(subset).index_to_description, range(model.num_classes))) if subset else None
