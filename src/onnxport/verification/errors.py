"""How far one array is from another, against the scale that the reference has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.core.arrays import distance, finite, peak, rms, slice_rms
from onnxport.core.manifest import Limits
from onnxport.core.messages import counted
from onnxport.precision import Precision
from onnxport.processing import Array

_FULL_ROUNDING, _SMALL_ROUNDING = 2.0**-22, 2.0**-12
"""The absolute error of a value that was rounded while it was near 1, as a probability is."""
_QUIET = 1e-3
"""An answer that is this much smaller than the usual one is measured as if it were no smaller."""
_FAINT = 1e-5
"""Probabilities that stay below it have so few steps that the allowance for those would hide a fault."""
_BLOCK = 1 << 18
_SAMPLES_FOR_SCALES = 100

_MIN_VALUES = 4
_CHANCE = 0.05


def format_beside_limit(value: float, limit: float, digits: int = 2) -> str:
    """Format a number with at least `digits` digits, and as many as it takes to show on which side of `limit` it is."""
    texts = (f"{value:.{count}g}" for count in range(digits, 17))
    shown = float(f"{limit:g}")
    return next((text for text in texts if np.sign(float(text) - shown) == np.sign(value - limit)), repr(value))


@dataclass(frozen=True)
class Errors:
    """The errors of one output for one sample. `channel` names the worst channel in words."""

    relative_l2: float
    worst_element: float
    worst_channel: float
    channel: str
    absolute: float
    """The root mean square of the difference."""

    def excess(self, limits: Limits) -> str | None:
        """Return the first error that is over its limit, in words, or None."""
        for name, error, limit in (
            ("the relative L2 error", self.relative_l2, limits.relative_l2),
            (f"the relative error at {self.channel}", self.worst_channel, limits.worst_channel),
            ("the largest relative error of one value", self.worst_element, limits.worst_element),
        ):
            if not error <= limit:
                return f"{name} is {format_beside_limit(error, limit)}, over the limit of {limit:g}"
        return None


class Scale:
    """The size of one output in the reference's answers, against which errors are measured."""

    def __init__(
        self, expected: Sequence[Array], precision: Precision, *, channels: bool = True, pooled: bool = False
    ) -> None:
        """`expected` has the reference's output for each sample, and `channels` turns on the errors of channels.

        With `pooled`, a channel that has one value a sample is measured over all samples, by `pooled_error`.
        """
        sizes = [size for output in expected if (size := rms(finite(output)))]
        self._usual = float(np.quantile(sizes, 0.5, method="lower")) if sizes else 0.0
        step = math.ceil(len(expected) / _SAMPLES_FOR_SCALES)
        self._channels = channel_scales(expected[::step]) if channels else {}
        self._pooled = pooled
        self._compared = 0
        self._squared_errors: dict[int, Array] = {}
        self._are_probabilities = precision is Precision.FP16 and all(
            o.min() >= 0 and o.max() <= 1 for o in expected if o.size
        )
        self._rounding = _FULL_ROUNDING if precision is Precision.FP32 else _SMALL_ROUNDING
        self._largest = 0.0
        self._allowed_for_steps = False

    @property
    def is_lost_in_rounding(self) -> bool:
        """Whether what was forgiven as rounding is much of the largest answer that was compared."""
        return self._allowed_for_steps and 0 < self._largest < _FAINT

    def errors(self, expected: Array, actual: Array) -> Errors:
        """Measure one sample. Both arrays have the same shape, and are finite in the same places."""
        size, largest, slice_sizes = self._sizes(expected, actual)
        self._compared += 1
        difference = distance(expected, actual)
        absolute = rms(difference)
        self._largest = max(self._largest, size * largest)
        # All zeros may be a probability below the first step, or a small output that was lost.
        if _is_few_steps(expected) or (_comes_in_steps(actual) and (actual.any() or self._usual > _FAINT)):
            self._allowed_for_steps = True
            difference -= _FULL_ROUNDING
            np.maximum(difference, 0, out=difference)
        if self._are_probabilities:
            difference /= _steepness(finite(expected))
        if not difference.any():
            return Errors(0.0, 0.0, 0.0, "", absolute)
        difference /= size
        worst = 0.0
        channel = ""
        for axis, usual in self._channels_of(expected).items():
            beyond_rounding = slice_rms(difference, axis) - self._rounding * min(1.0, 1 / size)
            ratios = beyond_rounding / np.maximum(slice_sizes[axis], usual)
            if self._pooled and len(usual) == expected.size:
                self._squared_errors[axis] = self._squared_errors.get(axis, 0) + np.maximum(ratios, 0) ** 2
            elif ratios.max() > worst:
                worst = float(ratios.max())
                channel = f"index {ratios.argmax()} of axis {axis}"
        return Errors(rms(difference), float(difference.max() / max(largest, 1.0)), worst, channel, absolute)

    def pooled_error(self) -> Errors:
        """Return the error of the worst pooled channel over all samples so far.

        One value can be far off by chance. A channel that is lost is far off in every sample.
        """
        worst = 0.0
        channel = ""
        for axis, squares in self._squared_errors.items():
            if (error := float(np.sqrt(squares.max() / self._compared))) > worst:
                worst = error
                channel = f"index {squares.argmax()} of axis {axis}"
        return Errors(0.0, 0.0, worst, channel, 0.0)

    def _channels_of(self, output: Array) -> dict[int, Array]:
        """Return the channel scales that fit this output. They come from some of the samples, and sizes may vary."""
        return {axis: usual for axis, usual in self._channels.items() if output.shape[axis : axis + 1] == usual.shape}

    def _sizes(self, expected: Array, actual: Array) -> tuple[float, float, dict[int, Array]]:
        """Return the size of an answer and, in that unit, its largest value and the sizes of its slices."""
        wanted = finite(expected)
        size = max(rms(wanted), _QUIET * self._usual) or rms(finite(actual)) or 1.0
        wanted /= size
        return size, peak(wanted), {axis: slice_rms(wanted, axis) for axis in self._channels_of(wanted)}


