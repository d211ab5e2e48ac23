"""Comparing all of a model's outputs together: their decoded answer, such as boxes, and each tensor beside it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.core.manifest import OutputMetrics
from onnxport.core.running import Reference, Sample
from onnxport.processing import Array, Key, Tensors
from onnxport.program.answers import with_labels
from onnxport.program.ports import Interface
from onnxport.tasks.parts import Agreement, DecodedMeasure
from onnxport.verification.agreement import Threshold, derived_samples, estimate_agreement
from onnxport.verification.comparator import Comparator
from onnxport.verification.criteria import Criterion
from onnxport.verification.emptiness import ALL_ZERO, BELOW_THE_ERROR, CONSTANT
from onnxport.verification.errors import format_beside_limit
from onnxport.verification.ranked.alignment import compare_ranked
from onnxport.verification.reference import OneOutput, Outputs
from onnxport.verification.rounding import RoundingTolerance

_CLEAR_LOSS = 1.0
"""A weighted loss of agreement that is as large as one confident box."""
_ROUNDING_PER_LIMIT = 0.1
_TRIES = 16


@dataclass(frozen=True)
class _Compared:
    agreement: Agreement
    sample: Sample
    index: int


class AnswerComparator:
    """Holds the decoded answer against its criterion, one sample at a time.

    Under a threshold the answer decides alone. Otherwise the tensors decide first, and their answers must not be far
    apart. `expected` holds all the reference's results for each sample.
    """

    def __init__(
        self, criterion: Criterion, expected: Sequence[Outputs], interface: Interface, derived: Collection[int] = ()
    ) -> None:
        assert isinstance(criterion.measure, DecodedMeasure)
        self._criterion, self._derived = criterion, derived
        self._key = criterion.key
        self._measure = criterion.measure
        self._interface = interface
        self._outputs = expected
        self._expected = OneOutput(expected, criterion.key)
        self._has_threshold = criterion.tolerances.has_threshold
        self._rounding = criterion.limits.relative_l2 * _ROUNDING_PER_LIMIT
        self._compared: list[_Compared] = []
        self._metrics = OutputMetrics(
            output=str(criterion.key),
            verdict="passed",
            min_agreement=criterion.min_agreement,
            answers_decide=not criterion.limits_decide,
        )

    def compare(self, index: int, sample: Sample, outputs: Tensors) -> str | None:
        """Record the candidate's results for sample number `index`. Return a problem only if they lack the answer."""
        if (actual := outputs.get(self._key)) is None:
            self._fail("the candidate's outputs do not give it", sample.name)
            return self._metrics.reason
        agreement = self._measure.compare(self._expected[index], actual, self._interface)
        if agreement.weight:
            self._compared.append(_Compared(agreement, sample, index))
        return None

    def conclude(self) -> OutputMetrics:
        """Return the metrics over all samples, with the verdict."""
        metrics = self._metrics
        compared = self._compared
        floor = self._measure.default_threshold
        too_little = self._measure.too_little(self._expected, self._interface) if self._has_threshold else None
        self_agreement = _mean([self._measure.compare(each, each, self._interface) for each in self._expected])
        if self_agreement >= floor and not self._has_threshold and _mean([each.agreement for each in compared]) < floor:
            compared = self._beyond_rounding(floor)
        metrics.measure = self._measure.title if compared or self._has_threshold else None
        threshold = None
        if compared:
            metrics.agreement = agreement = _mean([each.agreement for each in compared])
            metrics.lowest_agreement = min(each.agreement.value for each in compared)
            losses = [_loss(each.agreement) for each in compared]
            worst_sample = compared[np.argmax(losses)].sample.name
            if self._has_threshold:
                estimate = estimate_agreement({each.index: each.agreement for each in compared}, self._derived)
                threshold = Threshold(estimate, self._criterion, metrics)
            if self_agreement < floor:
                too_little = "many of the source's own boxes have no area, or lie outside the picture. "
                if all(each.sample.generated for each in compared):
                    too_little += "Generated inputs can cause that. If real photos do too, see --decoder"
                else:
                    too_little += "Its outputs are probably read wrongly: see --decoder"
            elif threshold and threshold.verdict == "failed" and (not too_little or 2 * sum(losses) >= _CLEAR_LOSS):
                if metrics.verdict == "passed" and not too_little:
                    metrics.reachable_budget = threshold.advisable
                self._fail(threshold.reason, worst_sample)
            elif not self._has_threshold and agreement < floor:
                self._fail(f"{metrics.measure} is only {format_beside_limit(agreement, floor, 3)}", worst_sample)
        if too_little and metrics.verdict == "passed":
            metrics.verdict = "inconclusive"
            metrics.reason = too_little
        if threshold:
            threshold.leave_open()
        return metrics

    def _beyond_rounding(self, floor: float) -> list[_Compared]:
        """Return the compared samples, without those that rounding explains. The mean of all is below `floor`."""
        found = [each for each in self._compared if each.agreement.value >= floor or not self._is_at_a_tie(each)]
        agreements = [each.agreement for each in found]
        if _mean(agreements) < floor and 2 * sum(map(_loss, agreements)) < _CLEAR_LOSS:
            return []  # Only boxes near the threshold differ, and there are too few others for a mean.
        return found

    def _is_at_a_tie(self, compared: _Compared) -> bool:
        """Whether rounding the source's own outputs changes its answer about as much, as equal scores in NMS do."""
        outputs = self._outputs[compared.index]
        key = self._key
        random = np.random.default_rng(0)
        values = compared.sample.values
        for _ in range(_TRIES):
            moved = {name: _with_noise(value, self._rounding, random) for name, value in outputs.items() if name != key}
            if (answer := with_labels(moved, self._interface, values).get(key)) is None:
                return False
            if 2 * _loss(self._measure.compare(outputs[key], answer, self._interface)) >= _loss(compared.agreement):
                return True
        return False

    def _fail(self, reason: str, sample: str) -> None:
        if self._metrics.verdict != "failed":
            self._metrics.verdict = "failed"
            self._metrics.reason = reason
            self._metrics.sample = sample


