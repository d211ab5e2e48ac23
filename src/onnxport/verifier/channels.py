"""The scale of each channel of an output, so that a small one cannot hide behind large ones.

A channel is a slice along any axis. The difficulty is a slice that is small by chance, such as one
element of an embedding that happens to be near zero: honest rounding is large beside it. Such a slice
still varies as much as its neighbours do, and it has little company. Scores beside box coordinates
vary far less, or are more numerous than chance allows.
"""

from collections.abc import Sequence

import numpy as np

from onnxport.core.steps import Array

_FEWEST_VALUES = 4
_CHANCE = 0.05


def rms(values: Array) -> float:
    largest = float(np.abs(values).max(initial=0))
    if not 1e-100 < largest < 1e100:  # The squares would leave float64.
        return largest and largest * rms(values / largest)
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def finite(values: Array) -> Array:
    """In float64, with zeros for whatever is not finite."""
    return np.nan_to_num(values.astype(np.float64), copy=False, nan=0, posinf=0, neginf=0)


def _others(values: Array, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(values.ndim) if other != axis)


def slice_rms(values: Array, axis: int) -> Array:
    result: Array = np.sqrt(np.mean(values * values, axis=_others(values, axis)))
    return result


def channel_scales(outputs: Sequence[Array]) -> dict[int, Array]:
    """For each axis whose length never changes, each slice's scale relative to the whole output."""
    usable = [output for output in outputs if output.size]
    if not usable or len({output.ndim for output in usable}) > 1:
        return {}
    sizes = zip(*(output.shape for output in usable), strict=True)
    axes = [axis for axis, seen in enumerate(sizes) if len(set(seen)) == 1 and seen[0] > 1]
    moments: dict[int, list[Array]] = {axis: [] for axis in axes}
    for output in usable:
        values = finite(output)
        if size := rms(values):
            values /= size
            for axis in axes:
                others = _others(values, axis)
                nonzero = np.count_nonzero(values, axis=others) if others else values != 0
                moments[axis].append(np.stack([values.mean(others), slice_rms(values, axis), nonzero]))
    return {axis: _scales(*np.stack(rows, axis=1)) for axis, rows in moments.items() if rows}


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
