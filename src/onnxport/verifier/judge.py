"""The verdict on one output, over all samples."""

from collections.abc import Sequence

import numpy as np

from onnxport.core.interface import Task, shape_text
from onnxport.core.manifest import Limits, OutputFigures, Transcript
from onnxport.core.options import Precision
from onnxport.core.steps import Array
from onnxport.verifier.channels import finite, rms
from onnxport.verifier.errors import Scale, limits_for, non_finite_mismatch
from onnxport.verifier.tasks import MEASURE_NAMES, agreement, task_for


class OutputJudge:
    """Knows all the reference's answers, and is shown the candidate's one at a time."""

    def __init__(
        self,
        name: str,
        expected: Sequence[Array],
        precision: Precision,
        tolerance: float | None,
        task: Task | None = None,
    ) -> None:
        self._expected = expected
        self._kind = expected[0].dtype.kind
        if precision == "fp32" and self._kind == "f" and expected[0].itemsize < 4:
            precision = "fp16"  # Such an output cannot be closer than its own type.
        self._limits: Limits = limits_for(precision, tolerance)
        self._scale = Scale(expected, precision) if self._kind == "f" else None
        self._task = task_for(expected[0], task)
        self._agreements: list[float] = []
        self._absolute_errors: list[float] = []
        self._figures = OutputFigures(output=name, verdict="passed")

    def compare(self, index: int, sample: str, actual: Array | None) -> str | None:
        """Take in the candidate's answer to sample number `index`, and say what is wrong with it."""
        problem = self._problem(self._expected[index], actual)
        if self._task == "transcript" and actual is not None:
            said = Transcript(sample=sample, reference=str(self._expected[index].item()), candidate=str(actual.item()))
            self._figures.transcripts = [*self._figures.transcripts, said]
        if problem and self._figures.verdict != "failed":
            self._figures.verdict, self._figures.reason = "failed", f"{problem}, on {sample}"
            self._figures.sample = sample
        return problem

    def figures(self, *, fixed: bool) -> OutputFigures:
        """`fixed` says that the output is meant to be the same for every input."""
        figures = self._figures
        if self._task and self._agreements:
            figures.measure = MEASURE_NAMES[self._task]
            figures.agreement = float((np.min if self._task == "embedding" else np.mean)(self._agreements))
        if figures.verdict == "passed" and not fixed and (reason := self._emptiness()):
            figures.verdict, figures.reason = "inconclusive", reason
        return figures

    def _problem(self, expected: Array, actual: Array | None) -> str | None:
        if actual is None:
            return "the candidate has no such output"
        if actual.shape != expected.shape:
            return f"the shape is {shape_text(actual.shape)} instead of {shape_text(expected.shape)}"
        if (actual.dtype.kind in "fiub") != (self._kind in "fiub") or (self._kind == "f") > (actual.dtype.kind == "f"):
            return f"the type is {actual.dtype} instead of {expected.dtype}"
        if not expected.size:
            return None
        if self._scale and (problem := non_finite_mismatch(expected, actual)):
            return problem
        problem = self._numeric_problem(self._scale, expected, actual) if self._scale else None
        if self._task:
            found = agreement(self._task, expected, actual, self._limits.relative_l2)
            self._agreements.append(found.value)
            if found.beyond_rounding:
                return problem or f"{MEASURE_NAMES[self._task]} is {found.value:.4g}"
        elif not self._scale and (wrong := np.count_nonzero(expected != actual)):
            return f"{wrong} of {expected.size} values differ"
        return problem

    def _numeric_problem(self, scale: Scale, expected: Array, actual: Array) -> str | None:
        errors = scale.errors(expected, actual)
        self._absolute_errors.append(errors.absolute)
        for name in ("relative_l2", "worst_element", "worst_channel"):
            figure = float(f"{min(getattr(errors, name), 1e300):.3g}")
            setattr(self._figures, name, max(figure, getattr(self._figures, name) or 0.0))
        return errors.excess(self._limits)

    def _emptiness(self) -> str | None:
        """Why agreeing with these answers proves nothing."""
        answers = self._expected
        if not any(answer.size for answer in answers):
            return "it is empty for every input"
        if self._scale and not any(np.isfinite(answer).any() for answer in answers):
            return "it is never finite"
        if self._kind in "fiub" and not any(finite(answer).any() for answer in answers):
            return "it is all zero for every input"
        if self._kind not in "fiub":
            distinct = {str(answer.tolist()) for answer in answers}
            return "it is the same for every input" if len(distinct) < 2 else None
        variation = _variation(answers)
        if not variation:
            return "it is the same for every input" if len(answers) > 1 else "one input cannot show that it varies"
        if self._scale and variation < 2 * float(np.median(self._absolute_errors or [0])):
            return "it varies less from input to input than it differs between the two models"
        return None


def _variation(answers: Sequence[Array]) -> float:
    """The largest difference between two answers of one shape. Shapes that differ prove nothing alone."""
    first: dict[tuple[int, ...], Array] = {}
    largest = 0.0
    for answer in answers:
        other = first.setdefault(answer.shape, answer)
        if other is not answer:
            both = np.isfinite(answer) & np.isfinite(other)
            largest = max(largest, rms(finite(answer[both]) - finite(other[both])))
    if len(first) == len(answers) > 1:  # No two are alike in shape, as with recordings: compare what they hold.
        return float(np.ptp([rms(finite(answer)) for answer in answers]))
    return largest
