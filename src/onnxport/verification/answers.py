"""The verdict on what all of a model's outputs give together, such as boxes. It has no shape or scale of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.core.manifest import OutputMetrics
from onnxport.core.running import Sample
from onnxport.processing import Array, Tensors
from onnxport.program.answers import with_labels
from onnxport.program.ports import Interface
from onnxport.tasks.parts import Agreement, DecodedMeasure
from onnxport.verification.criteria import Criterion
from onnxport.verification.errors import figure_beside
from onnxport.verification.reference import OneOutput, Outputs

_CLEAR_LOSS = 1.0
"""In the weights of the answers: as much as one confident box."""
_ROUNDING_PER_LIMIT, _TRIES = 0.1, 16


@dataclass(frozen=True)
class _Compared:
    agreement: Agreement
    sample: Sample
    index: int


class AnswerComparator:
    """Under a threshold it decides alone. Otherwise the tensors decide first, and their answers must not be far apart.

    `expected` holds all the reference's results for each sample.
    """

    def __init__(self, criterion: Criterion, expected: Sequence[Outputs], interface: Interface) -> None:
        assert isinstance(criterion.measure, DecodedMeasure)
        self._key, self._measure, self._interface = criterion.key, criterion.measure, interface
        self._outputs, self._expected = expected, OneOutput(expected, criterion.key)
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
        """Take in the candidate's results for sample number `index`."""
        if (actual := outputs.get(self._key)) is None:
            self._fail("the candidate's outputs do not give it", sample.name)
            return self._metrics.reason
        if (agreement := self._measure.compare(self._expected[index], actual, self._interface)).weight:
            self._compared.append(_Compared(agreement, sample, index))
        return None

    def conclude(self) -> OutputMetrics:
        """The metrics over all samples, with the verdict."""
        metrics, found, floor = self._metrics, self._compared, self._measure.default_threshold
        too_little = self._measure.too_little(self._expected, self._interface) if self._has_threshold else None
        with_itself = _mean([self._measure.compare(each, each, self._interface) for each in self._expected])
        if with_itself >= floor and not self._has_threshold and _mean([each.agreement for each in found]) < floor:
            found = self._beyond_rounding(floor)
        metrics.measure = self._measure.title if found or self._has_threshold else None
        if found:
            values, weights = np.array([(each.agreement.value, each.agreement.weight) for each in found]).T
            metrics.agreement = agreement = float(np.average(values, weights=weights))
            metrics.lowest_agreement = float(values.min())
            # That of a weighted mean.
            error = np.linalg.norm(weights * (values - agreement)) / weights.sum()
            metrics.standard_error, losses = float(f"{error:.3g}"), weights * (1 - values)
            budget, worst = metrics.min_agreement, found[losses.argmax()].sample.name
            if with_itself < floor:
                too_little = (
                    f"the source's {metrics.measure} with itself is only {with_itself:.3g}, as for boxes that are "
                    "inside out or outside the picture. Its outputs are probably read wrongly: see --decoder"
                )
            elif budget is not None and agreement < budget and (not too_little or 2 * losses.sum() >= _CLEAR_LOSS):
                if metrics.verdict == "passed" and not too_little:
                    metrics.reachable_budget = math.floor(agreement * 1e4) / 1e4 or None
                reached = figure_beside(agreement, budget, 6)
                self._fail(f"{metrics.measure} is {reached}, below the threshold of {budget:g}", worst)
            elif not self._has_threshold and agreement < floor:
                self._fail(f"{metrics.measure} is only {figure_beside(agreement, floor, 3)}", worst)
        if too_little and metrics.verdict == "passed":
            metrics.verdict, metrics.reason = "inconclusive", too_little
        return metrics

    def _beyond_rounding(self, floor: float) -> list[_Compared]:
        """The samples whose answers say something about the candidate, where all together agree less than `floor`."""
        found = [each for each in self._compared if each.agreement.value >= floor or not self._is_at_a_tie(each)]
        agreements = [each.agreement for each in found]
        if _mean(agreements) < floor and 2 * sum(map(_loss, agreements)) < _CLEAR_LOSS:
            return []  # Only boxes near the threshold differ, and there are too few others for a figure.
        return found

    def _is_at_a_tie(self, compared: _Compared) -> bool:
        """Whether rounding the source's own outputs changes its answer about as much, as equal scores in NMS do."""
        outputs, key = self._outputs[compared.index], self._key
        random, values = np.random.default_rng(0), compared.sample.values
        for _ in range(_TRIES):
            moved = {name: _moved(value, self._rounding, random) for name, value in outputs.items() if name != key}
            if (answer := with_labels(moved, self._interface, values).get(key)) is None:
                return False
            if 2 * _loss(self._measure.compare(outputs[key], answer, self._interface)) >= _loss(compared.agreement):
                return True
        return False

    def _fail(self, reason: str, sample: str) -> None:
        if self._metrics.verdict != "failed":
            self._metrics.verdict, self._metrics.reason, self._metrics.sample = "failed", reason, sample


def _mean(agreements: Sequence[Agreement]) -> float:
    weight = sum(each.weight for each in agreements)
    return 1 - sum(map(_loss, agreements)) / weight if weight else 1.0


def _loss(agreement: Agreement) -> float:
    return agreement.weight * (1 - agreement.value)


def _moved(output: Array, share: float, random: np.random.Generator) -> Array:
    """Each value, off by up to this share of itself. Whole numbers stay, as they may be classes."""
    if output.dtype.kind != "f":
        return output
    values = output.astype(np.float32)
    return np.where(values == np.rint(values), values, values * (1 + random.uniform(-share, share, values.shape)))
