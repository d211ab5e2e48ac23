"""The verdict on what all of a model's outputs give together, such as boxes. It has no shape or scale of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.core.manifest import OutputMetrics
from onnxport.core.running import Sample, Tensors
from onnxport.core.stages import with_labels
from onnxport.processing import Array
from onnxport.program.ports import Interface
from onnxport.tasks.base import Agreement, Task
from onnxport.verification.errors import figure_beside
from onnxport.verification.reference import OneOutput, Outputs
from onnxport.verification.tolerances import Tolerances

_CLEAR_LOSS = 1.0
"""In the weights of the answers: as much as one confident box."""
_ROUNDING_PER_LIMIT, _TRIES = 0.1, 16


@dataclass(frozen=True)
class _Compared:
    agreement: Agreement
    sample: Sample
    index: int


class AnswerComparator:
    """Under a budget it decides alone. Otherwise the tensors decide first, and their answers must not be far apart.

    `expected` holds all the reference's results for each sample, and `name` is the answer's key among them.
    """

    def __init__(
        self, name: str, expected: Sequence[Outputs], tolerances: Tolerances, task: Task, interface: Interface
    ) -> None:
        self._outputs, self._expected = expected, OneOutput(expected, name)
        self._task, self._interface = task, interface
        self._budgeted = tolerances.budget is not None
        self._rounding = tolerances.limits.relative_l2 * _ROUNDING_PER_LIMIT
        self._compared: list[_Compared] = []
        budget = None if tolerances.by_accuracy else tolerances.budget
        self._figures = OutputMetrics(
            output=name, verdict="passed", min_agreement=budget, answers_decide=self._budgeted
        )

    def compare(self, index: int, sample: Sample, outputs: Tensors) -> str | None:
        """Take in the candidate's results for sample number `index`."""
        if (actual := outputs.get(self._figures.output)) is None:
            self._fail("the candidate's outputs do not give it", sample.name)
            return self._figures.reason
        if (agreement := self._task.compare_answers(self._expected[index], actual, self._interface)).weight:
            self._compared.append(_Compared(agreement, sample, index))
        return None

    def figures(self, *, fixed: bool) -> OutputMetrics:
        figures, found, floor = self._figures, self._compared, self._task.default_budget
        too_little = self._task.too_little(self._expected, self._interface) if self._budgeted else None
        with_itself = _mean([self._task.compare_answers(each, each, self._interface) for each in self._expected])
        if with_itself >= floor and not self._budgeted and _mean([each.agreement for each in found]) < floor:
            found = self._beyond_rounding(floor)
        figures.measure = self._task.measure_name if found or self._budgeted else None
        if found:
            values, weights = np.array([(each.agreement.value, each.agreement.weight) for each in found]).T
            figures.agreement = agreement = float(np.average(values, weights=weights))
            figures.lowest_agreement = float(values.min())
            # That of a weighted mean.
            error = np.linalg.norm(weights * (values - agreement)) / weights.sum()
            figures.standard_error, losses = float(f"{error:.3g}"), weights * (1 - values)
            budget, worst = figures.min_agreement, found[losses.argmax()].sample.name
            if with_itself < floor:
                too_little = (
                    f"the source's {figures.measure} with itself is only {with_itself:.3g}, as for boxes that are "
                    "inside out or outside the picture. Its outputs are probably read wrongly: see --decoder"
                )
            elif budget is not None and agreement < budget and (not too_little or 2 * losses.sum() >= _CLEAR_LOSS):
                if figures.verdict == "passed" and not too_little:
                    figures.reachable_budget = math.floor(agreement * 1e4) / 1e4 or None
                reached = figure_beside(agreement, budget, 6)
                self._fail(f"{figures.measure} is {reached}, below the budget of {budget:g}", worst)
            elif not self._budgeted and agreement < floor:
                self._fail(f"{figures.measure} is only {figure_beside(agreement, floor, 3)}", worst)
        if too_little and figures.verdict == "passed":
            figures.verdict, figures.reason = "inconclusive", too_little
        return figures

    def _beyond_rounding(self, floor: float) -> list[_Compared]:
        """The samples whose answers say something about the candidate, where all together agree less than `floor`."""
        found = [each for each in self._compared if each.agreement.value >= floor or not self._is_at_a_tie(each)]
        agreements = [each.agreement for each in found]
        if _mean(agreements) < floor and 2 * sum(map(_loss, agreements)) < _CLEAR_LOSS:
            return []  # Only boxes near the threshold differ, and there are too few others for a figure.
        return found

    def _is_at_a_tie(self, compared: _Compared) -> bool:
        """Whether rounding the source's own outputs changes its answer about as much, as equal scores in NMS do."""
        outputs, key = self._outputs[compared.index], self._figures.output
        random, values = np.random.default_rng(0), compared.sample.values
        for _ in range(_TRIES):
            moved = {name: _moved(value, self._rounding, random) for name, value in outputs.items() if name != key}
            if (answer := with_labels(moved, self._interface, values).get(key)) is None:
                return False
            if 2 * _loss(self._task.compare_answers(outputs[key], answer, self._interface)) >= _loss(
                compared.agreement
            ):
                return True
        return False

    def _fail(self, reason: str, sample: str) -> None:
        if self._figures.verdict != "failed":
            self._figures.verdict, self._figures.reason, self._figures.sample = "failed", reason, sample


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
