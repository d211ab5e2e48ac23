"""Sums over outputs, in float64. An output may be a large map, so these make at most one copy of it."""

import numpy as np

from onnxport.processing import Array


def finite(values: Array) -> Array:
    """Return a float64 copy, with zeros in place of NaN and infinity."""
    result = np.zeros(values.shape)
    np.copyto(result, values, where=np.isfinite(values))
    return result


def distance(one: Array, other: Array) -> Array:
    """Return the absolute difference in float64, with zeros wherever either array is not finite."""
    result = np.zeros(one.shape)
    np.subtract(one, other, out=result, where=np.isfinite(one) & np.isfinite(other), dtype=np.float64)
    np.abs(result, out=result)
    return result


def peak(values: Array) -> float:
    """Return the largest absolute value, or 0 for an empty array."""
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))


def rms(values: Array) -> float:
    """Return the root mean square of all values."""
    largest = peak(values)
    if largest in (0, np.inf):
        return largest
    if not 1e-100 < largest < 1e100:  # The squares would leave float64.
        return largest * rms(values / largest)
    return float(np.sqrt(_sum_of_squares(values, []) / values.size))


def slice_rms(values: Array, axis: int) -> Array:
    """Return the root mean square of each slice along `axis`."""
    result: Array = np.sqrt(_sum_of_squares(values, [axis]) * values.shape[axis] / values.size)
    return result


def _sum_of_squares(values: Array, kept_axes: list[int]) -> Array:
    axes = list(range(values.ndim))
    result: Array = np.einsum(values, axes, values, axes, kept_axes, dtype=np.float64)
    return result


def are_scores(values: Array) -> bool:
    """Whether all values lie from 0 to 1."""
    return bool(values.size and values.min() >= -1e-4 and values.max() <= 1 + 1e-4)


def correlation(first: Array, second: Array) -> float:
    """Return Pearson's correlation of two vectors, or 0 if either is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if len(first) and np.ptp(first) and np.ptp(second) else 0.0
