"""Histograms of a tensor's values, from which the effect of any rounding on the answers follows.

A bin is a float32 without its last 16 bits, so no range has to be known beforehand.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxport.processing import Array

_PER_OCTAVE = 128
_BINS = 13 * _PER_OCTAVE
"""For each sign, down from the largest magnitude. Smaller values round to 0 with any useful scale."""
_ROWS = 32
_COUNTED_VALUES = 1 << 14


@dataclass
class Histograms:
    end: int
    """The number of the bin above the last."""
    shares: Array
    """[2, bins], for the positive and the negative values. Each sample adds up to 1."""
    gradients: Array
    """[rows, 2, bins]: the sum of the signed gradients in each bin.

    A row holds one sample, or the sum of several, whose gradients have independent signs. Its product with the error of
    each bin is the error of the answers. That holds too where the errors are not noise: a flat part of a picture gives
    one value everywhere, and clipped values all move one way.
    """
    samples: int = 1

    @classmethod
    def of(cls, values: Array, gradients: Array, largest: float) -> Self:
        """Count one sample's float32 values. `largest` is their largest magnitude."""
        bins = np.right_shift(values.view(np.uint32), 16, dtype=np.intp).ravel()
        end = max(int(np.float32(abs(largest)).view(np.uint32) >> 16) + 1, _BINS)

        sums = np.bincount(bins, gradients.ravel(), 1 << 16).reshape(1, 2, -1)[..., end - _BINS : end]
        if not np.isfinite(sums.sum()):
            sums = np.zeros_like(sums)
        counted = bins[:: len(bins) // _COUNTED_VALUES | 1]
        counts = np.bincount(counted, minlength=1 << 16).reshape(2, -1)[:, end - _BINS : end]
        return cls(end, counts.astype(np.float32) / max(len(counted), 1), sums.astype(np.float32))

    def add(self, sample: Self) -> None:
        end = max(self.end, sample.end)
        self.shares = _moved(self.shares, end - self.end) + _moved(sample.shares, end - sample.end)
        self.gradients, row = _moved(self.gradients, end - self.end), _moved(sample.gradients, end - sample.end)
        if self.samples < _ROWS:
            self.gradients = np.concatenate([self.gradients, row])
        else:
            self.gradients[self.samples % _ROWS] += row[0]
        self.end = end
        self.samples += 1

    @property
    def values(self) -> Array:
        """[2, bins]: the middle of each bin."""
        middles = ((np.arange(self.end - _BINS, self.end, dtype=np.uint32) << 16) | (1 << 15)).view(np.float32)
        return np.stack([middles, -middles]).astype(np.float64)


def _moved(histogram: Array, bins: int) -> Array:
    """Return the histogram for an end that is `bins` higher."""
    if not bins:
        return histogram
    moved = np.zeros_like(histogram)
    moved[..., : max(_BINS - bins, 0)] = histogram[..., bins:]
    return moved
