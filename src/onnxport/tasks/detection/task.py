"""Object detection: boxes in a picture or in a point cloud, each with a class and a score."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.panels import Gallery, Panel
from onnxport.errors import OnnxportError
from onnxport.labels.classes import stated_classes
from onnxport.processing import Array, heads
from onnxport.processing.boxes import CANDIDATES, CLASS_SCORES, NonMaxSuppression, RestoreBoxes
from onnxport.processing.decoders import DecodeDetr
from onnxport.processing.lidar_boxes import RotatedNms
from onnxport.program.images import as_image, channel_count
from onnxport.program.ports import Input, Interface, Output
from onnxport.tasks.detection.accuracy import (
    MeanAveragePrecision,
    count_of_classes,
    suppression,
)
from onnxport.tasks.detection.agreement import (
    box_agreement,
    candidate_importance,
    duplicate_importance,
    too_few_boxes,
)
from onnxport.tasks.detection.cloud import CLOUD_DETECTION
from onnxport.tasks.detection.families import Family
from onnxport.tasks.detection.graph import Stem, input_size, stem_of
from onnxport.tasks.detection.head import cut_head
from onnxport.tasks.detection.options import DetectionOptions
from onnxport.tasks.detection.recognition import looks_like_a_detector, recognise, settle_size
from onnxport.tasks.detection.results import Detections, box_lines, counted_classes, with_boxes
from onnxport.tasks.detectors import weights, worst_first
from onnxport.tasks.drawing import data_url
from onnxport.tasks.graphs import picture_input
from onnxport.tasks.parts import (
    Agreement,
    Comparison,
    DecodedMeasure,
    Finder,
    Head,
    Printer,
    Recognizer,
    Task,
)

_MAX_BOXES = 300
_LOWEST_SCORE = 1e-35
_MAX_PICTURES = 4
_PICTURE_SIDE = 480


class BoxAgreement(DecodedMeasure):
    """How far two sets of boxes in a picture are the same: in place, class and score."""

    key = "boxes"
    title = "box agreement"
    answers_decide = True
    default_threshold = 0.85
    smooth_values = (CANDIDATES, CLASS_SCORES)

    def smooth_answer(self, values: Sequence[Array]) -> Sequence[Array]:
        return [*values, np.log(np.maximum(values[1], _LOWEST_SCORE))]

    def importances(self, answer: Sequence[Array], interface: Interface) -> Sequence[Array]:
        threshold = suppression(interface).score_threshold
        return [
            *candidate_importance(answer[0], answer[1], threshold),
            duplicate_importance(answer[0], answer[2], threshold),
        ]

    def compare(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        return box_agreement(expected, actual, suppression(interface).score_threshold)

    def too_little(self, expected: Sequence[Array], interface: Interface) -> str | None:
        return too_few_boxes([each[:, 4] for each in expected], suppression(interface).score_threshold)

    def panel(self, comparison: Comparison) -> Panel | None:
        interface = comparison.interface
        if not comparison.is_decoded:
            return None
        scored = [(self.compare(pair.expected, pair.actual, interface), pair) for pair in comparison.pairs]
        rows = []
        for agreement, pair in worst_first(scored)[:_MAX_PICTURES]:
            pixels = pair.sample.values[comparison.source.key][0]
            views = []
            for side, detections in (("Source", pair.expected), ("Export", pair.actual)):
                image = with_boxes(pixels, detections, interface.outputs[0], _PICTURE_SIDE)
                caption = f"{side}: {counted_classes(detections[:, 5], interface.outputs[0])}"
                views.append((caption, data_url(image, "JPEG", quality=70)))
            rows.append((f"{pair.sample.name}, agreement {agreement.value:.3f}", views))
        return Panel("Boxes", Gallery(rows), "The pictures that lose the most come first.") if rows else None


class BoxHead(Head[DetectionOptions]):
    takes = "one picture as its input"
    prepares_pictures = True

    def fits(self, port: Output, interface: Interface) -> bool:
        """All the outputs make the answer together. The first holds the names of the classes."""
        return port.key == interface.outputs[0].key and picture_input(interface) is not None

    def fix_shapes(self, model: Model, options: DetectionOptions, job: Job) -> None:
        if picture_input(model.interface()):
            settle_size(model, options, job)

    def adopt(self, model: Model, port: Output, options: DetectionOptions, job: Job) -> None:
        settle_size(model, options, job)
        source = model.interface().inputs[0]
        size = input_size(source)
        assert size is not None
        decoder = recognise(model, source, size, options, job)
        family = decoder.family
        model.inputs[0] = _prepared(source, _without_stem(stem_of(model.onnx.graph), family), options)
        keep = NonMaxSuppression(
            score_threshold=family.score_threshold if options.score_threshold is None else options.score_threshold,
            iou_threshold=options.iou_threshold or (None if decoder.is_filtered else family.iou_threshold),
            max_boxes=_MAX_BOXES,
        )
        model.postprocess = [*decoder.steps, keep, RestoreBoxes()]
        for output in model.outputs:
            output.task = None
        names = stated_classes(model.onnx.metadata_props) or list(family.classes)
        port.classes = names if names and count_of_classes(model.interface()) in (None, len(names)) else None
        columns = f", with the columns {decoder.columns}" if decoder.columns else ""
        job.record("decoder", f"{'took' if options.decoder else 'recognised'} the family {family.name}{columns}")
        if not decoder.knows_its_family and source.dtype != "uint8" and not (options.mean or options.std):
            model.inputs[0].preparation_assumed = True
            job.warn(
                "These outputs do not show the model's family, so it is assumed to take pictures as YOLO does. If not, "
                "name the family with --decoder, or give --mean, --std, --channel-order and --resize."
            )

    def cut_tail(self, model: Model, job: Job) -> bool:
        """Cut off the decoding tail. DETR needs no cut, nor does a graph that ends at its maps."""
        return not isinstance(model.postprocess[0], DecodeDetr | heads.Head) and cut_head(model, job)

    def class_count(self, port: Output, interface: Interface) -> int | None:
        """--classes alone does not make a model a detector."""
        return count_of_classes(interface) if _has_box_steps(interface) else 0


class DetectorRecognizer(Recognizer):
    def recognises(self, interface: Interface) -> bool:
        return _has_box_steps(interface)

    def advice(self, model: Model, interface: Interface) -> str | None:
        if not looks_like_a_detector(model, interface):
            return None
        return "This looks like an object detector. Add --task detection to decode its boxes and compare those."


def _has_box_steps(interface: Interface) -> bool:
    return any(isinstance(step, NonMaxSuppression | RotatedNms) for step in interface.postprocess)


def _without_stem(stem: Stem, family: Family) -> Family:
    """Return the family's preprocessing, without what the graph's stem does itself."""
    if stem.normalizes:
        family = replace(family, mean=(), std=())
    if stem.swaps_channels:
        order: Literal["rgb", "bgr"] = "bgr" if family.order == "rgb" else "rgb"
        family = replace(family, order=order, mean=family.mean[::-1], std=family.std[::-1])
    return family


def _prepared(port: Input, family: Family, options: DetectionOptions) -> Input:
    """Return the input with the family's usual preprocessing, where no option says otherwise."""
    order = options.channel_order or family.order
    mean, std = (list(values if order == family.order else values[::-1]) for values in (family.mean, family.std))
    if port.dtype == "uint8" or (channel_count(port) == 1 and len(mean) > 1):
        mean = []
        std = []
    resize = options.resize or family.resize
    if options.pad_value is not None and not resize.startswith("letterbox"):
        raise OnnxportError(
            "--pad-value has no effect without a letterbox.", "Add --resize letterbox, or leave it out."
        )
    pad_value = family.pad_value if options.pad_value is None else options.pad_value
    return as_image(port, options.mean or mean, options.std or std, order, resize, pad_value)


_HEAD = BoxHead(BoxAgreement())
TASK = Task(
    "detection",
    _HEAD,
    DetectorRecognizer(_HEAD),
    Detections,
    MeanAveragePrecision,
    Printer(box_lines, Path(__file__).with_name("answer.c"), score_column=4),
    variants={"points": CLOUD_DETECTION},
    finder=Finder("boxes", lambda rows, interface: weights(rows[:, 4], suppression(interface).score_threshold)),
)
