"""The verdict on one output tensor, over all samples."""

import math
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxport.core.manifest import Limits, OutputMetrics, Transcript
from onnxport.core.messages import counted
from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.program.ports import shape_text
from onnxport.tasks.parts import Agreement
from onnxport.verification.agreement import Threshold, estimate_agreement
from onnxport.verification.criteria import Criterion, widened
from onnxport.verification.emptiness import is_text, why_uninformative
from onnxport.verification.errors import Errors, Scale, format_beside_limit, non_finite_mismatch
from onnxport.verification.rounding import RoundingTolerance, decided_by_ties


@dataclass(frozen=True)
class _Measurement:
    """One sample's two outputs, measured against each other."""

    errors: Errors | None
    agreement: Agreement
    problem: str | None


class Comparator:
    """Holds one output against its criterion. It is shown the candidate's values one sample at a time."""

    def __init__(self, criterion: Criterion, expected: Sequence[Array], derived: Collection[int] = ()) -> None:
        """`expected` has the reference's output for each sample. `derived` numbers those that were made from others."""
        tolerances = criterion.tolerances
        self._criterion = criterion
        self._measure = criterion.measure
        self._function = criterion.function
        self._expected = expected
        self._kind = expected[0].dtype.kind
        self.limits = criterion.limits
        self.has_threshold = tolerances.has_threshold
        self.widest_limits = self.limits
        """The limits of the sample that was allowed the most."""
        self._may_widen = tolerances.precision is Precision.FP16 and tolerances.tolerance is None
        self._scale = None
        if self._kind == "f":
            pooled = self.has_threshold and criterion.is_assumed
            self._scale = Scale(expected, tolerances.precision, channels=criterion.checks_channels, pooled=pooled)
        self._accumulator = criterion.measure.accumulator()
        self._agreements: dict[int, Agreement] = {}
        self._derived = derived
        self._other_agreements: dict[str, list[Agreement]] = {task: [] for task in criterion.alternatives}
        self._errors: list[Errors] = []
        self._tied_values = 0
        self._was_rearranged = False
        self._partly_compared: list[Sample] = []
        self._beyond_any_threshold: str | None = None
        self._worst_sample: tuple[float, str] = (math.inf, "")
        self._metrics = OutputMetrics(
            output=str(criterion.key),
            verdict="passed",
            min_agreement=criterion.min_agreement,
            assumed=criterion.is_assumed,
            answers_decide=not criterion.limits_decide,
        )

    @property
    def has_failed(self) -> bool:
        return self._metrics.verdict == "failed"

    def is_fair(self, sample: Sample) -> bool:
        """Whether this output can be compared on the sample. An extreme input breaks a source in 16 bits too."""
        return not sample.extreme or self._criterion.tolerances.source_format is None

    def agrees(self, expected: Array, actual: Array | None) -> bool:
        """Whether two outputs are within the limits. Nothing is recorded."""
        if actual is None or self._mismatch(expected, actual):
            return False
        # A scale keeps a record of what it measures.
        return not expected.size or not self._measure_pair(expected, actual, self.limits, deepcopy(self._scale)).problem

    def note_rows(self, sample: Sample, *, is_partial: bool) -> None:
        """Record that the sample's rows were compared as a set, and whether some were too many to look for."""
        self._was_rearranged = True
        if is_partial:
            self._partly_compared.append(sample)

    def reject(self, index: int, sample: str, actual: Array | None, problem: str) -> str:
        """Record an output whose rows are wrong, whatever the errors of its values. Return `problem`."""
        self._beyond_any_threshold = self._beyond_any_threshold or problem
        self._fail(f'{problem}, on the input "{sample}"', sample)
        self.compare(index, sample, actual)
        return problem

    def compare(
        self,
        index: int,
        sample: str,
        actual: Array | None,
        rounding_tolerance: RoundingTolerance | None = None,
        aligned: Array | None = None,
    ) -> str | None:
        """Record the candidate's output for sample number `index`, and return what is wrong with it, if anything.

        `aligned` is the reference's output with its rows in the candidate's order.
        """
        expected = self._expected[index] if aligned is None else aligned
        problem = self._mismatch(expected, actual)
        self._beyond_any_threshold = self._beyond_any_threshold or problem
        if problem is None and actual is not None and expected.size:
            measurement = self._measure_pair(expected, actual, self.limits, self._scale)
            if measurement.problem and rounding_tolerance and not self.has_threshold and not self.has_failed:
                measurement = self._allow_for(rounding_tolerance, expected, actual, measurement)
            self._record(index, measurement, expected, actual)
            problem = measurement.problem
            if not measurement.errors:
                self._beyond_any_threshold = self._beyond_any_threshold or problem
            self._worst_sample = min(self._worst_sample, (measurement.agreement.value, sample))
        if is_text(expected) and actual is not None and actual.size == 1:
            transcript = Transcript(sample=sample, reference=str(expected.item()), candidate=str(actual.item()))
            self._metrics.transcripts = [*self._metrics.transcripts, transcript]
        if problem:
            self._fail(f'{problem}, on the input "{sample}"', sample)
        return problem

    def conclude(self) -> OutputMetrics:
        """Return the metrics over all samples, with the verdict."""
        metrics = self._metrics
        if self._agreements and (self.has_threshold or not self._criterion.compares_numbers):
            metrics.measure = getattr(self._function, "__name__", None) or self._measure.title
            metrics.agreement = _mean(list(self._agreements.values()))
            metrics.lowest_agreement = min(each.value for each in self._agreements.values())
            metrics.other_measures = self._accumulator.metrics()
            metrics.other_readings = {task: _mean(found) for task, found in self._other_agreements.items() if found}
        if self._scale and (pooled := self._scale.pooled_error()).worst_channel:
            self._note_errors(pooled)
            if problem := pooled.excess(self.limits):
                self._fail(f"{problem}, over all samples", self._worst_sample[1])
        threshold = None
        if metrics.agreement is not None and self.has_threshold:
            threshold = Threshold(estimate_agreement(self._agreements, self._derived), self._criterion, metrics)
            self._hold_to(threshold)
        if metrics.verdict == "passed" and not self._criterion.may_be_constant:
            faint = self._scale is not None and self._scale.is_lost_in_rounding
            metrics.reason = why_uninformative(self._expected, [each.absolute for each in self._errors], faint=faint)
            metrics.reason = metrics.reason or self._too_many_ties()
            if not self._criterion.limits_decide:
                metrics.reason = metrics.reason or self._accumulator.too_little()
            metrics.verdict = "inconclusive" if metrics.reason else "passed"
        if threshold:
            threshold.leave_open()
        return metrics

    def allowances(self) -> list[str]:
        """Return a warning for each difference that was put down to the source's own rounding."""
        name = self._metrics.output
        found = []
        if self._tied_values:
            found.append(
                f"Output {name!r} differs in {counted(self._tied_values, 'value')} where the source has a tie "
                "before an operator such as ArgMax or Floor. Rounding decides those values, so they were not counted."
            )
        if self._was_rearranged and not self.has_threshold:
            found.append(
                f"Output {name!r} was compared as a set of rows, in any order. "
                "The source has a tie before a TopK or an NMS, so rounding decides the order of those rows."
            )
        if self._partly_compared:
            found.append(
                f"In output {name!r}, only some rows were compared, because too many have equal scores, on: "
                f"{'; '.join(sample.name for sample in self._partly_compared)}."
            )
        if self.widest_limits != self.limits:
            found.append(
                f"Output {name!r} is sensitive to fp16: rounding only the source's weights already changes it a lot. "
                f"So its limit rose from {self.limits.relative_l2:g} to at most {self.widest_limits.relative_l2:g}. "
                f"To keep the usual limit, give --tolerance {self.limits.relative_l2:g}."
            )
        return found if self._metrics.verdict != "failed" else []

    def _too_many_ties(self) -> str | None:
        """Return why ties left too many rows uncompared, if they did. A few blank generated inputs do not count."""
        samples = self._partly_compared
        if all(sample.generated for sample in samples) and 2 * len(samples) <= len(self._expected):
            return None
        return f"so many rows have the same score on {samples[0].name} that rounding alone chooses among them"

    def _hold_to(self, threshold: Threshold) -> None:
        """Fail the output if its mean agreement is below the threshold, or if the accumulator finds a problem."""
        metrics = self._metrics
        if metrics.min_agreement is None:
            return
        if threshold.verdict == "failed":
            lower = threshold.advisable
            metrics.obstacle = obstacle = self._problem_under(lower) if lower else None
            metrics.reachable_budget = None if obstacle else lower
            metrics.verdict = "passed"  # The threshold is the more telling cause.
            more = f", and a lower threshold would fail too: {obstacle}" if obstacle else ""
            self._fail(threshold.reason + more, self._worst_sample[1])
        elif not self._function and (problem := self._accumulator.problem(metrics.min_agreement)):
            self._fail(problem, self._worst_sample[1])

    def _problem_under(self, threshold: float) -> str | None:
        """Return what would still fail the output under this lower threshold, if anything."""
        if self._beyond_any_threshold:
            return self._beyond_any_threshold
        limits = replace(self._criterion.tolerances, threshold=threshold).limits
        errors = list(self._errors) if self._criterion.limits_decide else []
        if self._scale:
            errors.append(self._scale.pooled_error())
        for each in errors:
            if problem := each.excess(limits):
                return problem
        return None if self._function else self._accumulator.problem(threshold)

    def _fail(self, reason: str, sample: str) -> None:
        if self._metrics.verdict != "failed":
            self._metrics.verdict = "failed"
            self._metrics.reason = reason
            self._metrics.sample = sample

    def _mismatch(self, expected: Array, actual: Array | None) -> str | None:
        """Return what makes two outputs impossible to measure against each other, if anything."""
        if actual is None:
            return "the candidate has no such output"
        if actual.shape != expected.shape:
            return f"the shape is {shape_text(actual.shape)} instead of {shape_text(expected.shape)}"
        only_one_is_numeric = (actual.dtype.kind in "fiub") != (self._kind in "fiub")
        if only_one_is_numeric or (self._kind == "f" and actual.dtype.kind != "f"):
            return f"the type is {actual.dtype} instead of {expected.dtype}"
        return non_finite_mismatch(expected, actual) if self._scale else None

    def _note_errors(self, errors: Errors) -> None:
        for name in ("relative_l2", "worst_element", "worst_channel"):
            error = float(f"{min(getattr(errors, name), 1e300):.3g}")
            setattr(self._metrics, name, max(error, getattr(self._metrics, name) or 0.0))

    def _measure_pair(self, expected: Array, actual: Array, limits: Limits, scale: Scale | None) -> _Measurement:
        problem = None
        found = None
        errors = scale.errors(expected, actual) if scale else None
        if errors:
            problem = errors.excess(limits) if self._criterion.limits_decide else None
            found = Agreement(max(1 - errors.relative_l2, 0.0))
        if self._function:
            value = _users_measure(self._function, expected, actual)
            found = Agreement(value, answer_weight=float(value in (0, 1)))  # It may count answers.
        elif by_task := self._measure.agreement(expected, actual, self.limits.relative_l2):
            found = by_task
        elif self._kind == "b" and self._criterion.min_agreement is not None:
            found = _mask_agreement(expected, actual != 0)
        elif found is None:
            wrong = np.count_nonzero(expected != actual)
            problem = f"{wrong} of {expected.size} values differ" if wrong else None
            found = Agreement(1 - wrong / expected.size, answer_weight=1 / expected.size)
        if found.beyond_rounding and not self.has_threshold:
            problem = problem or f"{self._measure.title} is {format_beside_limit(found.value, 1, 4)}"
        return _Measurement(errors, found, problem)

    def _allow_for(
        self, rounding_tolerance: RoundingTolerance, expected: Array, actual: Array, measurement: _Measurement
    ) -> _Measurement:
        """Measure again, without what rounding does to the source itself: its ties, and its weights in fp16."""
        name = self._criterion.key
        limits = self.limits
        if self._kind not in "fiub":
            return measurement
        answers = [answer[name] for answer in rounding_tolerance.at_ties() if name in answer]
        if answers and (tied := decided_by_ties(expected, actual, answers, limits.relative_l2)).any():
            self._tied_values += int(np.count_nonzero(tied))
            actual = np.where(tied, expected, actual)
            measurement = self._measure_pair(expected, actual, limits, self._scale)
        if measurement.problem and self._may_widen and self._scale:
            pair = [answer[name] for answer in rounding_tolerance.half_weights() if name in answer]
            if pair and pair[0].shape == pair[1].shape == expected.shape:
                exact, rounded = pair
                if answers:  # A tie that tips says nothing of how far the other values move.
                    rounded = np.where(decided_by_ties(exact, rounded, answers, limits.relative_l2), exact, rounded)
                limits = widened(limits, self._scale.errors(exact, rounded).relative_l2)
                self.widest_limits = max(self.widest_limits, limits, key=lambda each: each.relative_l2)
                measurement = self._measure_pair(expected, actual, limits, self._scale)
        return measurement

    def _record(self, index: int, measurement: _Measurement, expected: Array, actual: Array) -> None:
        if measurement.errors:
            self._errors.append(measurement.errors)
            self._note_errors(measurement.errors)
        self._agreements[index] = measurement.agreement
        if not self._function:
            self._accumulator.add(expected, actual)
        for task, agreements in self._other_agreements.items():
            if agreement := self._criterion.alternatives[task].agreement(expected, actual, self.limits.relative_l2):
                agreements.append(agreement)


def _mean(agreements: Sequence[Agreement]) -> float:
    return float(np.average([each.value for each in agreements], weights=[each.weight for each in agreements]))


def _mask_agreement(expected: Array, actual: Array) -> Agreement:
    """Return the IoU of the rarer value. The share of equal values would hide the loss of a small mask."""
    union = max(min(int((expected | actual).sum()), int((~expected | ~actual).sum())), 1)
    return Agreement(1 - np.count_nonzero(expected != actual) / union, answer_weight=1 / union)


def _users_measure(function: Callable[..., Any], expected: Array, actual: Array) -> float:
    value = float(function(expected.copy(), actual.copy()))
    if not math.isfinite(value):
        raise OnnxportError(f"The measure returned {value}.", "It must give a number, with 1 for full agreement.")
    return value
