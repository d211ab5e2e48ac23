"""How well a threshold on the cosine tells pairs of one identity from pairs of two."""

from collections.abc import Sequence

import numpy as np

from onnxport.core.records import AcceptRate, AcceptRates
from onnxport.processing import Array

_WANTED = (1e-2, 1e-3)
_CURVE = np.logspace(-6, 0, 37)
_DISTANCES = np.outer(10.0 ** np.arange(-9, -2), np.arange(1000, 10_000)).ravel()
"""The values that 1 minus a threshold can take. They have four digits, so they are finer near a cosine of 1."""
_BLOCK = 256
_MIN_FALSE_ACCEPTS = 3
"""A rate is only stated if this many pairs of two identities make it up."""


def accept_rates(vectors: Array, identities: Sequence[str]) -> AcceptRates:
    """Compare every pair of the unit vectors. A pair is accepted if its cosine is at least the threshold."""
    numbers = np.unique(identities, return_inverse=True)[1]
    histograms = np.zeros((2, len(_DISTANCES)), np.int64)
    for start in range(0, len(vectors), _BLOCK):
        cosines = (vectors[start : start + _BLOCK] @ vectors[start:].T).astype(np.float64)
        bins = np.searchsorted(_DISTANCES, 1 - cosines)
        is_new = np.triu(np.ones(bins.shape, bool), 1)
        is_same = numbers[start : start + _BLOCK, None] == numbers[start:]
        for histogram, chosen in zip(histograms, (is_same, ~is_same), strict=True):
            histogram += np.bincount(bins[is_new & chosen], minlength=len(histogram))
    true_accepts, false_accepts = histograms.cumsum(1)
    genuine, impostor = int(true_accepts[-1]), int(false_accepts[-1])

    def at(rates: Sequence[float]) -> list[AcceptRate]:
        points = []
        for rate in rates:
            step = int(np.searchsorted(false_accepts, rate * impostor, "right")) - 1
            if genuine and rate * impostor >= _MIN_FALSE_ACCEPTS and step >= 0:
                threshold = max(round(1 - _DISTANCES[step], 9), -1)
                points.append(AcceptRate(far=rate, tar=round(true_accepts[step] / genuine, 6), threshold=threshold))
        return points

    curve = at([float(f"{rate:.3g}") for rate in _CURVE])
    return AcceptRates(genuine_pairs=genuine, impostor_pairs=impostor, points=at(_WANTED), curve=curve)
