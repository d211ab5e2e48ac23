"""DETR: a box and a class for each query, with a last class for "no object"."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from onnxport.core.job import Job
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.processing import Array, Tensors
from onnxport.processing.boxes import NonMaxSuppression
from onnxport.processing.decoders import DecodeDetr
from onnxport.processing.image import ResampleWithin
from onnxport.sources.hub.libraries import open_model
from onnxport.sources.hub.network import Decoding, Network, TorchTensors, class_names, given_shape
from onnxport.sources.hub.options import HubOptions
from onnxport.sources.hub.pictures import open_processor, picture_network, preparation_of

_LIBRARY_THRESHOLD = 0.5
_OUTPUTS = ["logits", "pred_boxes"]


def detector(folder: HubFolder, options: HubOptions, job: Job) -> Network:
    from transformers.image_utils import SizeDict

    processor, shape = open_processor(folder), given_shape(folder, options, 4, "800x1066")
    if shape:
        processor.size = SizeDict(height=shape[2], width=shape[3])
    preparation = preparation_of(processor, folder)
    is_open = isinstance(preparation.resize, ResampleWithin)
    if is_open and job.constraints.static_shapes:
        raise OnnxportError(
            f"{folder.name} keeps the proportions of each picture, and {job.constraints.target} needs one size.",
            "Give the height and the width to stretch pictures to, such as --shape 800x1066",
        )
    model, _ = open_model(folder, "AutoModelForObjectDetection")
    network = picture_network(model, _outputs, processor, preparation, shape[0] if shape else 1)
    network.open_axes = {2: "height", 3: "width"} if is_open else {}
    network.classes, network.decoding = class_names(model.config), _decoding(processor, model.config, options)
    return network


def _outputs(model: Any, inputs: TorchTensors) -> TorchTensors:
    """The graph has no `pixel_mask`, which only matters where pictures of several sizes share a batch."""
    outputs = model(**inputs)
    return {name: outputs[name] for name in _OUTPUTS}


def _decoding(processor: Any, config: Any, options: HubOptions) -> Decoding:
    queries = config.num_queries
    threshold = _LIBRARY_THRESHOLD if options.score_threshold is None else options.score_threshold
    names = options.output_names or _OUTPUTS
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
