"""How far two sets of detections are the same answer."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxport.core.messages import counted
from onnxport.processing import Array
from onnxport.processing.boxes import box_iou
from onnxport.processing.lidar_boxes import shared_area
from onnxport.tasks.detectors import weights
from onnxport.tasks.parts import Agreement

IN_A_PICTURE = (0.5, 0.95)
"""The IoU at which two boxes begin to count as one, and at which they fully do, as in COCO's mAP."""
_IN_A_CLOUD = (0.25, 0.9)
"""Volumes overlap less than areas do. The first is KITTI's lowest threshold."""
_MIN_CONFIDENT_BOXES = 3
_MAX_OBJECTS = 100
_RIVAL_IOU = 0.3
_RIVAL_WEIGHT = 0.1
_MIN_MARGIN = 5
_WALKING_PACE = 1.5
"""In m/s. An error in a lower speed is taken against this."""


def candidate_importance(candidates: Array, class_scores: Array, threshold: float) -> tuple[Array, Array]:
    """Return how much the squared error of each corner and of each score harms the box agreement.

    Candidates a little below the score `threshold` count too, since rounding can lift them over it.
    """
    lowest = min(threshold / 3, float(class_scores.max(initial=0)) / 2)
    by_class = np.clip(2 * (class_scores - lowest) / (1 - lowest), 0, 1)
    sides = np.maximum(np.abs(candidates[:, 2:4] - candidates[:, :2]), 1e-3)
    low, high = IN_A_PICTURE
    by_place = by_class.max(1, keepdims=True, initial=0) / np.square((high - low) * sides)
    # A score also decides which of several candidates NMS keeps, and so moves the box.
    return np.tile(by_place, 2), 4 * by_class


def duplicate_importance(candidates: Array, log_scores: Array, threshold: float) -> Array:
    """Return how much the squared error of each score's logarithm matters, where it could make a second box.

    A detector without NMS holds the other cells of an object down with large activations. Their scores are near 0 and
    have no slope, so it would seem harmless to clip those activations.
    """
    importance = np.zeros(log_scores.shape, np.float32)
    limit = np.log(max(threshold, 0.01))
    places, labels = np.nonzero(log_scores > limit)
    best = np.argsort(-log_scores[places, labels], kind="stable")[:_MAX_OBJECTS]
    rivals, objects = np.nonzero(box_iou(candidates, candidates[places[best]]) > _RIVAL_IOU)
    entries = rivals, labels[best][objects]
    importance[entries] = _RIVAL_WEIGHT / np.square(np.maximum(limit - log_scores[entries], 0) + _MIN_MARGIN)
    return importance


def too_few_boxes(scores: Sequence[Array], threshold: float) -> str | None:
    """Return why agreeing with boxes of these scores proves nothing, if so. `scores` has an array for each sample."""
    if sum(weights(each, threshold).sum() for each in scores) >= _MIN_CONFIDENT_BOXES:
        return None
    found = sum(map(len, scores))
    boxes = {0: "no box", 1: "only 1 box"}.get(found, f"only {found} boxes")
    unsure = ", with scores near the threshold" if found > 4 * _MIN_CONFIDENT_BOXES else ""
    return f"the source finds {boxes} in {counted(len(scores), 'sample')}{unsure}"


def overlaps_in_a_picture(first: Array, second: Array) -> Array:
    """Return the IoU of each pair of boxes, or 0 where their classes differ."""
    return np.asarray(box_iou(first, second) * (first[:, None, 5] == second[:, 5]))


def matches(overlaps: Array, min_iou: float = IN_A_PICTURE[0]) -> list[tuple[int, int, float]]:
    """Match boxes greedily by IoU, and return the row, column and IoU of each pair. No box is in two pairs."""
    pairs = []
    left = overlaps.copy()
    while left.size and left.max() >= min_iou:
        row, column = np.unravel_index(left.argmax(), left.shape)
        pairs.append((int(row), int(column), float(left[row, column])))
        left[row], left[:, column] = 0, 0
    return pairs