Comparators = dict[Key, Comparator | AnswerComparator]


def comparators_for(
    criteria: Sequence[Criterion], samples: Sequence[Sample], expected: Sequence[Outputs], interface: Interface
) -> Comparators:
    """Return a comparator for each criterion. `expected` and `interface` are the reference's."""
    derived = derived_samples(samples)
    comparators: Comparators = {}
    for criterion in criteria:
        if criterion.key == interface.answer_key:
            comparators[criterion.key] = AnswerComparator(criterion, expected, interface, derived)
        else:
            comparators[criterion.key] = Comparator(criterion, OneOutput(expected, criterion.key), derived)
    return comparators


def compare_sample(
    comparators: Comparators,
    reference: Reference,
    index: int,
    sample: Sample,
    expected: Outputs,
    actual: Tensors,
    rounding_tolerance: RoundingTolerance | None,
) -> list[str | None]:
    """Show sample number `index` to the comparators, and return what is wrong with each output."""
    tensors = {
        name: each for name, each in comparators.items() if isinstance(each, Comparator) and each.is_fair(sample)
    }
    problems = compare_ranked(reference.rankings, tensors, index, sample, expected, actual, rounding_tolerance)
    for name, comparator in comparators.items():
        if isinstance(comparator, AnswerComparator):
            problems[name] = comparator.compare(index, sample, actual)
        elif name in tensors and name not in problems:
            problems[name] = comparator.compare(index, sample.name, actual.get(name), rounding_tolerance)
    return list(problems.values())


def excuse_constant_parts(metrics: dict[Key, OutputMetrics], answer: Key) -> None:
    """Pass the outputs that are `inconclusive` only because they hardly vary, if another part of the answer passed.

    Outputs that make one answer are one table that was cut up. Where boxes were compared, a part may even be
    constant, as the classes of a detector with one class are.
    """
    parts = [each for key, each in metrics.items() if key != answer]
    has_boxes = metrics[answer].agreement is not None
    if any(each.verdict == "passed" for each in parts):
        for each in parts:
            if each.reason == BELOW_THE_ERROR or (has_boxes and each.reason in (ALL_ZERO, CONSTANT)):
                each.verdict = "passed"
                each.reason = None


def _mean(agreements: Sequence[Agreement]) -> float:
    weight = sum(each.weight for each in agreements)
    return 1 - sum(map(_loss, agreements)) / weight if weight else 1.0


def _loss(agreement: Agreement) -> float:
    return agreement.weight * (1 - agreement.value)


def _with_noise(output: Array, share: float, random: np.random.Generator) -> Array:
    """Move each value by a random amount of up to `share` of itself. Whole numbers stay, as they may be classes."""
    if output.dtype.kind != "f":
        return output
    values = output.astype(np.float32)
    return np.where(values == np.rint(values), values, values * (1 + random.uniform(-share, share, values.shape)))
