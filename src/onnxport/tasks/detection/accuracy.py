"""COCO's mAP, over IoU thresholds from 0.50 to 0.95."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.messages import Warn
from onnxport.core.records import ClassScore, Metrics, SampleScore, Score
from onnxport.core.running import Sample
from onnxport.data.datasets import is_class_file, is_data_yaml
from onnxport.data.listing import visible_files
from onnxport.errors import OnnxportError
from onnxport.labels.boxes import FORM, ModelClasses, TrueBoxes
from onnxport.labels.classes import class_name
from onnxport.labels.coco import read_coco
from onnxport.labels.matching import require_labels, without_frames
from onnxport.labels.yolo import read_yolo
from onnxport.processing import Array
from onnxport.processing.boxes import NonMaxSuppression
from onnxport.processing.decoders import Decode
from onnxport.program.ports import Interface, Output
from onnxport.tasks.detection.agreement import matches, overlaps_in_a_picture
from onnxport.tasks.detection.resampling import resampled_map
from onnxport.tasks.detection.results import Detections, counted_classes
from onnxport.tasks.parts import MAX_WORST_SAMPLES, Metric

_PROTOCOL = {"score_threshold": 0.001, "iou_threshold": 0.65, "max_boxes": 100, "every_class": True}
"""A precision-recall curve needs the weak boxes too, so the bundle's own thresholds do not apply."""


def read_true_boxes(
    path: Path, samples: Sequence[Sample], port: Output, count: int | None, warn: Warn
) -> dict[str, TrueBoxes]:
    """Read box labels in YOLO's or COCO's format, by the name of the sample.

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
        labels = read_yolo(path, samples, classes, warn)
    elif path.suffix.lower() == ".json":
        labels = read_coco(path, samples, classes, warn)
    else:
        raise OnnxportError(f"--labels {path} is not in a known format for box labels.", FORM)
    if not any(len(boxes.rows) for boxes in labels.values()):
        raise OnnxportError(f"{path} holds no box for any of the samples.", FORM)
    return labels


def suppression(interface: Interface) -> NonMaxSuppression:
    """Return the detector's NMS step."""
    return next(step for step in interface.postprocess if isinstance(step, NonMaxSuppression))


def count_of_classes(interface: Interface) -> int | None:
    """Return the number of classes that the decoder knows of, if it does."""
    return next((step.classes for step in interface.postprocess if isinstance(step, Decode)), None)


class MeanAveragePrecision(Metric[TrueBoxes, tuple[Array, Array], Detections]):
    name = "map"
    title = "mAP"
    near_chance = 0.02
    reads_data_yaml = True

    def for_scoring(self, interface: Interface) -> Interface:
        own = suppression(interface)
        changed = own.model_copy(update=_PROTOCOL if own.iou_threshold else _PROTOCOL | {"iou_threshold": None})
        return interface.model_copy(
            update={"postprocess": [changed if step is own else step for step in interface.postprocess]}
        )

    def read_labels(self, path: Path, samples: Sequence[Sample], warn: Warn) -> dict[str, TrueBoxes]:
        return read_true_boxes(path, without_frames(samples, warn), self.port, count_of_classes(self.interface), warn)

    def grade(self, label: TrueBoxes, result: Detections) -> tuple[Array, Array]:
        true = label.rows.copy()
        true[:, :4] *= 1 if label.in_pixels else np.tile(result.picture_size[::-1], 2)
        return true, result.rows[:, :6]

    def score(self, grades: Mapping[str, tuple[Array, Array]]) -> Score:
        true = [true_rows for true_rows, _ in grades.values()]
        found = [found_rows for _, found_rows in grades.values()]
        labels = sorted({int(label) for rows in true for label in rows[rows[:, 4] == 0, 5]})
        if not labels:
            raise OnnxportError(
                "The samples that calibration left for the check have no labelled box.", "Give more labelled samples."
            )
        precisions = _average_precisions(true, found, labels)
        classes = [
            ClassScore(
                name=class_name(label, self.port), value=value, samples=sum(label in rows[:, 5] for rows in true)
            )
            for label, value in zip(labels, precisions.mean(0), strict=True)
        ]
        samples = [self._sample_score(name, *pair) for name, pair in grades.items()]
        imperfect = sorted((each for each in samples if each.value < 1), key=lambda each: each.value)
        metrics = Metrics.of(
            chance=0,
            map50=precisions[0].mean(),
            map75=precisions[5].mean(),
            classes=sorted(classes, key=lambda each: (each.value, -each.samples)),
            worst_samples=imperfect[:MAX_WORST_SAMPLES],
        )
        return Score(metric=self.name, value=precisions.mean(), samples=len(grades), metrics=metrics)

    def resampling(self, grades: Mapping[str, tuple[Array, Array]]) -> Callable[[Array], Array]:
        return resampled_map([true for true, _ in grades.values()], [found for _, found in grades.values()])

    def _sample_score(self, name: str, true: Array, found: Array) -> SampleScore:
        """Return one picture's F1 score, for the boxes that `run` shows and an IoU of 0.5."""
        true, found = true[true[:, 4] == 0], found[found[:, 4] > suppression(self.interface).score_threshold]
        total = len(true) + len(found)
        value = 2 * len(matches(overlaps_in_a_picture(true, found))) / total if total else 1
        expected, predicted = (counted_classes(rows[:, 5], self.port) for rows in (true, found))
        return SampleScore(sample=name, value=value, expected=expected, predicted=predicted)


def _average_precisions(true: Sequence[Array], found: Sequence[Array], labels: list[int]) -> Array:
    """Return the average precision as [IoU thresholds, classes]. `true` and `found` have each picture's boxes."""
    from faster_coco_eval import COCO, COCOeval_faster

    def data_set(pictures: Sequence[Array], fifth_column: str, kind: type) -> Any:
        rows = [(picture, row) for picture, rows in enumerate(pictures, 1) for row in rows.tolist() if row[5] in labels]
        annotations = [
            {"id": number, "image_id": picture, "category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            | {"area": (x2 - x1) * (y2 - y1), "iscrowd": 0, fifth_column: kind(value)}
            for number, (picture, (x1, y1, x2, y2, value, label)) in enumerate(rows, 1)
        ]
        images = [{"id": picture} for picture in range(1, len(pictures) + 1)]
        return COCO({"images": images, "categories": [{"id": label} for label in labels], "annotations": annotations})

    evaluation = COCOeval_faster(data_set(true, "iscrowd", int), data_set(found, "score", float), "bbox")
    # Only the result for objects of every size is used, and each further range costs as much memory again.
    parameters = evaluation.params
    parameters.areaRng, parameters.areaRngLbl = parameters.areaRng[:1], parameters.areaRngLbl[:1]
    evaluation.evaluate()
    evaluation.accumulate()
    # Its axes are IoU, recall, class, the range of areas, and the limit on boxes.
    return np.asarray(evaluation.eval["precision"][..., 0, -1].clip(0).mean(1))