def box_agreement(
    expected: Array, actual: Array, threshold: float, closeness: Callable[[Array, Array], float] | None = None
) -> Agreement:
    """Return how far two sets of boxes in a picture agree. `threshold` is the detector's score threshold.

    `closeness` takes two matched rows, and gives how alike their extras are. Without it, those are landmarks.
    """
    overlaps = overlaps_in_a_picture(expected, actual)
    scores = expected[:, 4], actual[:, 4]
    of_rows = closeness or _landmark_closeness
    return matched_agreement(overlaps, IN_A_PICTURE, scores, threshold, lambda a, b: of_rows(expected[a], actual[b]))


def cloud_agreement(expected: Array, actual: Array, threshold: float) -> Agreement:
    """Return how far two sets of boxes in a cloud agree, by the volume that they share."""
    overlaps = np.zeros((len(expected), len(actual)))
    apart = np.linalg.norm(expected[:, None, :2] - actual[:, :2], axis=2)
    near = apart < np.hypot(expected[:, 3], expected[:, 4])[:, None]
    rows, columns = np.nonzero(near & (expected[:, None, -1] == actual[:, -1]))
    first, second = expected[rows].astype(np.float64), actual[columns].astype(np.float64)
    tops, bottoms = ([each[:, 2] + side * each[:, 5] / 2 for each in (first, second)] for side in (1, -1))
    shared = shared_area(first, second) * (np.minimum(*tops) - np.maximum(*bottoms)).clip(0)
    overlaps[rows, columns] = shared / np.maximum(first[:, 3:6].prod(1) + second[:, 3:6].prod(1) - shared, 1e-30)
    scores = expected[:, -2], actual[:, -2]
    return matched_agreement(
        overlaps, _IN_A_CLOUD, scores, threshold, lambda a, b: _motion_closeness(expected[a], actual[b])
    )


def matched_agreement(
    overlaps: Array,
    ramp: tuple[float, float],
    scores: tuple[Array, Array],
    threshold: float,
    closeness: Callable[[int, int], float],
) -> Agreement:
    """Return the weighted share of both sides' boxes that the other side has too.

    A matched pair scores `clip((IoU - low) / (high - low), 0, 1) * (1 - abs(score_a - score_b))`, where `ramp` is
    `(low, high)`. `closeness` gives what the overlap of a pair does not show, and caps its IoU.
    """
    expected_weights, actual_weights = (weights(each, threshold) for each in scores)
    total = expected_weights.sum() + actual_weights.sum()
    kept = 0.0
    for row, column, overlap in matches(overlaps, ramp[0]):
        place = np.interp(min(overlap, closeness(row, column)), ramp, (0, 1))
        kept += (expected_weights[row] + actual_weights[column]) * place * (1 - abs(scores[0][row] - scores[1][column]))
    return Agreement(min(float(kept / total), 1.0) if total else 1.0, weight=float(total / 2), answer_weight=1)


def _motion_closeness(expected: Array, actual: Array) -> float:
    """Return how alike two boxes are in heading and velocity, up to 1. Their overlap shows neither."""
    turned = abs(np.angle(np.exp(1j * (expected[6] - actual[6])))) / np.pi
    slipped = np.linalg.norm(expected[7:-2] - actual[7:-2]) / max(float(np.linalg.norm(expected[7:-2])), _WALKING_PACE)
    return float(1 - max(turned, slipped))


def _landmark_closeness(expected: Array, actual: Array) -> float:
    """Return how near two boxes' landmarks are, on the scale of an IoU.

    A box that moves by a share of its size loses about twice that share of its IoU.
    """
    if len(expected) == 6:
        return 1.0
    moved = np.linalg.norm((expected[6:] - actual[6:]).reshape(-1, 2), axis=1).mean()
    return float(1 - 2 * moved / max(*(expected[2:4] - expected[:2]), 1))
