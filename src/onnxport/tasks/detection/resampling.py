"""mAP over many draws of the same pictures. The boxes are matched once, and only their weights change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.processing import Array
from onnxport.tasks.detection.agreement import overlaps_in_a_picture

_THRESHOLDS = np.linspace(0.5, 0.95, 10)


@dataclass(frozen=True)
class _Ranking:
    """The boxes that were found of one class, from the highest score."""

    pictures: Array
    hits: Array
    ignored: Array
    """These two are [boxes, thresholds]. A box on a crowd is neither right nor wrong."""
    true_counts: Array
    """The true boxes in each picture."""

    def average_precision(self, counts: Array) -> Array:
        """Return the AP of each draw, over all thresholds. `counts` is [draws, pictures]."""
        weights = counts[:, self.pictures]
        ranks = weights.cumsum(1)
        total = np.zeros(len(counts))
        for hits, ignored in zip(self.hits.T, self.ignored.T, strict=True):
            counted = ranks - (weights * ignored).cumsum(1) if ignored.any() else ranks
            precision = weights[:, hits].cumsum(1) / np.maximum(counted[:, hits], 1)
            total += (np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1] * weights[:, hits]).sum(1)
        return np.asarray(total / len(_THRESHOLDS) / np.maximum(counts @ self.true_counts, 1))


def resampled_map(true: Sequence[Array], found: Sequence[Array]) -> Callable[[Array], Array]:
    """Return the function from counts [draws, pictures] to mAP. Rows are box, crowd flag or score, and class.

    It takes the whole area under each curve, where COCO takes 101 points of it.
    """
    found = [rows[np.argsort(-rows[:, 4], kind="stable")] for rows in found]
    hits, ignored = (np.concatenate(each) for each in zip(*map(_matched, true, found), strict=True))
    pictures = np.repeat(np.arange(len(found)), [len(rows) for rows in found])
    scores, labels = np.concatenate(found)[:, 4:6].T
    true_labels = [rows[rows[:, 4] == 0, 5] for rows in true]
    true_pictures = np.repeat(np.arange(len(true)), [len(each) for each in true_labels])
    all_true = np.concatenate(true_labels)
    rankings = []
    for label in np.unique(all_true):
        order = np.flatnonzero(labels == label)
        order = order[np.argsort(-scores[order], kind="stable")]
        order = order[: np.flatnonzero(hits[order].any(1)).max(initial=-1) + 1]  # Later boxes change nothing.
        true_counts = np.bincount(true_pictures[all_true == label], minlength=len(true))
        rankings.append(_Ranking(pictures[order], hits[order], ignored[order], true_counts))

    def mean_over_classes(counts: Array) -> Array:
        present = sum(counts @ each.true_counts > 0 for each in rankings)
        return np.asarray(sum(each.average_precision(counts) for each in rankings) / np.maximum(present, 1))

    return mean_over_classes


def _matched(true: Array, found: Array) -> tuple[Array, Array]:
    """Return which boxes of one picture are hits at each threshold, and which lie on a crowd. `found` is best first."""
    crowds, objects = true[true[:, 4] != 0], true[true[:, 4] == 0]
    overlaps = overlaps_in_a_picture(found, objects)
    hits = np.zeros((len(found), len(_THRESHOLDS)), bool)
    taken = np.zeros((len(_THRESHOLDS), len(objects)), bool)
    for box in np.flatnonzero(overlaps.max(1, initial=0) >= _THRESHOLDS[0]):
        free = np.where(taken, 0, overlaps[box])
        hits[box] = free.max(1) >= _THRESHOLDS
        taken[hits[box], free.argmax(1)[hits[box]]] = True
    own_areas, crowd_areas = ((rows[:, 2:4] - rows[:, :2]).prod(1) for rows in (found, crowds))
    iou = overlaps_in_a_picture(found, crowds)
    inside = iou / (1 + iou) * (own_areas[:, None] + crowd_areas) / np.maximum(own_areas[:, None], 1e-12)
    return hits, ~hits & (inside.max(1, initial=0)[:, None] >= _THRESHOLDS)