def _comes_in_steps(output: Array) -> bool:
    """Whether all values are multiples of 2^-25, as small results of onnxruntime's sigmoid, 0.5 + x, are."""
    blocks = map(finite, np.array_split(output.ravel(), 1 + output.size // _BLOCK))
    return not any(peak(block) > 1 or np.any(block * 2.0**25 % 1) for block in blocks)


def _is_few_steps(output: Array) -> bool:
    return bool(output.any()) and _comes_in_steps(output)


def _steepness(probabilities: Array) -> Array:
    """Return by what factor each probability magnifies rounding.

    A small probability is the exponential of a logit, so it is off by as much as the whole logit was rounded.
    """
    return np.clip(-np.log(np.maximum(probabilities, 1e-30)) / 2, 1, 4)


def non_finite_mismatch(expected: Array, actual: Array) -> str | None:
    """Return how the arrays differ in NaN or infinity, in words, or None if they do not."""
    if expected.dtype.kind in "iub" and actual.dtype.kind in "iub":
        return None
    odd = ~np.isfinite(expected) | ~np.isfinite(actual)
    wanted, got = expected[odd], actual[odd]
    differing = np.flatnonzero((wanted != got) & ~(np.isnan(wanted) & np.isnan(got)))
    if not differing.size:
        return None
    first = differing[0]
    return (
        f"NaN or infinity makes a difference in {counted(differing.size, 'value')}, "
        f"such as {got[first]:.4g} instead of {wanted[first]:.4g}"
    )


def channel_scales(outputs: Sequence[Array]) -> dict[int, Array]:
    """Return the scale of each channel relative to the whole output, for each axis whose length never changes.

    With these scales, a small channel cannot hide behind large ones. A channel is a slice along any axis.

    The difficulty is a slice that is small by chance, such as one element of an embedding that happens to be near zero:
    ordinary rounding is large beside it. Such a slice still varies as much as its neighbours do, and few others are as
    small. Scores beside box coordinates vary far less, or are more numerous than chance allows.
    """
    shapes = [output.shape for output in outputs if output.size]
    if len({len(shape) for shape in shapes}) != 1:
        return {}
    axes = [axis for axis, seen in enumerate(zip(*shapes, strict=True)) if len(set(seen)) == 1 and seen[0] > 1]
    moments = [found for output in outputs if (found := _moments(output, axes))]
    if not moments:
        return {}
    scales = {}
    for axis in axes:
        means, sizes, nonzero = np.stack([each[axis] for each in moments], axis=1)
        scales[axis] = _scales(means, sizes, nonzero)
    return scales


def _moments(output: Array, axes: list[int]) -> dict[int, Array]:
    """Return for each axis its slices' means, sizes and counts of nonzero values. Empty for an output of zeros."""
    values = finite(output)
    found = {}
    if size := rms(values):
        values /= size
        for axis in axes:
            others = tuple(other for other in range(values.ndim) if other != axis)
            nonzero = np.count_nonzero(values, axis=others) if others else values != 0
            found[axis] = np.stack([values.mean(others), slice_rms(values, axis), nonzero])
    return found


def _scales(means: Array, sizes: Array, nonzero: Array) -> Array:
    """Return each channel's scale from the results of `_moments`. Each argument is [samples, channels]."""
    reliable = nonzero.sum(0) >= _MIN_VALUES
    if not reliable.any():
        return np.ones(len(reliable))
    centre = np.median(means, axis=0)
    spread = _upper_quartile(np.sqrt(np.maximum(sizes**2 - 2 * centre * means + centre**2, 0)))
    # A channel that is mostly switched off is as large as it gets when it is on.
    size = np.where(_upper_quartile(sizes) > 0, _upper_quartile(sizes), sizes.max(0))
    if not rms(spread):
        return np.ones(len(reliable))
    as_small = np.searchsorted(np.sort(size[reliable]), 3 * size, side="right")
    by_chance = len(size) * size > _CHANCE * as_small
    scales = np.where(by_chance, np.maximum(size, spread / rms(spread)), size)
    return np.where(reliable, scales, np.median(scales[reliable]))


def _upper_quartile(values: Array) -> Array:
    result: Array = np.quantile(values, 0.75, axis=0, method="higher")
    return result
