"""The scale of each channel of an output, so that a small one cannot hide behind large ones.

A channel is a slice along any axis. The difficulty is a slice that is small by chance, such as one
element of an embedding that happens to be near zero: honest rounding is large beside it. Such a slice
still varies as much as its neighbours do, and it has little company. Scores beside box coordinates
vary far less, or are more numerous than chance allows.
"""

from collections.abc import Sequence

import numpy as np

from onnxport.core.arrays import finite, rms, slice_rms
from onnxport.processing import Array

_FEWEST_VALUES = 4
_CHANCE = 0.05


def channel_scales(outputs: Sequence[Array]) -> dict[int, Array]:
    """For each axis whose length never changes, each slice's scale relative to the whole output."""
    shapes = [output.shape for output in outputs if output.size]
    if len({len(shape) for shape in shapes}) != 1:
        return {}
    axes = [axis for axis, seen in enumerate(zip(*shapes, strict=True)) if len(set(seen)) == 1 and seen[0] > 1]
    moments = [found for output in outputs if (found := _moments(output, axes))]
    return {axis: _scales(*np.stack([each[axis] for each in moments], axis=1)) for axis in axes if moments}


def _moments(output: Array, axes: list[int]) -> dict[int, Array]:
    """For each axis, its slices' means, sizes and counts of values that are not zero."""
    values, found = finite(output), {}
    if size := rms(values):
        values /= size
        for axis in axes:
            others = tuple(other for other in range(values.ndim) if other != axis)
            nonzero = np.count_nonzero(values, axis=others) if others else values != 0
            found[axis] = np.stack([values.mean(others), slice_rms(values, axis), nonzero])
    return found


def _scales(means: Array, sizes: Array, nonzero: Array) -> Array:
    """Each argument is [samples, channels]."""
    reliable = nonzero.sum(0) >= _FEWEST_VALUES
    if not reliable.any():
        return np.ones(len(reliable))
    centre = np.median(means, axis=0)
    spread = _typical(np.sqrt(np.maximum(sizes**2 - 2 * centre * means + centre**2, 0)))
    # A channel that is mostly switched off is as large as it gets when it is on.
    size = np.where(_typical(sizes) > 0, _typical(sizes), sizes.max(0))
    if not rms(spread):
        return np.ones(len(reliable))
    company = np.searchsorted(np.sort(size[reliable]), 3 * size, side="right")
    by_chance = len(size) * size > _CHANCE * company
    scales = np.where(by_chance, np.maximum(size, spread / rms(spread)), size)
    return np.where(reliable, scales, np.median(scales[reliable]))


def _typical(values: Array) -> Array:
    result: Array = np.quantile(values, 0.75, axis=0, method="higher")
    return result
