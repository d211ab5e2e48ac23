"""COCO's mAP, over IoU thresholds from 0.50 to 0.95."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnxport.core.messages import Warn
from onnxport.core.records import ClassScore, Metrics, SampleScore, Score
from onnxport.core.running import Sample
from onnxport.data.datasets import is_class_file, is_data_yaml
from onnxport.data.listing import visible_files
from onnxport.errors import OnnxportError
from onnxport.labels.boxes import BOXES, FORM, ModelClasses, TrueBoxes, Wanted
from onnxport.labels.classes import class_name
from onnxport.labels.coco import read_coco
from onnxport.labels.matching import require_labels, without_frames
from onnxport.labels.yolo import read_yolo
from onnxport.processing import Array
from onnxport.processing.boxes import Suppression, box_iou
from onnxport.processing.decoders import Decode
from onnxport.program.ports import Interface, Output
from onnxport.tasks.detection.agreement import matches
from onnxport.tasks.detection.resampling import Overlaps, resampled_map
from onnxport.tasks.detection.results import Detections, counted_classes
from onnxport.tasks.parts import MAX_WORST_SAMPLES, Metric

_PROTOCOL = {"score_threshold": 0.001, "iou_threshold": 0.65}
"""A precision-recall curve needs the weak boxes too, so the bundle's own thresholds do not apply."""


def read_true_boxes(
    path: Path, samples: Sequence[Sample], port: Output, count: int | None, warn: Warn, wanted: Wanted = BOXES
) -> dict[str, TrueBoxes]:
    """Read box labels in YOLO's, DOTA's or COCO's format, by the name of the sample.

    `port` holds the model's class names, and `count` is its number of classes, where those are known.
    """
    require_labels(path)
    files = visible_files(path) if path.is_dir() else [path]
    suffixes = {file.suffix.lower() for file in files if not is_class_file(file)}
    if ".xml" in suffixes and ".txt" not in suffixes:
        raise OnnxportError(
            f"{path} has labels in XML, as Pascal VOC and CVAT write them, and that format is not read.",
            f"Export them from your labelling tool as YOLO or COCO. {FORM}",
        )
    classes = ModelClasses(port, count, warn)
    if path.is_dir() or is_data_yaml(path):
        labels = read_yolo(path, samples, classes, wanted, warn)
    elif path.suffix.lower() == ".json":
        labels = read_coco(path, samples, classes, wanted, warn)
    else:
        raise OnnxportError(f"--labels {path} is not in a known format for box labels.", FORM)
    if not any(len(boxes.rows) for boxes in labels.values()):
        raise OnnxportError(f"{path} holds no box for any of the samples.", FORM)
    return labels


def suppression(interface: Interface) -> Suppression:
    """Return the detector's NMS step."""
    return next(step for step in interface.postprocess if isinstance(step, Suppression))


def count_of_classes(interface: Interface) -> int | None:
    """Return the number of classes that the decoder knows of, if it does."""
    return next((step.classes for step in interface.postprocess if isinstance(step, Decode)), None)


