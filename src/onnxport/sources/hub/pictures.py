"""transformers' models for pictures: the settings of their image processor as our processing steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
import torch
from PIL import Image

from onnxport.core.job import Job
from onnxport.core.running import Sample
from onnxport.data.generated import generate_picture
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.processing import Array, Resize
from onnxport.processing.image import Filter, ResampleAndCrop, ResampleWithin
from onnxport.program.images import as_image
from onnxport.program.ports import Input
from onnxport.sources.hub.libraries import LOCAL_ONLY, open_model, require_file
from onnxport.sources.hub.network import Network, TorchTensors, class_names, given_shape, logits
from onnxport.sources.hub.options import HubOptions

_CONVNEXT_STRETCHES_FROM = 384
_LEVIT_ENLARGES_BY = 256 / 224
_ROUNDING_LEVELS = 2
"""Of 255. Pillow rounds after each of its two passes, and torchvision may do so too."""
_ODD_SIZES = ((333, 501), (619, 410), (97, 131), (211, 640))
"""Wide and tall, shrunk and enlarged, and with margins that are not whole."""


@dataclass(frozen=True)
class Preparation:
    resize: ResampleAndCrop | ResampleWithin
    mean: list[float]
    std: list[float]
    """Both on the 0-255 scale."""
    order: Literal["rgb", "bgr"] = "rgb"

    def port(self, port: Input, name: str) -> Input:
        image = as_image(port, self.mean, self.std, self.order)
        image.preprocess = [self.resize, *(step for step in image.preprocess if not isinstance(step, Resize))]
        return image

    def example(self, batch: int) -> Any:
        picture = self.resize.apply(np.zeros((1, *_ODD_SIZES[0], 3), np.uint8))
        return torch.rand(batch, 3, *picture.shape[1:3], generator=torch.Generator().manual_seed(0))


def classifier(folder: HubFolder, options: HubOptions, job: Job) -> Network:
    processor = open_processor(folder)
    preparation = preparation_of(processor, folder)
    batch = own_size_batch(folder, options, preparation)
    model, _ = open_model(folder, "AutoModelForImageClassification")
    network = picture_network(model, logits, processor, preparation, batch)
    network.classes = class_names(model.config)
    return network


def encoder(folder: HubFolder, options: HubOptions, job: Job) -> Network:
    processor = open_processor(folder)
    preparation = preparation_of(processor, folder)
    batch = own_size_batch(folder, options, preparation)
    model, has_pooler = open_model(folder, "AutoModel", optional="pooler.")
    with torch.no_grad():
        found = model(pixel_values=preparation.example(1))
    is_pooled = has_pooler and found.get("pooler_output") is not None
    if not is_pooled:
        if not any("cls_token" in name for name, _ in model.named_parameters()):
            raise OnnxportError(
                f"{folder.name} has neither a pooled output nor a class token, so it gives no vector for a picture.",
                "Pool its output in a function that returns (module, example_inputs), and export file.py:function.",
            )
        job.warn("The model has no trained pooler, so its class token is taken as the embedding.")

    def embedding(model: Any, inputs: TorchTensors) -> TorchTensors:
        outputs = model(**inputs)
        return {"embedding": outputs.pooler_output.flatten(1) if is_pooled else outputs.last_hidden_state[:, 0]}

    return picture_network(model, embedding, processor, preparation, batch)


def picture_network(
    model: Any,
    outputs: Callable[[Any, TorchTensors], TorchTensors],
    processor: Any,
    preparation: Preparation,
    batch: int,
) -> Network:
    def prepare(pixels: Array) -> TorchTensors:
        own = _processed(processor, pixels)
        return own if processor.backend == "pil" else _rounded_like_pillow(own, processor, pixels, preparation)

    return Network(
        model, outputs, {"pixel_values": preparation.example(batch)}, preparation.port, prepare, odd_pictures
    )


def _processed(processor: Any, pixels: Array, **settings: bool) -> TorchTensors:
    return dict(processor(images=[*map(Image.fromarray, pixels)], return_tensors="pt", **settings))


def _rounded_like_pillow(own: TorchTensors, processor: Any, pixels: Array, preparation: Preparation) -> TorchTensors:
    """The processor's result with Pillow's resize in place of its own, if only rounding separates the two.

    DINOv3's has no Pillow back end, and resizes floats. A device takes whole pixels.
    """
    rounded = _processed(processor, preparation.resize.apply(pixels), do_resize=False, do_center_crop=False)
    theirs, ours = own["pixel_values"], rounded["pixel_values"]
    if theirs.shape != ours.shape:
        return own
    levels = (theirs - ours).abs() * torch.tensor(preparation.std).reshape(3, 1, 1)
    return rounded if levels.max() <= _ROUNDING_LEVELS else own


def odd_pictures(ports: list[Input]) -> list[Sample]:
    (port,), random = ports, np.random.default_rng(0)
    pictures = [generate_picture(port, (1, 3, *size), 12, random) for size in _ODD_SIZES]
    return [
        Sample("generated: a picture of {}x{}".format(*pixels.shape[1:3]), {port.key: pixels}, generated=True)
        for pixels in pictures
    ]


def open_processor(folder: HubFolder) -> Any:
    """The one that uses Pillow, if there is one. That of torchvision rounds otherwise, and is not always there."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    require_file(folder, ("preprocessor_config.json", "processor_config.json"), "image processor")
    if folder.config.get("num_channels", 3) != 3:
        raise unknown_preparation(folder, f"{folder.config['num_channels']} channels")
    return AutoImageProcessor.from_pretrained(folder.path, backend="pil", **LOCAL_ONLY)


