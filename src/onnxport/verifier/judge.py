"""The verdict on one output, over all samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxport.core.errors import OnnxportError
from onnxport.core.interface import Task, shape_text
from onnxport.core.manifest import OutputFigures, Transcript
from onnxport.core.steps import Array
from onnxport.verifier.emptiness import emptiness
from onnxport.verifier.errors import Scale, non_finite_mismatch
from onnxport.verifier.standard import Standard
from onnxport.verifier.tasks import MEASURE_NAMES, Agreement, Measure, agreement, measure_for


class OutputJudge:
    """Knows all the reference's answers, and is shown the candidate's one at a time."""

    def __init__(
        self, name: str, expected: Sequence[Array], standard: Standard, task: Task | None = None, *, aside: bool = False
    ) -> None:
        """`aside` marks an output that leads to another one, which the budget is about."""
        self._expected = expected
        self._kind = expected[0].dtype.kind
        if standard.precision == "fp32" and self._kind == "f" and expected[0].itemsize < 4:
            standard = replace(standard, precision="fp16")  # Such an output cannot be closer than its own type.
        self._limits, self._budgeted = standard.limits, standard.budget is not None
        chosen = standard.measure if self._kind == "f" and not aside else None
        self._function = chosen if callable(chosen) else None
        self._measure: Measure = measure_for(expected[0], task, chosen if isinstance(chosen, str) else None)
        # Under a budget, a task measure says whether small channels matter. Plain numbers have only this test.
        by_channel = not self._budgeted or (self._measure == "numbers" and not aside)
        self._scale = Scale(expected, standard.precision, channels=by_channel) if self._kind == "f" else None
        self._agreements: list[Agreement] = []
        self._absolute_errors: list[float] = []
        self._least: tuple[float, str] = (math.inf, "")
        self._figures = OutputFigures(
            output=name,
            verdict="passed",
            min_agreement=None if aside else standard.budget,
            assumed=task is None and chosen is None and self._measure != "numbers" and self._kind == "f",
        )

    def compare(self, index: int, sample: str, actual: Array | None) -> str | None:
        """Take in the candidate's answer to sample number `index`, and say what is wrong with it."""
        expected = self._expected[index]
        problem = self._mismatch(expected, actual)
        if problem is None and actual is not None and expected.size:
            problem = self._difference(expected, actual)
            self._least = min(self._least, (self._agreements[-1].value, sample))
        if self._measure == "transcript" and actual is not None:
            said = Transcript(sample=sample, reference=str(expected.item()), candidate=str(actual.item()))
            self._figures.transcripts = [*self._figures.transcripts, said]
        if problem and self._figures.verdict != "failed":
            self._fail(f"{problem}, on {sample}", sample)
        return problem

    def figures(self, *, fixed: bool) -> OutputFigures:
        """`fixed` says that the output is meant to be the same for every input."""
        figures = self._figures
        if self._agreements and (self._budgeted or self._function or self._measure != "numbers"):
            values = np.array([each.value for each in self._agreements])
            figures.measure = getattr(self._function, "__name__", None) or MEASURE_NAMES[self._measure]
            figures.agreement = float(np.average(values, weights=[each.weight for each in self._agreements]))
            figures.lowest_agreement = float(values.min())
            figures.standard_error = float(f"{values.std() / math.sqrt(max(len(values) - 1, 1)):.3g}")
            if figures.min_agreement is not None and not figures.agreement >= figures.min_agreement:
                below = f"below the budget of {figures.min_agreement:g}"
                self._fail(f"{figures.measure} is {figures.agreement:.6g}, {below}", self._least[1])
        if figures.verdict == "passed" and not fixed:
            figures.reason = emptiness(self._expected, self._absolute_errors, words=self._measure == "transcript")
            figures.verdict = "inconclusive" if figures.reason else "passed"
        return figures

    def _fail(self, reason: str, sample: str) -> None:
        self._figures.verdict, self._figures.reason, self._figures.sample = "failed", reason, sample

    def _mismatch(self, expected: Array, actual: Array | None) -> str | None:
        """What makes two answers impossible to measure against each other."""
        if actual is None:
            return "the candidate has no such output"
        if actual.shape != expected.shape:
            return f"the shape is {shape_text(actual.shape)} instead of {shape_text(expected.shape)}"
        if (actual.dtype.kind in "fiub") != (self._kind in "fiub") or (self._kind == "f") > (actual.dtype.kind == "f"):
            return f"the type is {actual.dtype} instead of {expected.dtype}"
        return non_finite_mismatch(expected, actual) if self._scale else None

    def _difference(self, expected: Array, actual: Array) -> str | None:
        problem, found = None, None
        if self._scale:
            errors = self._scale.errors(expected, actual)
            self._absolute_errors.append(errors.absolute)
            for name in ("relative_l2", "worst_element", "worst_channel"):
                figure = float(f"{min(getattr(errors, name), 1e300):.3g}")
                setattr(self._figures, name, max(figure, getattr(self._figures, name) or 0.0))
            problem, found = errors.excess(self._limits), Agreement(max(1 - errors.relative_l2, 0.0), False)
        if self._function:
            found = Agreement(_users_measure(self._function, expected, actual), False)
        elif self._measure != "numbers":
            found = agreement(self._measure, expected, actual, self._limits.relative_l2)
        elif found is None:
            wrong = np.count_nonzero(expected != actual)
            problem = f"{wrong} of {expected.size} values differ" if wrong else None
            found = Agreement(1 - wrong / expected.size, False)
        self._agreements.append(found)
        if found.beyond_rounding and not self._budgeted:
            return problem or f"{MEASURE_NAMES[self._measure]} is {found.value:.4g}"
        return problem


def _users_measure(function: Callable[..., Any], expected: Array, actual: Array) -> float:
    value = float(function(expected.copy(), actual.copy()))
    if not math.isfinite(value):
        raise OnnxportError(f"The measure returned {value}.", "It must give a number, with 1 for full agreement.")
    return value
