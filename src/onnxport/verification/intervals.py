"""95% intervals for figures that come from samples, and what they say about a limit.

The samples are drawn again with replacement. That alone gives an interval of zero where no answer changed, so each
draw also gets one unseen sample, which is as bad (for the lower end) or as good (for the upper end) as one can be.
Its share follows Beta(1, n), as in Gaffke's bound. With no miss among n answers, this is Clopper and Pearson's bound.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxport.core.manifest import Verdict
from onnxport.core.records import Interval
from onnxport.processing import Array

_DRAWS = 1000
_TAIL = 0.025
_NORMAL_QUANTILE = 1.96
_VALUES_AT_ONCE = 1 << 18
_MAX_SAMPLES = 100_000
_ROUNDING = 1e-12

Statistic = Callable[[Array], Array]
"""Takes how often each of R draws holds each sample, as [R, samples], and gives the R figures."""


def resampled(statistic: Statistic, groups: Sequence[int]) -> Array:
    """Return the statistic of many draws. `groups` numbers the group of each sample from 0, and groups are drawn whole.

    The seed is fixed, so two statistics of the same samples see the same draws.
    """
    random = np.random.default_rng(0)
    count = max(groups) + 1
    block = max(_VALUES_AT_ONCE // len(groups), 1)
    figures = []
    for start in range(0, _DRAWS, block):
        counts = random.multinomial(count, np.full(count, 1 / count), min(block, _DRAWS - start))
        figures.append(statistic(counts[:, np.asarray(groups)].astype(np.float64)))
    return np.concatenate(figures)


@dataclass(frozen=True)
class Estimate:
    """A figure with its interval."""

    value: float
    low: float
    high: float
    standard_error: float
    samples: int
    unseen: Interval
    """The lowest and the highest figure that one further sample could have."""

    @classmethod
    def of(cls, value: float, draws: Array, samples: int, unseen: Interval) -> Self:
        """`draws` is the figure on the resampled samples. Only their spread is used."""
        # Their mean may be off: a draw repeats samples and misses others, which shifts a figure such as mAP.
        draws = value + (draws - draws.mean())
        unseen = min(unseen[0], value), max(unseen[1], value)
        share = 1 - ((np.arange(len(draws)) + 0.5) / len(draws)) ** (1 / samples)
        low = np.quantile(draws + share * (unseen[0] - draws), _TAIL)
        high = np.quantile(draws + share * (unseen[1] - draws), 1 - _TAIL)
        return cls(value, min(float(low), value), max(float(high), value), float(draws.std()), samples, unseen)

    def within(self, lowest: float, highest: float) -> Self:
        """Return the estimate with its interval cut to what the figure can be."""
        return replace(self, low=min(max(self.low, lowest), self.value), high=max(min(self.high, highest), self.value))

    def widened_to(self, other: "Estimate") -> Self:
        error = max(self.standard_error, other.standard_error)
        return replace(self, low=min(self.low, other.low), high=max(self.high, other.high), standard_error=error)

    @property
    def interval(self) -> Interval:
        """Rounded outwards, for a manifest."""
        return math.floor(self.low * 1e6 + 1e-6) / 1e6, math.ceil(self.high * 1e6 - 1e-6) / 1e6

    def at_least(self, limit: float) -> Verdict:
        if self.low >= limit - _ROUNDING:
            return "passed"
        return "inconclusive" if self.high >= limit else "failed"

    def at_most(self, limit: float) -> Verdict:
        if self.high <= limit + _ROUNDING:
            return "passed"
        return "inconclusive" if self.low <= limit else "failed"

    def on(self, samples: int) -> Self:
        """Return about the estimate that this many samples of the same kind would give."""
        below, above = (self._reach(abs(self.value - extreme), samples) for extreme in self.unseen)
        return replace(self, low=self.value - below, high=self.value + above)

    def samples_to_settle(self, limit: float) -> int | None:
        """Return about how many samples would put the interval on one side of `limit`.

        None if it is there already, or if that would take too many.
        """
        count = self.samples if self.low <= limit <= self.high else _MAX_SAMPLES
        while count < _MAX_SAMPLES:
            count = _rounded_up(1.1 * count)
            if not (larger := self.on(count)).low <= limit <= larger.high:
                return count
        return None

    def _reach(self, to_the_unseen: float, samples: int) -> float:
        """Return how far one end of the interval lies from the figure."""
        by_resampling = _NORMAL_QUANTILE * self.standard_error * math.sqrt(self.samples / samples)
        mean_share, high_share = 1 / (samples + 1), 1 - _TAIL ** (1 / samples)
        return to_the_unseen * mean_share + math.hypot(by_resampling, to_the_unseen * (high_share - mean_share))


def _rounded_up(count: float) -> int:
    """Round up to two digits."""
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return int(math.ceil(count / unit) * unit)


def too_few_samples(estimate: Estimate, limit: float) -> str:
    """Return the sentence for an interval that holds the limit, with the number of samples that would settle it."""
    needed = estimate.samples_to_settle(limit)
    have = "1 test sample is" if estimate.samples == 1 else f"{estimate.samples:,} test samples are"
    if needed is None:
        return f"{have} not enough to decide, and the result is so near the limit that more would hardly help."
    return f"{have} not enough to decide. About {needed:,} are needed."
