"""The mean agreement over the samples of a check, its interval, and how it stands to the threshold."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from onnxport.core.manifest import OutputMetrics, Verdict
from onnxport.core.messages import interval_text, measure_text
from onnxport.core.running import Sample
from onnxport.tasks.parts import Agreement, weighted_mean
from onnxport.verification.criteria import Criterion
from onnxport.verification.errors import format_beside_limit
from onnxport.verification.intervals import Estimate, resampled, too_few_samples

_LOWEST_ADVICE_FOR_NUMBERS = 0.9
_SECONDS_FOR_NEW_EVIDENCE = 2


def derived_samples(samples: Sequence[Sample]) -> set[int]:
    """Return the positions of the samples that add no evidence: made from others, or frames soon after another."""
    derived = set()
    seen = set()
    for at, sample in enumerate(samples):
        moment = at if sample.seconds is None else (sample.file, sample.seconds // _SECONDS_FOR_NEW_EVIDENCE)
        if sample.generated or sample.joined or moment in seen:
            derived.add(at)
        seen.add(moment)
    return derived


def estimate_agreement(agreements: Mapping[int, Agreement], derived: Collection[int] = ()) -> Estimate:
    """Return the weighted mean with its interval. Both arguments hold the positions of samples.

    The `derived` samples count in the mean, but make it no more certain.
    """
    values, weights, answers = np.array([(a.value, a.weight, a.answer_weight) for a in agreements.values()]).T
    own_weights = [each.weight for at, each in agreements.items() if at not in derived] or list(weights)
    count, usual_weight = len(own_weights), float(np.mean(own_weights))
    # An unseen sample may change one answer, or lose several times as much as the worst that was seen.
    worse_than_seen = (2 + 16 / count) * (weights * (1 - values)).max()
    unseen_loss = max(answers.max(), min(worse_than_seen, usual_weight)) / usual_weight
    draws = resampled(weighted_mean(values, weights), range(len(values))) * math.sqrt(len(values) / count)
    estimate = Estimate.of(float(np.average(values, weights=weights)), draws, count, (1 - unseen_loss, 1))
    return estimate.within(min(values.min(), 0), max(values.max(), 1))


class Threshold:
    """Holds the mean agreement of one output against its criterion, and writes the interval into `metrics`."""

    def __init__(self, estimate: Estimate, criterion: Criterion, metrics: OutputMetrics) -> None:
        self._estimate, self._criterion, self._metrics = estimate, criterion, metrics
        self.verdict: Verdict = "passed"
        limit = criterion.min_agreement
        if criterion.choosing_for:  # The interval is then the one that the test would give.
            estimate = estimate.on(criterion.choosing_for)
            if limit is not None and estimate.value < limit:
                self.verdict = "failed"
        elif limit is not None:
            self.verdict = estimate.at_least(limit)
        metrics.agreement_interval = estimate.interval
        metrics.standard_error = float(f"{estimate.standard_error:.3g}")

    @property
    def reason(self) -> str:
        """Why the verdict is not `passed`."""
        estimate, limit = self._estimate, self._criterion.min_agreement or 0
        figure = f"{measure_text(self._metrics.measure)} is {format_beside_limit(estimate.value, limit, 4)}"
        if not self._criterion.choosing_for:
            figure += f" ({interval_text(estimate.interval)})"
        if self.verdict == "failed":
            return f"{figure}, below the threshold of {limit:g}"
        return f"{figure}, and the threshold is {limit:g}. {too_few_samples(estimate, limit)}"

    def leave_open(self) -> None:
        """Make an output that has passed so far `inconclusive`, if the interval holds the threshold."""
        metrics = self._metrics
        if self.verdict == "inconclusive" and metrics.verdict == "passed":
            metrics.verdict, metrics.reason, metrics.too_few_samples = "inconclusive", self.reason, True
            metrics.samples_needed = self._estimate.samples_to_settle(self._criterion.min_agreement or 0)

    @property
    def advisable(self) -> float | None:
        """A lower threshold that the build meets. None if that would also let a broken build pass."""
        criterion = self._criterion
        lower = math.floor(self._estimate.low * 1e4) / 1e4
        is_numbers = criterion.compares_numbers or criterion.function is not None
        return lower if lower >= (_LOWEST_ADVICE_FOR_NUMBERS if is_numbers else criterion.usual_threshold) else None