class MeanAveragePrecision(Metric[TrueBoxes, Overlaps, Detections]):
    name = "map"
    title = "mAP"
    near_chance = 0.02
    reads_data_yaml = True
    max_boxes: ClassVar[int] = 100
    max_of_a_class: ClassVar[int] = 100
    """How many of a picture's boxes count, in all and in each class."""
    every_class: ClassVar[bool] = True
    """Whether a candidate counts with each of its classes, even where the bundle keeps only its best one."""

    @property
    def wanted(self) -> Wanted:
        return BOXES

    def overlaps(self, true: TrueBoxes, result: Detections) -> Array:
        """Return [found, true]. Only pairs of one class are read. `true` is in pixels."""
        found, rows = result.boxes.astype(np.float64), true.rows
        own_areas, true_areas = ((boxes[:, 2:4] - boxes[:, :2]).prod(1) for boxes in (found, rows))
        iou = box_iou(found, rows)
        inside = iou / (1 + iou) * (own_areas[:, None] + true_areas) / np.maximum(own_areas[:, None], 1e-12)
        return np.where(true.is_crowd, inside, iou)

    def for_scoring(self, interface: Interface) -> Interface:
        own = suppression(interface)
        protocol = _PROTOCOL | {"max_boxes": self.max_boxes, "every_class": self.every_class or own.every_class}
        changed = own.model_copy(update=protocol if own.iou_threshold else protocol | {"iou_threshold": None})
        return interface.model_copy(
            update={"postprocess": [changed if step is own else step for step in interface.postprocess]}
        )

    def read_labels(self, path: Path, samples: Sequence[Sample], warn: Warn) -> dict[str, TrueBoxes]:
        count = count_of_classes(self.interface)
        return read_true_boxes(path, without_frames(samples, warn), self.port, count, warn, self.wanted)

    def grade(self, label: TrueBoxes, result: Detections) -> Overlaps:
        true = label.in_picture(result.picture_size)
        values = self.overlaps(true, result) * (result.labels[:, None] == true.labels)
        ranks = np.tril(result.labels[:, None] == result.labels).sum(1)
        kept = ranks <= self.max_of_a_class
        return Overlaps(
            true.labels, true.is_crowd, true.is_ignored, result.labels[kept], result.scores[kept], values[kept]
        )

    def score(self, grades: Mapping[str, Overlaps]) -> Score:
        pictures = list(grades.values())
        labels = sorted({int(label) for each in pictures for label in each.wanted})
        if not labels:
            raise OnnxportError(
                "The samples that calibration left for the check have no labelled box.", "Give more labelled samples."
            )
        precisions = _average_precisions(pictures, labels)
        classes = [
            ClassScore(
                name=class_name(label, self.port),
                value=value,
                samples=sum(label in each.true_labels for each in pictures),
            )
            for label, value in zip(labels, precisions.mean(0), strict=True)
        ]
        samples = [self._sample_score(name, picture) for name, picture in grades.items()]
        imperfect = sorted((each for each in samples if each.value < 1), key=lambda each: each.value)
        metrics = Metrics.of(
            chance=0,
            map50=precisions[0].mean(),
            map75=precisions[5].mean(),
            classes=sorted(classes, key=lambda each: (each.value, -each.samples)),
            worst_samples=imperfect[:MAX_WORST_SAMPLES],
        )
        return Score(metric=self.name, value=precisions.mean(), samples=len(grades), metrics=metrics)

    def resampling(self, grades: Mapping[str, Overlaps]) -> Callable[[Array], Array]:
        return resampled_map(list(grades.values()))

    def _sample_score(self, name: str, picture: Overlaps) -> SampleScore:
        """Return one picture's F1 score, for the boxes that `run` shows and an IoU of 0.5."""
        shown = picture.scores > suppression(self.interface).score_threshold
        hits = matches(picture.values[shown][:, ~picture.is_ignored])
        on_ignored = picture.values[shown][:, picture.is_ignored].max(1, initial=0) >= 0.5
        on_ignored[[row for row, _, _ in hits]] = False
        found = picture.labels[shown][~on_ignored]
        total = len(picture.wanted) + len(found)
        expected, predicted = (counted_classes(labels, self.port) for labels in (picture.wanted, found))
        value = 2 * len(hits) / total if total else 1
        return SampleScore(sample=name, value=value, expected=expected, predicted=predicted)


def _average_precisions(pictures: Sequence[Overlaps], labels: list[int]) -> Array:
    """Return the average precision as [IoU thresholds, classes]."""
    from faster_coco_eval import COCO, COCOeval_faster

    def data_set(objects: Callable[[Overlaps], dict[str, Array]]) -> Any:
        annotations = list[dict[str, Any]]()
        for number, picture in enumerate(pictures):
            columns = objects(picture)
            for values in zip(*(column.tolist() for column in columns.values()), strict=True):
                own = dict(zip(columns, values, strict=True))
                annotations.append({"id": len(annotations) + 1, "image_id": number, "area": 1, "iscrowd": 0} | own)
        images = [{"id": number} for number in range(len(pictures))]
        return COCO({"images": images, "categories": [{"id": label} for label in labels], "annotations": annotations})

    def overlaps(number: int, label: int) -> Array:
        picture = pictures[number]
        return np.asarray(picture.values[np.ix_(picture.labels == label, picture.true_labels == label)])

    # The overlaps are known, so it only matches and sums. Its mode for keypoints is the one that can ignore an object.
    true = data_set(
        lambda each: {
            "category_id": each.true_labels,
            "iscrowd": 1 * each.is_crowd,
            "num_keypoints": 1 - each.is_ignored,
        }
    )
    found = data_set(lambda each: {"category_id": each.labels, "score": each.scores})
    evaluation = COCOeval_faster(true, found, "keypoints")
    evaluation.computeOks = overlaps
    parameters = evaluation.params
    parameters.catIds, parameters.maxDets = labels, [max(1, *(len(each.scores) for each in pictures))]
    # Only the result for objects of every size is used, and each further range costs as much memory again.
    parameters.areaRng, parameters.areaRngLbl = parameters.areaRng[:1], parameters.areaRngLbl[:1]
    evaluation.evaluate()
    evaluation.accumulate()
    # Its axes are IoU, recall, class, the range of areas, and the limit on boxes.
    return np.asarray(evaluation.eval["precision"][..., 0, -1].clip(0).mean(1))
