"""The verdict on what all of a model's outputs give together, such as boxes. It has no shape or scale of its own."""

import math
from collections.abc import Sequence

import numpy as np

from onnxport.core.interface import Interface
from onnxport.core.manifest import OutputFigures
from onnxport.processing import Array
from onnxport.tasks.base import Agreement, Task
from onnxport.verification.errors import figure_beside
from onnxport.verification.rounding import Leeway
from onnxport.verification.tolerances import Tolerances

_CLEAR_LOSS = 1.0
"""In the weights of the answers: as much as one confident box."""


class AnswerJudge:
    """Under a budget it decides alone. Otherwise the tensors decide, and it gives their meaning."""

    def __init__(
        self, name: str, expected: Sequence[Array], tolerances: Tolerances, task: Task, interface: Interface
    ) -> None:
        self._expected, self._task, self._interface = expected, task, interface
        self._budgeted = tolerances.budget is not None
        self._agreements: list[tuple[Agreement, str]] = []
        budget = None if tolerances.by_accuracy else tolerances.budget
        self._figures = OutputFigures(
            output=name, verdict="passed", min_agreement=budget, answers_decide=self._budgeted
        )

    def compare(self, index: int, sample: str, actual: Array | None, leeway: Leeway | None = None) -> str | None:
        """There is no use for `leeway`: the task's own measure forgives what lies at a threshold."""
        if actual is None:
            self._fail("the candidate's outputs do not give it", sample)
            return self._figures.reason
        self._agreements.append((self._task.compare_answers(self._expected[index], actual, self._interface), sample))
        return None

    def figures(self, *, fixed: bool) -> OutputFigures:
        figures, found = self._figures, [pair for pair in self._agreements if pair[0].weight]
        too_little = self._task.too_little(self._expected, self._interface) if self._budgeted else None
        figures.measure = self._task.measure_name if found or self._budgeted else None
        if found:
            values, weights = np.array([(each.value, each.weight) for each, _ in found]).T
            figures.agreement, figures.lowest_agreement = (
                float(np.average(values, weights=weights)),
                float(values.min()),
            )
            # That of a weighted mean.
            error = np.linalg.norm(weights * (values - figures.agreement)) / weights.sum()
            figures.standard_error, losses = float(f"{error:.3g}"), weights * (1 - values)
            budget = figures.min_agreement
            if (
                budget is not None
                and figures.agreement < budget
                and (not too_little or 2 * losses.sum() >= _CLEAR_LOSS)
            ):
                if figures.verdict == "passed" and not too_little:
                    figures.reachable_budget = math.floor(figures.agreement * 1e4) / 1e4 or None
                reached = figure_beside(figures.agreement, budget, 6)
                self._fail(f"{figures.measure} is {reached}, below the budget of {budget:g}", found[losses.argmax()][1])
        if too_little and figures.verdict == "passed":
            figures.verdict, figures.reason = "inconclusive", too_little
        return figures

    def _fail(self, reason: str, sample: str) -> None:
        if self._figures.verdict != "failed":
            self._figures.verdict, self._figures.reason, self._figures.sample = "failed", reason, sample
