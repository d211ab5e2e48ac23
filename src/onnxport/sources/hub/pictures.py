"""transformers' models for pictures: the settings of their image processor as our processing steps."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, cast

import numpy as np
import torch
from PIL import Image

from onnxport.core.job import Job
from onnxport.core.running import Sample
from onnxport.data.generated import generate_picture
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.processing import Array, Resize, Tensors
from onnxport.processing.boxes import NonMaxSuppression
from onnxport.processing.decoders import DecodeDetr
from onnxport.processing.image import Filter, ResampleAndCrop, ResampleWithin
from onnxport.program.images import as_image
from onnxport.program.ports import Input
from onnxport.sources.hub.network import (
    LOCAL_ONLY,
    Decoding,
    Network,
    TorchTensors,
    class_names,
    given_shape,
    logits,
    open_model,
    require_file,
)
from onnxport.sources.hub.options import HubOptions

_CONVNEXT_STRETCHES_FROM = 384
_LEVIT_ENLARGES_BY = 256 / 224
_ROUNDING_LEVELS = 2
"""Of 255. Pillow rounds after each of its two passes, and torchvision may do so too."""
_ODD_SIZES = ((333, 501), (619, 410), (97, 131), (211, 640))
"""Wide and tall, shrunk and enlarged, and with margins that are not whole."""
_DETR_THRESHOLD = 0.5
_DETR_OUTPUTS = ["logits", "pred_boxes"]


@dataclass(frozen=True)
class Preparation:
    """How a picture becomes the model's input."""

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
    """Open one of transformers' image classifiers."""
    processor = open_processor(folder)
    preparation = preparation_of(processor, folder)
    batch = own_size_batch(folder, options, preparation)
    model, _ = open_model(folder, "AutoModelForImageClassification")
    network = picture_network(model, logits, processor, preparation, batch)
    network.classes = class_names(model.config)
    return network


def encoder(folder: HubFolder, options: HubOptions, job: Job) -> Network:
    """Open an image model whose pooled output, or else class token, is the embedding."""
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
    """Describe a model for pictures. `outputs` calls it, and `preparation` is our form of `processor`."""

    def prepare(pixels: Array) -> TorchTensors:
        own = _processed(processor, pixels)
        return own if processor.backend == "pil" else _rounded_like_pillow(own, processor, pixels, preparation)

    return Network(
        model, outputs, {"pixel_values": preparation.example(batch)}, preparation.port, prepare, odd_pictures
    )


def _processed(processor: Any, pixels: Array, **settings: bool) -> TorchTensors:
    return dict(processor(images=[Image.fromarray(each) for each in pixels], return_tensors="pt", **settings))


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
    """Generate pictures of the sizes at which a wrong resize or crop shows."""
    (port,) = ports
    random = np.random.default_rng(0)
    pictures = [generate_picture(port, (1, 3, *size), 12, random) for size in _ODD_SIZES]
    return [
        Sample("generated: a picture of {}x{}".format(*pixels.shape[1:3]), {port.key: pixels}, generated=True)
        for pixels in pictures
    ]


def open_processor(folder: HubFolder) -> Any:
    """Open the image processor that uses Pillow, if there is one.

    That of torchvision rounds otherwise, and is not always there.
    """
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    require_file(folder, ("preprocessor_config.json", "processor_config.json"), "image processor")
    if folder.config.get("num_channels", 3) != 3:
        raise unknown_preparation(folder, f"{folder.config['num_channels']} channels")
    return AutoImageProcessor.from_pretrained(folder.path, backend="pil", **LOCAL_ONLY)


def preparation_of(processor: Any, folder: HubFolder) -> Preparation:
    """Read the preprocessing from the processor. Its file would leave out the defaults of its class."""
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
    size = processor.size
    crop = processor.crop_size if processor.do_center_crop else None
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
    """Return the batch size for a model that was trained at one size. Raises if --shape gives another size."""
    own = list(preparation.example(1).shape)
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


def detector(folder: HubFolder, options: HubOptions, job: Job) -> Network:
    """Open a DETR, which gives a box and a class for each query, with a last class for "no object"."""
    from transformers.image_utils import SizeDict

    processor = open_processor(folder)
    shape = given_shape(folder, options, 4, "800x1066")
    if shape:
        processor.size = SizeDict(height=shape[2], width=shape[3])
    preparation = preparation_of(processor, folder)
    is_dynamic = isinstance(preparation.resize, ResampleWithin)
    if is_dynamic and job.constraints.static_shapes:
        raise OnnxportError(
            f"{folder.name} keeps the proportions of each picture, and {job.constraints.target} needs one size.",
            "Give the height and the width to stretch pictures to, such as --shape 800x1066",
        )
    model, _ = open_model(folder, "AutoModelForObjectDetection")
    network = picture_network(model, _detr_outputs, processor, preparation, shape[0] if shape else 1)
    network.dynamic_axes = {2: "height", 3: "width"} if is_dynamic else {}
    network.classes = class_names(model.config)
    network.decoding = _detr_decoding(processor, model.config, options)
    return network


def _detr_outputs(model: Any, inputs: TorchTensors) -> TorchTensors:
    """Call the model, and keep its logits and boxes.

    The graph has no `pixel_mask`, which only matters where pictures of several sizes share a batch.
    """
    outputs = model(**inputs)
    return {name: outputs[name] for name in _DETR_OUTPUTS}


def _detr_decoding(processor: Any, config: Any, options: HubOptions) -> Decoding:
    queries = config.num_queries
    threshold = _DETR_THRESHOLD if options.score_threshold is None else options.score_threshold
    names = options.output_names or _DETR_OUTPUTS
    keep = NonMaxSuppression(score_threshold=threshold, iou_threshold=None, max_boxes=queries)

    def library(outputs: Tensors, pixels: Array) -> Array:
        logits, boxes = (torch.from_numpy(outputs[name][:1]) for name in names)
        (found,) = processor.post_process_object_detection(
            SimpleNamespace(logits=logits, pred_boxes=boxes), threshold, [pixels.shape[1:3]]
        )
        rows = np.column_stack([found[name].numpy() for name in ("boxes", "scores", "labels")])
        return rows[np.argsort(-rows[:, 4], kind="stable")].astype(np.float32)

    def cases() -> list[tuple[Tensors, Array]]:
        random, classes = np.random.default_rng(0), config.num_labels + 1
        made: list[tuple[Tensors, Array]] = []
        for size in ((30, 50), (61, 41), (9, 13), (21, 64)):
            # The scores lie far apart, from nearly 0 to nearly 1, so that rounding cannot change their order.
            logits = random.normal(0, 0.01, (1, queries, classes))
            odds = np.log(classes) + np.linspace(7, -3, queries)
            logits[0, random.permutation(queries), random.integers(0, classes, queries)] += odds
            outputs = (logits.astype(np.float32), random.random((1, queries, 4), np.float32))
            made.append((dict(zip(names, outputs, strict=True)), np.zeros((1, *size, 3), np.uint8)))
        return made

    return Decoding(library, cases, [DecodeDetr(inputs=names, classes=config.num_labels), keep])
