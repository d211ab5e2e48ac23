"""The verdict on one output tensor, over all samples."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxport.core.manifest import Limits, OutputMetrics, Transcript
from onnxport.core.running import Sample
from onnxport.core.text import counted, measure_text
from onnxport.errors import OnnxportError
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.program.ports import shape_text
from onnxport.tasks.parts import Agreement
from onnxport.verification.criteria import Criterion
from onnxport.verification.emptiness import emptiness, is_text
from onnxport.verification.errors import Errors, Scale, figure_beside, non_finite_mismatch
from onnxport.verification.rounding import RoundingTolerance
from onnxport.verification.ties import decided_by_ties
from onnxport.verification.tolerances import widened


@dataclass(frozen=True)
class _Reading:
    """One sample's two outputs, measured against each other."""

    errors: Errors | None
    agreement: Agreement
    problem: str | None


class Comparator:
    """Holds one output against its criterion. It is shown the candidate's values one sample at a time."""

    def __init__(self, criterion: Criterion, expected: Sequence[Array]) -> None:
        """`expected` has the reference's output for each sample."""
        tolerances = criterion.tolerances
        self._criterion, self._measure, self._function = criterion, criterion.measure, criterion.function
        self._expected, self._kind = expected, expected[0].dtype.kind
        self.limits, self.has_threshold = criterion.limits, tolerances.has_threshold
        self.widest_limits = self.limits
        """Those of the sample that was allowed the most."""
        self._may_widen = tolerances.precision is Precision.FP16 and tolerances.tolerance is None
        self._scale = None
        if self._kind == "f":
            pooled = self.has_threshold and criterion.is_assumed
            self._scale = Scale(expected, tolerances.precision, channels=criterion.checks_channels, pooled=pooled)
        self._accumulator = criterion.measure.accumulator()
        self._agreements: list[Agreement] = []
        self._other_readings: dict[str, list[Agreement]] = {task: [] for task in criterion.alternatives}
        self._errors: list[Errors] = []
        self._tied_values = 0
        self._was_rearranged = False
        self._partly_compared: list[Sample] = []
        self._beyond_any_threshold: str | None = None
        self._least: tuple[float, str] = (math.inf, "")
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
        """An input of extreme size overflows or vanishes in 16 bits, in the source too."""
        return not sample.extreme or self._criterion.tolerances.source_format is None

    def agrees(self, expected: Array, actual: Array | None) -> bool:
        """Whether the two are within the limits. Nothing is recorded."""
        if actual is None or self._mismatch(expected, actual):
            return False
        # A scale keeps a record of what it measures.
        return not expected.size or not self._read(expected, actual, self.limits, deepcopy(self._scale)).problem

    def note_rows(self, sample: Sample, *, is_partial: bool) -> None:
        """Record that the sample's rows were compared as a set, and whether some were too many to look for."""
        self._was_rearranged = True
        if is_partial:
            self._partly_compared.append(sample)

    def reject(self, index: int, sample: str, actual: Array | None, problem: str) -> str:
        """Take in an output whose rows are wrong, whatever the figures of its values."""
        self._beyond_any_threshold = self._beyond_any_threshold or problem
        self._fail(f"{problem}, on {sample}", sample)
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
        """Take in the candidate's output for sample number `index`, and say what is wrong with it.

        `aligned` is the reference's output with its rows in the candidate's order.
        """
        expected = self._expected[index] if aligned is None else aligned
        problem = self._mismatch(expected, actual)
        self._beyond_any_threshold = self._beyond_any_threshold or problem
        if problem is None and actual is not None and expected.size:
            reading = self._read(expected, actual, self.limits, self._scale)
            if reading.problem and rounding_tolerance and not self.has_threshold and not self.has_failed:
                reading = self._allow_for(rounding_tolerance, expected, actual, reading)
            self._record(reading, expected, actual)
            problem = reading.problem
            self._beyond_any_threshold = self._beyond_any_threshold or (None if reading.errors else problem)
            self._least = min(self._least, (self._agreements[-1].value, sample))
        if is_text(expected) and actual is not None and actual.size == 1:
            said = Transcript(sample=sample, reference=str(expected.item()), candidate=str(actual.item()))
            self._metrics.transcripts = [*self._metrics.transcripts, said]
        if problem:
            self._fail(f"{problem}, on {sample}", sample)
        return problem

    def cannot_pass(self) -> bool:
        """Whether it fails even if every sample that is left agrees fully."""
        budget = self._metrics.min_agreement
        if budget is None or self._function or self._kind not in "fiub":  # Words weigh by their number.
            return False
        best = 1 - sum(1 - each.value for each in self._agreements) / len(self._expected)
        return self._metrics.verdict == "failed" or best < budget - 1e-9

    def conclude(self) -> OutputMetrics:
        """The metrics over all samples, with the verdict."""
        metrics = self._metrics
        if self._agreements and (self.has_threshold or not self._criterion.compares_numbers):
            values = np.array([each.value for each in self._agreements])
            metrics.measure = getattr(self._function, "__name__", None) or self._measure.title
            metrics.agreement, metrics.lowest_agreement = _mean(self._agreements), float(values.min())
            metrics.standard_error = float(f"{values.std() / math.sqrt(max(len(values) - 1, 1)):.3g}")
            metrics.other_measures = self._accumulator.metrics()
            metrics.other_readings = {task: _mean(found) for task, found in self._other_readings.items() if found}
        if self._scale and (pooled := self._scale.pooled_error()).worst_channel:
            self._note_errors(pooled)
            if problem := pooled.excess(self.limits):
                self._fail(f"{problem}, over all samples", self._least[1])
        if metrics.agreement is not None:
            self._hold_to_threshold(metrics.agreement)
        if metrics.verdict == "passed" and not self._criterion.may_be_constant:
            faint = self._scale is not None and self._scale.is_lost_in_rounding
            metrics.reason = emptiness(self._expected, [each.absolute for each in self._errors], faint=faint)
            metrics.reason = metrics.reason or self._too_many_ties()
            metrics.verdict = "inconclusive" if metrics.reason else "passed"
        return metrics

    def allowances(self) -> list[str]:
        """What was put down to the source's own rounding, as warnings."""
        name, found = self._metrics.output, []
        if self._tied_values:
            found.append(
                f"Output {name!r} differs in {counted(self._tied_values, 'value')} for which the source is at a tie, "
                "before an operator such as ArgMax or Floor. Rounding decides those, so they were not counted."
            )
        if self._was_rearranged and not self.has_threshold:
            found.append(
                f"Output {name!r} was compared as a set of rows. "
                "The source is at a tie before a TopK or an NMS, so rounding decides which of those rows come first."
            )
        if self._partly_compared:
            found.append(
                f"In output {name!r}, too many rows tie to compare them all on: "
                f"{'; '.join(sample.name for sample in self._partly_compared)}."
            )
        if self.widest_limits != self.limits:
            found.append(
                f"Output {name!r} is sensitive to fp16: rounding the source's weights alone moves it so far that its "
                f"limit is up to {self.widest_limits.relative_l2:g} in place of {self.limits.relative_l2:g}. "
                f"To hold it to the usual limit, give --tolerance {self.limits.relative_l2:g}."
            )
        return found if self._metrics.verdict != "failed" else []

    def _too_many_ties(self) -> str | None:
        """A few generated inputs may be blank. The others then show the rows."""
        samples = self._partly_compared
        if all(sample.generated for sample in samples) and 2 * len(samples) <= len(self._expected):
            return None
        return f"so many rows have the same score on {samples[0].name} that rounding alone chooses among them"

    def _hold_to_threshold(self, agreement: float) -> None:
        metrics = self._metrics
        if metrics.min_agreement is None:
            return
        if not agreement >= metrics.min_agreement:
            lower = math.floor(agreement * 1e4) / 1e4
            obstacle = self._problem_under(lower) if lower > 0 else None
            metrics.reachable_budget = lower if lower > 0 and not obstacle else None
            metrics.verdict = "passed"  # The threshold is the more telling cause.
            reached = figure_beside(agreement, metrics.min_agreement, 6)
            reason = f"{measure_text(metrics.measure)} is {reached}, below the threshold of {metrics.min_agreement:g}"
            self._fail(
                f"{reason}, and a lower threshold would fail too: {obstacle}" if obstacle else reason, self._least[1]
            )
        elif not self._function and (problem := self._accumulator.problem(metrics.min_agreement)):
            self._fail(problem, self._least[1])

    def _problem_under(self, budget: float) -> str | None:
        """What a threshold that the agreement meets would still not allow."""
        if self._beyond_any_threshold:
            return self._beyond_any_threshold
        errors = self._errors if self._criterion.limits_decide else []
        limits = replace(self._criterion.tolerances, threshold=budget).limits
        problems = [each.excess(limits) for each in (*errors, *([self._scale.pooled_error()] if self._scale else []))]
        return next(filter(None, problems), None if self._function else self._accumulator.problem(budget))

    def _fail(self, reason: str, sample: str) -> None:
        if self._metrics.verdict != "failed":
            self._metrics.verdict, self._metrics.reason, self._metrics.sample = "failed", reason, sample

    def _mismatch(self, expected: Array, actual: Array | None) -> str | None:
        """What makes two outputs impossible to measure against each other."""
        if actual is None:
            return "the candidate has no such output"
        if actual.shape != expected.shape:
            return f"the shape is {shape_text(actual.shape)} instead of {shape_text(expected.shape)}"
        if (actual.dtype.kind in "fiub") != (self._kind in "fiub") or (self._kind == "f") > (actual.dtype.kind == "f"):
            return f"the type is {actual.dtype} instead of {expected.dtype}"
        return non_finite_mismatch(expected, actual) if self._scale else None

    def _note_errors(self, errors: Errors) -> None:
        for name in ("relative_l2", "worst_element", "worst_channel"):
            figure = float(f"{min(getattr(errors, name), 1e300):.3g}")
            setattr(self._metrics, name, max(figure, getattr(self._metrics, name) or 0.0))

    def _read(self, expected: Array, actual: Array, limits: Limits, scale: Scale | None) -> _Reading:
        problem, found = None, None
        errors = scale.errors(expected, actual) if scale else None
        if errors:
            problem = errors.excess(limits) if self._criterion.limits_decide else None
            found = Agreement(max(1 - errors.relative_l2, 0.0))
        if self._function:
            found = Agreement(_users_measure(self._function, expected, actual))
        elif by_task := self._measure.agreement(expected, actual, self.limits.relative_l2):
            found = by_task
        elif found is None:
            wrong = np.count_nonzero(expected != actual)
            problem = f"{wrong} of {expected.size} values differ" if wrong else None
            found = Agreement(1 - wrong / expected.size)
        if found.beyond_rounding and not self.has_threshold:
            problem = problem or f"{self._measure.title} is {figure_beside(found.value, 1, 4)}"
        return _Reading(errors, found, problem)

    def _allow_for(
        self, rounding_tolerance: RoundingTolerance, expected: Array, actual: Array, reading: _Reading
    ) -> _Reading:
        """The reading without what rounding does to the source itself."""
        name, limits = self._criterion.key, self.limits
        if self._kind not in "fiub":
            return reading
        answers = [answer[name] for answer in rounding_tolerance.at_ties() if name in answer]
        if answers and (tied := decided_by_ties(expected, actual, answers, limits.relative_l2)).any():
            self._tied_values += int(np.count_nonzero(tied))
            actual = np.where(tied, expected, actual)
            reading = self._read(expected, actual, limits, self._scale)
        if reading.problem and self._may_widen and self._scale:
            pair = [answer[name] for answer in rounding_tolerance.half_weights() if name in answer]
            if pair and pair[0].shape == pair[1].shape == expected.shape:
                exact, rounded = pair
                if answers:  # A tie that tips says nothing of how far the other values move.
                    rounded = np.where(decided_by_ties(exact, rounded, answers, limits.relative_l2), exact, rounded)
                limits = widened(limits, self._scale.errors(exact, rounded).relative_l2)
                self.widest_limits = max(self.widest_limits, limits, key=lambda each: each.relative_l2)
                reading = self._read(expected, actual, limits, self._scale)
        return reading

    def _record(self, reading: _Reading, expected: Array, actual: Array) -> None:
        if reading.errors:
            self._errors.append(reading.errors)
            self._note_errors(reading.errors)
        self._agreements.append(reading.agreement)
        if not self._function:
            self._accumulator.add(expected, actual)
        for task, agreements in self._other_readings.items():
            agreements += filter(
                None, [self._criterion.alternatives[task].agreement(expected, actual, self.limits.relative_l2)]
            )


def _mean(agreements: Sequence[Agreement]) -> float:
    return float(np.average([each.value for each in agreements], weights=[each.weight for each in agreements]))


def _users_measure(function: Callable[..., Any], expected: Array, actual: Array) -> float:
    value = float(function(expected.copy(), actual.copy()))
    if not math.isfinite(value):
        raise OnnxportError(f"The measure returned {value}.", "It must give a number, with 1 for full agreement.")
    return value
