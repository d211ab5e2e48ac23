"""Object detection: boxes in a picture or in a point cloud, each with a class and a score."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.options import Options
from onnxport.core.panels import Gallery, Panel
from onnxport.core.running import Run, Tensors
from onnxport.core.stages import answer_of
from onnxport.errors import OnnxportError
from onnxport.processing import Array
from onnxport.processing.boxes import NonMaxSuppression, RestoreBoxes
from onnxport.processing.decoders import DecodeDetr
from onnxport.processing.heads import Head
from onnxport.processing.rotated_boxes import RotatedNms
from onnxport.program.images import as_image, channel_count
from onnxport.program.ports import Input, Interface, Output
from onnxport.tasks.base import Agreement, Comparison, Result, ResultFile, Summary, Task
from onnxport.tasks.classes import class_entry, class_name, stated_classes
from onnxport.tasks.detection.accuracy import (
    MeanAveragePrecision,
    count_of_classes,
    counted_classes,
    detections_of,
    suppression,
)
from onnxport.tasks.detection.agreement import box_agreement, too_few_boxes, worst_first
from onnxport.tasks.detection.cloud import CloudDetection
from onnxport.tasks.detection.drawing import crop, with_boxes
from onnxport.tasks.detection.families import Family
from onnxport.tasks.detection.graph import Stem, input_size, stem_of
from onnxport.tasks.detection.head import cut_head
from onnxport.tasks.detection.recognition import looks_like_a_detector, recognise
from onnxport.tasks.detection.results import box_files, box_summary
from onnxport.tasks.detection.sizes import settle_size
from onnxport.tasks.drawing import data_address
from onnxport.tasks.graphs import picture_input

_MAX_BOXES = 300
_MOST_PICTURES, _PICTURE_SIDE = 4, 480


class Detection(Task):
    name, measure, measure_name = "detection", "boxes", "box agreement"
    takes = "one picture as its input"
    answers_decide = prepares_pictures = True
    default_budget = 0.85
    options = frozenset({"decoder", "anchors", "score_threshold", "iou_threshold"})
    metric = MeanAveragePrecision
    answer_form = "boxes"

    def recognises(self, interface: Interface) -> bool:
        return any(isinstance(step, NonMaxSuppression | RotatedNms) for step in interface.postprocess)

    def for_interface(self, interface: Interface) -> Task:
        return CloudDetection() if any(isinstance(step, RotatedNms) for step in interface.postprocess) else self

    def advice(self, model: Model, interface: Interface) -> str | None:
        if not looks_like_a_detector(model, interface):
            return None
        return "This looks like an object detector. Add --task detection to decode its boxes and compare those."

    def fits(self, port: Output, interface: Interface) -> bool:
        """All the outputs make the answer together. The first holds the names of the classes."""
        return port.key == interface.outputs[0].key and picture_input(interface) is not None

    def settle_shapes(self, model: Model, job: Job) -> None:
        if picture_input(model.interface()):
            settle_size(model, job)

    def adopt(self, model: Model, port: Output, job: Job) -> None:
        settle_size(model, job)
        options, source = job.options, model.interface().inputs[0]
        size = input_size(source)
        assert size is not None
        decoder = recognise(model, source, size, job)
        family = decoder.family
        model.inputs[0] = _prepared(source, _after(stem_of(model.onnx.graph), family), options)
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
        """DETR's boxes and scores are apart already, and so are those of a graph that ends at its maps."""
        return not isinstance(model.postprocess[0], DecodeDetr | Head) and cut_head(model, job)

    def class_count(self, port: Output, interface: Interface) -> int | None:
        """--classes alone does not make a model a detector."""
        return count_of_classes(interface) if self.recognises(interface) else 0

    def compare_answers(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        return box_agreement(expected, actual, suppression(interface).score_threshold)

    def too_little(self, expected: Sequence[Array], interface: Interface) -> str | None:
        return too_few_boxes([each[:, 4] for each in expected], suppression(interface).score_threshold)

    def panel(self, comparison: Comparison) -> Panel | None:
        interface = comparison.interface
        if comparison.figures.output != interface.answer_key:
            return None
        scored = [(self.compare_answers(pair.expected, pair.actual, interface), pair) for pair in comparison.pairs]
        rows = []
        for agreement, pair in worst_first(scored)[:_MOST_PICTURES]:
            pixels, views = pair.sample.values[comparison.source.key][0], []
            for side, detections in (("Source", pair.expected), ("Export", pair.actual)):
                image = with_boxes(pixels, detections, interface.outputs[0], _PICTURE_SIDE)
                caption = f"{side}: {counted_classes(detections[:, 5], interface.outputs[0])}"
                views.append((caption, data_address(image, "JPEG", quality=70)))
            rows.append((f"{pair.sample.name}, agreement {agreement.value:.3f}", views))
        return Panel("Boxes", Gallery(rows), "The pictures that lose the most come first.") if rows else None

    def predict(self, name: str, run: Run, values: Tensors, interface: Interface) -> Result:
        pixels = values[interface.inputs[0].key]
        if (pixels != pixels[:1]).any():
            raise OnnxportError(f"{name} holds {len(pixels)} pictures.", "Give them one at a time.")
        outputs = run(values)
        found = answer_of(outputs, interface, values)
        landmarks = found[:, 6:].reshape(len(found), (found.shape[1] - 6) // 2, 2) if found.shape[1] > 6 else None
        boxes, scores, labels = found[:, :4], found[:, 4], found[:, 5].astype(np.int64)
        size = (pixels.shape[1], pixels.shape[2])
        return Result(name, outputs, boxes=boxes, scores=scores, labels=labels, landmarks=landmarks, picture_size=size)

    def draw(self, result: Result, values: Tensors, interface: Interface) -> Array:
        return np.asarray(with_boxes(values[interface.inputs[0].key][0], detections_of(result), interface.outputs[0]))

    def summarize(self, result: Result, interface: Interface) -> Summary:
        port, rows = interface.outputs[0], detections_of(result)
        boxes, lines = [], [counted_classes(rows[:, 5], port)]
        for x1, y1, x2, y2, score, label, *points in rows.tolist():
            entry = class_entry(int(label), port) | {"score": score, "box": [x1, y1, x2, y2]}
            boxes.append(entry | ({"landmarks": np.reshape(points, (-1, 2)).tolist()} if points else {}))
            lines.append(f"  {class_name(int(label), port)} {score:.2f}: ({x1:.0f}, {y1:.0f}) to ({x2:.0f}, {y2:.0f})")
        return box_summary(boxes, lines)

    def files(self, result: Result, interface: Interface) -> list[ResultFile]:
        return box_files(result, self.summarize(result, interface))

    def crops(self, result: Result, values: Tensors, interface: Interface) -> list[ResultFile]:
        pixels, files = values[interface.inputs[0].key][0], []
        for number, row in enumerate(detections_of(result)):
            image = crop(pixels, row[:4], None if result.landmarks is None else result.landmarks[number])
            files.append(
                ResultFile(f"{number}.{class_name(int(row[5]), interface.outputs[0])}", ".png", image.save, "crops")
            )
        return files


def _after(stem: Stem, family: Family) -> Family:
    """The family's preparation, without what the graph does itself."""
    if stem.normalizes:
        family = replace(family, mean=(), std=())
    if stem.swaps_channels:
        order: Literal["rgb", "bgr"] = "bgr" if family.order == "rgb" else "rgb"
        family = replace(family, order=order, mean=family.mean[::-1], std=family.std[::-1])
    return family


def _prepared(port: Input, family: Family, options: Options) -> Input:
    """The family's usual preparation, where no option says otherwise."""
    order = options.channel_order or family.order
    mean, std = (list(values if order == family.order else values[::-1]) for values in (family.mean, family.std))
    if port.dtype == "uint8" or (channel_count(port) == 1 and mean[1:]):
        mean, std = [], []
    resize = options.resize or family.resize
    if options.pad_value is not None and not resize.startswith("letterbox"):
        raise OnnxportError(
            "--pad-value has no effect without a letterbox.", "Add --resize letterbox, or leave it out."
        )
    pad_value = family.pad_value if options.pad_value is None else options.pad_value
    return as_image(port, options.mean or mean, options.std or std, order, resize, pad_value)


TASK = Detection()
