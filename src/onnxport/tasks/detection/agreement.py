"""How far two sets of detections are the same answer."""

import numpy as np

from onnxport.processing import Array
from onnxport.processing.boxes import box_iou
from onnxport.tasks.base import Agreement

_SAME_OBJECT, _SAME_PLACE = 0.5, 0.95
"""The IoU at which two boxes begin to count as one, and at which they fully do, as in COCO's mAP."""
_LIGHTEST = 0.02


def weights(detections: Array, threshold: float) -> Array:
    """Boxes near the threshold come and go in any honest build. From halfway to a score of 1, a box counts fully."""
    return np.asarray(np.clip(2 * (detections[:, 4] - threshold) / (1 - threshold), _LIGHTEST, 1), np.float64)


def matches(first: Array, second: Array) -> list[tuple[int, int, float]]:
    """Pairs of boxes of one class with their IoU, from the closest. No box is in two."""
    overlaps = box_iou(first, second) * (first[:, None, 5] == second[:, 5])
    pairs = []
    while overlaps.size and overlaps.max() >= _SAME_OBJECT:
        row, column = np.unravel_index(overlaps.argmax(), overlaps.shape)
        pairs.append((int(row), int(column), float(overlaps[row, column])))
        overlaps[row], overlaps[:, column] = 0, 0
    return pairs


def box_agreement(expected: Array, actual: Array, threshold: float) -> Agreement:
    """The weighted share of the boxes of both sides that the other has too, in the same place and with its score."""
    theirs, ours = weights(expected, threshold), weights(actual, threshold)
    total, kept = theirs.sum() + ours.sum(), 0.0
    for row, column, overlap in matches(expected, actual):
        closeness = min(overlap, _landmark_closeness(expected[row], actual[column]))
        place = np.clip((closeness - _SAME_OBJECT) / (_SAME_PLACE - _SAME_OBJECT), 0, 1)
        kept += (theirs[row] + ours[column]) * place * (1 - abs(expected[row, 4] - actual[column, 4]))
    return Agreement(min(float(kept / total), 1.0) if total else 1.0, weight=float(total / 2))


def _landmark_closeness(expected: Array, actual: Array) -> float:
    """A box that moves by a share of its size loses about twice that share of its IoU."""
    if len(expected) == 6:
        return 1.0
    moved = np.linalg.norm((expected[6:] - actual[6:]).reshape(-1, 2), axis=1).mean()
    return float(1 - 2 * moved / max(*(expected[2:4] - expected[:2]), 1))
