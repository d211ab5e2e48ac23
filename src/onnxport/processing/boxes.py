"""From a detector's candidates to its detections in the user's picture."""

from collections.abc import Iterator
from typing import ClassVar, Literal

import numpy as np

from onnxport.processing.base import AnswerStep, Array, Call, optional
from onnxport.processing.image import PICTURE_SIZE, PLACEMENT

CANDIDATES, CLASS_SCORES = "candidates", "class scores"
"""[N, 4] as x1, y1, x2, y2 in the pixels of the model's input, then any extras; and [N, classes].

Extras stay with their box: x and y of landmarks, keypoints, the weights of a mask, or an angle.
"""
DETECTIONS = "detections"
"""[K, 6] as x1, y1, x2, y2, score and class, then any extras. The best come first."""
MAX_CANDIDATES = 30000
"""NMS looks at no more than these."""


def box_iou(first: Array, second: Array) -> Array:
    """Return the IoU of each of N boxes with each of M, as [N, M]. A box starts with x1, y1, x2, y2."""
    sides = [
        np.minimum(first[:, axis + 2, None], second[:, axis + 2]) - np.maximum(first[:, axis, None], second[:, axis])
        for axis in (0, 1)
    ]
    shared = np.maximum(sides[0], 0) * np.maximum(sides[1], 0)
    areas = [np.maximum(boxes[:, 2:4] - boxes[:, :2], 0).prod(1) for boxes in (first, second)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12))


def non_max_suppression(
    candidates: Array,
    class_scores: Array,
    score_threshold: float,
    iou_threshold: float | None,
    max_boxes: int,
    every_class: bool,
    class_agnostic: bool = False,
) -> Array:
    """Return the best candidates as rows of x1, y1, x2, y2, score, class and any extras.

    A box is dropped if it overlaps a better one of its class, or of any class with `class_agnostic`. A candidate counts
    with its best class, or with all of them if `every_class`.
    """
    counts = every_class or np.arange(class_scores.shape[1]) == class_scores.argmax(1)[:, None]
    found = np.flatnonzero((class_scores > score_threshold) & counts)
    scores = class_scores.ravel()[found]
    kept = np.zeros((0, candidates.shape[1] + 2))
    for best in best_first(scores, MAX_CANDIDATES):
        places, labels = np.divmod(found[best], class_scores.shape[1])
        rows = np.column_stack([candidates[places, :4], scores[best], labels, candidates[places, 4:]])
        rows = rows.astype(np.float32).astype(np.float64)  # Overlaps are those of the corners that are returned.
        rows = rows[np.isfinite(rows).all(1)]
        if iou_threshold is not None:
            rows = not_suppressed(rows, kept, iou_threshold, class_agnostic)
        kept = np.concatenate([kept, rows])
        if len(kept) >= max_boxes:
            break
    return np.asarray(kept[:max_boxes], np.float32)


def best_first(scores: Array, most: int) -> Iterator[Array]:
    """Yield the positions of the best scores in order, a few at a time, and no more than `most` in all.

    The best thousand of a large head nearly always fill the answer.
    """
    bar = np.partition(scores, -1024)[-1024] if len(scores) > 1024 else -np.inf
    for tier in (scores >= bar, scores < bar):
        positions = np.flatnonzero(tier)
        positions = positions[np.argsort(-scores[positions], kind="stable")[:most]]
        most -= len(positions)
        for start in range(0, len(positions), 128):
            yield positions[start : start + 128]


def not_suppressed(rows: Array, kept: Array, iou_threshold: float, class_agnostic: bool) -> Array:
    """Return the rows that overlap neither a kept box, nor an earlier row that stays."""
    both = np.concatenate([kept, rows])
    overlaps = (box_iou(both, rows) > iou_threshold) & (class_agnostic | (both[:, 5, None] == rows[:, 5]))
    stays = ~overlaps[: len(kept)].any(0)
    among = np.triu(overlaps[len(kept) :], 1)
    for index in np.flatnonzero(among.any(1)):
        if stays[index]:
            stays &= ~among[index]
    return np.asarray(rows[stays])


def to_picture(points: Array, placement: Array, picture_size: tuple[int, int]) -> Array:
    """Move points, [..., 2] as x and y, from the pixels of the model's input to those of the picture."""
    top, left, height, width = placement
    return np.asarray((points - (left, top)) * np.array(picture_size[::-1]) / (width, height))


def restore_boxes(detections: Array, placement: Array, picture_size: tuple[int, int]) -> Array:
    """Move boxes from the pixels of the model's input to those of the picture, and clip them to its edges."""
    restored = detections.copy()
    for column in (0, 2, *range(6, detections.shape[1], 2)):
        points = to_picture(detections[:, column : column + 2], placement, picture_size)
        restored[:, column : column + 2] = points.clip(0, picture_size[::-1]) if column < 4 else points
    return restored


class Suppression(AnswerStep):
    """Keeps the best candidates. Its fields are the keyword arguments of its function."""

    overlap: ClassVar[str]
    op: str
    score_threshold: float
    iou_threshold: float | None
    """None for a model that gives each object once."""
    max_boxes: int
    every_class: bool = optional(False)
    """Whether one candidate may give a box for each of several classes."""
    class_agnostic: bool = optional(False)

    def answer_calls(self) -> list[Call]:
        return [Call(type(self).function, (CANDIDATES, CLASS_SCORES), (DETECTIONS,), self.settings())]

    def describe(self) -> str:
        which = "a box counts once for each such class" if self.every_class else "for the box's best class"
        kept = f"keep up to {self.max_boxes} boxes with a score above {self.score_threshold:g} ({which})"
        if self.iou_threshold is None:
            return kept
        among = "across all classes" if self.class_agnostic else "within each class"
        return f"{kept}, with non-maximum suppression at {self.overlap} of {self.iou_threshold:g} {among}"


class NonMaxSuppression(Suppression):
    function, overlap = non_max_suppression, "an IoU"
    op: Literal["nms"] = "nms"


class RestoreBoxes(AnswerStep):
    op: Literal["restore_boxes"] = "restore_boxes"

    def answer_calls(self) -> list[Call]:
        return [Call(restore_boxes, (DETECTIONS, PLACEMENT, PICTURE_SIZE), (DETECTIONS,))]

    def describe(self) -> str:
        return "undo the resize and any padding, and clip the boxes to the picture"
