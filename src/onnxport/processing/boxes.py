"""From a detector's candidates to its detections in the user's picture."""

from typing import Literal

import numpy as np
from pydantic import Field

from onnxport.processing.base import AnswerStep, Array, Call
from onnxport.processing.image import PICTURE_SIZE, PLACEMENT

CANDIDATES, CLASS_SCORES = "candidates", "class scores"
"""[N, 4] as x1, y1, x2, y2 in the pixels of the model's input, then x and y of any landmarks; and [N, classes]."""
DETECTIONS = "detections"
"""[K, 6] as x1, y1, x2, y2, score and class, then any landmarks. The best come first."""


def box_iou(first: Array, second: Array) -> Array:
    """[N, M], of boxes that start with x1, y1, x2, y2."""
    low, high = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:4], second[:, 2:4])
    shared = (high - low).clip(0).prod(2)
    areas = [(boxes[:, 2:4] - boxes[:, :2]).clip(0).prod(1) for boxes in (first, second)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12))


def non_max_suppression(
    candidates: Array,
    class_scores: Array,
    score_threshold: float,
    iou_threshold: float | None,
    max_boxes: int,
    every_class: bool,
) -> Array:
    """A box is dropped if it overlaps a better one of its class. A candidate has its best class, or `every_class`."""
    counts = every_class or np.arange(class_scores.shape[1]) == class_scores.argmax(1)[:, None]
    places, labels = np.nonzero((class_scores > score_threshold) & counts)
    best = np.argsort(-class_scores[places, labels], kind="stable")[:30000]
    places, labels = places[best], labels[best]
    rows = np.column_stack([candidates[places, :4], class_scores[places, labels], labels, candidates[places, 4:]])
    rows = rows[np.isfinite(rows).all(1)]
    if iou_threshold is None:
        return np.asarray(rows[:max_boxes], np.float32)
    kept: list[int] = []
    waiting = np.arange(len(rows))
    while len(waiting) and len(kept) < max_boxes:
        first, waiting = waiting[:1], waiting[1:]
        kept += first.tolist()
        rivals = np.flatnonzero(rows[waiting, 5] == rows[first, 5])
        waiting = np.delete(waiting, rivals[box_iou(rows[first], rows[waiting[rivals]])[0] > iou_threshold])
    return np.asarray(rows[kept], np.float32)


def restore_boxes(detections: Array, placement: Array, picture_size: tuple[int, int]) -> Array:
    """From the pixels of the model's input to those of the picture. Boxes end at its edges."""
    top, left, height, width = placement
    restored, size = detections.copy(), np.array(picture_size[::-1])
    for column in (0, 2, *range(6, detections.shape[1], 2)):
        points = (detections[:, column : column + 2] - (left, top)) * size / (width, height)
        restored[:, column : column + 2] = points.clip(0, size) if column < 4 else points
    return restored


class NonMaxSuppression(AnswerStep):
    op: Literal["nms"] = "nms"
    score_threshold: float
    iou_threshold: float | None
    """None for a model that gives each object once."""
    max_boxes: int
    every_class: bool = Field(default=False, exclude=True)
    """Only for scoring, which may take several classes of one candidate."""

    def answer_calls(self) -> list[Call]:
        return [Call(non_max_suppression, (CANDIDATES, CLASS_SCORES), (DETECTIONS,), self.settings())]

    def describe(self) -> str:
        kept = f"keep the {self.max_boxes} best boxes whose best class scores above {self.score_threshold:g}"
        if self.iou_threshold is None:
            return kept
        return f"{kept}, with non-maximum suppression at an IoU of {self.iou_threshold:g} within each class"


class RestoreBoxes(AnswerStep):
    op: Literal["restore_boxes"] = "restore_boxes"

    def answer_calls(self) -> list[Call]:
        return [Call(restore_boxes, (DETECTIONS, PLACEMENT, PICTURE_SIZE), (DETECTIONS,))]

    def describe(self) -> str:
        return "undo the resize and any padding, and clip the boxes to the picture"
