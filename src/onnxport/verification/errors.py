"""How far one array is from another, against the scale that the reference has."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.core.arrays import distance, finite, peak, rms, slice_rms
from onnxport.core.manifest import Limits
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.verification.channels import channel_scales

_FULL_ROUNDING, _SMALL_ROUNDING = 2.0**-22, 2.0**-12
"""The absolute error of a value that was rounded while it was near 1, as a probability is."""
_QUIET = 1e-3
"""An answer that is this much smaller than the usual one is judged as if it were no smaller."""
_FAINT = 1e-5
"""Probabilities that stay below it have so few steps that the allowance for those would hide a fault."""
_BLOCK = 1 << 18
_SAMPLES_FOR_SCALES = 100


def figure_beside(figure: float, limit: float, digits: int = 2) -> str:
    """With as many digits as it takes to show on which side of the limit the figure is."""
    texts = (f"{figure:.{count}g}" for count in range(digits, 17))
    shown = float(f"{limit:g}")
    return next((text for text in texts if np.sign(float(text) - shown) == np.sign(figure - limit)), repr(figure))


@dataclass(frozen=True)
class Errors:
    relative_l2: float
    worst_element: float
    worst_channel: float
    channel: str
    absolute: float
    """Root mean square."""

    def excess(self, limits: Limits) -> str | None:
        for name, error, limit in (
            ("the relative L2 error", self.relative_l2, limits.relative_l2),
            (f"the relative error at {self.channel}", self.worst_channel, limits.worst_channel),
            ("the largest relative error of one value", self.worst_element, limits.worst_element),
        ):
            if not error <= limit:
                return f"{name} is {figure_beside(error, limit)}, over the limit of {limit:g}"
        return None


class Scale:
    """What the reference's answers for one output say about its size."""

    def __init__(
        self, expected: Sequence[Array], precision: Precision, *, channels: bool = True, pooled: bool = False
    ) -> None:
        """With `pooled`, a channel that has one value a sample is judged over all samples, by `pooled_error`."""
        sizes = [size for output in expected if (size := rms(finite(output)))]
        self._usual = float(np.quantile(sizes, 0.5, method="lower")) if sizes else 0.0
        self._channels = channel_scales(expected[:: -(-len(expected) // _SAMPLES_FOR_SCALES)]) if channels else {}
        self._pooled, self._compared = pooled, 0
        self._squared_errors: dict[int, Array] = {}
        self._are_probabilities = precision is Precision.FP16 and all(
            o.min() >= 0 and o.max() <= 1 for o in expected if o.size
        )
        self._rounding = _FULL_ROUNDING if precision is Precision.FP32 else _SMALL_ROUNDING
        self._largest, self._allowed_for_steps = 0.0, False

    @property
    def is_lost_in_rounding(self) -> bool:
        """Whether what was forgiven as rounding is much of the largest answer that was compared."""
        return self._allowed_for_steps and 0 < self._largest < _FAINT

    def errors(self, expected: Array, actual: Array) -> Errors:
        """Both have one shape, and are finite in the same places."""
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
        worst, channel = 0.0, ""
        for axis, usual in self._channels_of(expected).items():
            beyond_rounding = slice_rms(difference, axis) - self._rounding * min(1.0, 1 / size)
            ratios = beyond_rounding / np.maximum(slice_sizes[axis], usual)
            if self._pooled and len(usual) == expected.size:
                self._squared_errors[axis] = self._squared_errors.get(axis, 0) + np.maximum(ratios, 0) ** 2
            elif ratios.max() > worst:
                worst, channel = float(ratios.max()), f"index {ratios.argmax()} of axis {axis}"
        return Errors(rms(difference), float(difference.max() / max(largest, 1.0)), worst, channel, absolute)

    def pooled_error(self) -> Errors:
        """One value can be far off by chance. A channel that is lost is far off in every sample."""
        worst, channel = 0.0, ""
        for axis, squares in self._squared_errors.items():
            if (error := float(np.sqrt(squares.max() / self._compared))) > worst:
                worst, channel = error, f"index {squares.argmax()} of axis {axis}"
        return Errors(0.0, 0.0, worst, channel, 0.0)

    def _channels_of(self, output: Array) -> dict[int, Array]:
        """The scales come from some of the samples, and another may have other sizes."""
        return {axis: usual for axis, usual in self._channels.items() if output.shape[axis : axis + 1] == usual.shape}

    def _sizes(self, expected: Array, actual: Array) -> tuple[float, float, dict[int, Array]]:
        """The size of an answer and, in that unit, its largest value and the sizes of its slices."""
        wanted = finite(expected)
        size = max(rms(wanted), _QUIET * self._usual) or rms(finite(actual)) or 1.0
        wanted /= size
        return size, peak(wanted), {axis: slice_rms(wanted, axis) for axis in self._channels_of(wanted)}


def _comes_in_steps(output: Array) -> bool:
    """onnxruntime computes a sigmoid as 0.5 + x, so a small probability comes in steps of 2^-25."""
    blocks = map(finite, np.array_split(output.ravel(), 1 + output.size // _BLOCK))
    return not any(peak(block) > 1 or np.any(block * 2.0**25 % 1) for block in blocks)


def _is_few_steps(output: Array) -> bool:
    return bool(output.any()) and _comes_in_steps(output)


def _steepness(probabilities: Array) -> Array:
    """A small probability is the exponential of a logit, so it is off by as much as the whole logit was rounded."""
    return np.clip(-np.log(np.maximum(probabilities, 1e-30)) / 2, 1, 4)


def non_finite_mismatch(expected: Array, actual: Array) -> str | None:
    if expected.dtype.kind in "iub" and actual.dtype.kind in "iub":
        return None
    odd = ~np.isfinite(expected) | ~np.isfinite(actual)
    wanted, got = expected[odd], actual[odd]
    differing = np.flatnonzero((wanted != got) & ~(np.isnan(wanted) & np.isnan(got)))
    if not differing.size:
        return None
    first = differing[0]
    return f"{differing.size} value(s) differ by NaN or infinity, such as {got[first]:.4g} for {wanted[first]:.4g}"