def preparation_of(processor: Any, folder: HubFolder) -> Preparation:
    """From the processor and not from its file, which leaves out the defaults of its class."""
    scale = processor.rescale_factor if processor.do_rescale else 1.0
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    # EfficientNet's can subtract 1 after scaling, and divide by the std a second time.
    if processor.do_rescale and getattr(processor, "rescale_offset", False):
        mean = np.add(mean, 1)
    if getattr(processor, "include_top", False):
        std = np.multiply(std, processor.image_std)
    mean, std = ([float(f"{value / scale:.10g}") for value in np.broadcast_to(each, 3)] for each in (mean, std))
    if getattr(processor, "do_flip_channel_order", False):
        return Preparation(_resize_of(processor, folder), mean[::-1], std[::-1], "bgr")
    return Preparation(_resize_of(processor, folder), mean, std)


def _resize_of(processor: Any, folder: HubFolder) -> ResampleAndCrop | ResampleWithin:
    size, crop = processor.size, processor.crop_size if processor.do_center_crop else None
    if not processor.do_resize:
        raise unknown_preparation(folder, "pictures that are not resized")
    kernel = filter_of(processor.resample)
    if size.shortest_edge and size.longest_edge and not crop:
        return ResampleWithin(shorter=size.shortest_edge, longer=size.longest_edge, kernel=kernel)
    resized = size.shortest_edge or (size.height, size.width)
    if size.shortest_edge and type(processor).__name__.startswith("Levit"):
        resized = int(_LEVIT_ENLARGES_BY * size.shortest_edge)
    height, width = (crop.height, crop.width) if crop else (size.height, size.width)
    if getattr(processor, "crop_pct", None) and size.shortest_edge:
        height, width = (height or size.shortest_edge), (width or size.shortest_edge)
        stretches = not crop and size.shortest_edge >= _CONVNEXT_STRETCHES_FROM
        resized = (height, width) if stretches else int(size.shortest_edge / processor.crop_pct)
    if not height or not width or (np.array(resized or 0, float) < (height, width)).any():
        raise unknown_preparation(folder, "pictures that are padded or have no fixed size")
    return ResampleAndCrop(height=height, width=width, resized=resized, kernel=kernel)


def filter_of(resample: int) -> Filter:
    return cast(Filter, Image.Resampling(resample).name.lower())


def own_size_batch(folder: HubFolder, options: HubOptions, preparation: Preparation) -> int:
    """For a model that was trained at one size, --shape can only give the batch."""
    own = [*preparation.example(1).shape]
    shape = given_shape(folder, options, 4, "x".join(map(str, own))) or own
    if shape[1:] != own[1:]:
        raise OnnxportError(
            f"--shape gives {shape[2]}x{shape[3]}, and the image processor of {folder.name} gives {own[2]}x{own[3]}.",
            "Leave out --shape.",
        )
    return shape[0]


def unknown_preparation(folder: HubFolder, what: str) -> OnnxportError:
    return OnnxportError(
        f"{folder.name} takes {what}, and onnxport has no processing step for that.",
        "Load it in a function that returns (module, example_inputs), and export file.py:function.",
    )
