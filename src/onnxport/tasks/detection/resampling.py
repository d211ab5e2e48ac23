"""mAP over many draws of the same pictures. The boxes are matched once, and only their weights change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.processing import Array

_THRESHOLDS = np.linspace(0.5, 0.95, 10)


@dataclass(frozen=True)
class Overlaps:
    """What mAP needs of one picture, whether its objects are boxes, keypoints or masks."""

    true_labels: Array
    is_crowd: Array
    """A true object that any number of found ones may lie on."""
    is_ignored: Array
    """A true object that need not be found. Every crowd is one."""
    labels: Array
    scores: Array
    """These two are of the found objects, from the highest score."""
    values: Array
    """[found, true]: the IoU, or what stands for it. 0 where the classes differ."""

    @property
    def wanted(self) -> Array:
        """The classes of the true objects that count."""
        return np.asarray(self.true_labels[~self.is_ignored])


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


def resampled_map(grades: Sequence[Overlaps]) -> Callable[[Array], Array]:
    """Return the function from counts [draws, pictures] to mAP. `grades` has one for each picture.

    It takes the whole area under each curve, where COCO takes 101 points of it.
    """
    hits, ignored = (np.concatenate(each) for each in zip(*map(_matched, grades), strict=True))
    pictures = np.repeat(np.arange(len(grades)), [len(each.scores) for each in grades])
    scores, labels = np.concatenate([each.scores for each in grades]), np.concatenate([each.labels for each in grades])
    true_labels = [each.wanted for each in grades]
    true_pictures = np.repeat(np.arange(len(grades)), [len(each) for each in true_labels])
    all_true = np.concatenate(true_labels)
    rankings = []
    for label in np.unique(all_true):
        order = np.flatnonzero(labels == label)
        order = order[np.argsort(-scores[order], kind="stable")]
        order = order[: np.flatnonzero(hits[order].any(1)).max(initial=-1) + 1]  # Later boxes change nothing.
        true_counts = np.bincount(true_pictures[all_true == label], minlength=len(grades))
        rankings.append(_Ranking(pictures[order], hits[order], ignored[order], true_counts))

    def mean_over_classes(counts: Array) -> Array:
        present = sum(counts @ each.true_counts > 0 for each in rankings)
        return np.asarray(sum(each.average_precision(counts) for each in rankings) / np.maximum(present, 1))

    return mean_over_classes


def _matched(picture: Overlaps) -> tuple[Array, Array]:
    """Return which of the found objects are hits at each threshold, and which lie on one that is ignored."""
    hits, ignored = np.zeros((2, len(picture.scores), len(_THRESHOLDS)), bool)
    taken = np.zeros((len(_THRESHOLDS), len(picture.true_labels)), bool)
    for box in np.flatnonzero(picture.values.max(1, initial=0) >= _THRESHOLDS[0]):
        for marks, among in ((hits, ~picture.is_ignored), (ignored, picture.is_ignored)):
            free = np.where(among & (~taken | picture.is_crowd), picture.values[box], 0)
            marks[box] = (free.max(1) >= _THRESHOLDS) & ~hits[box]
            taken[marks[box], free.argmax(1)[marks[box]]] = True
    return hits, ignored
