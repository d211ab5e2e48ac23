"""Choosing among builds by their agreement, on samples that the test never sees."""

from collections.abc import Sequence
from dataclasses import replace

from onnxport.core.job import Job
from onnxport.core.manifest import VerificationResult
from onnxport.core.running import Candidate, Reference
from onnxport.core.source import TaskChoice
from onnxport.core.target import Artifacts
from onnxport.precision import Precision
from onnxport.search.attempts import Attempt, measured_outputs
from onnxport.tasks import find_task
from onnxport.verification.accuracy import USUAL_DROP
from onnxport.verification.checks import Verifier
from onnxport.verification.criteria import Acceptance

_LOWEST_THRESHOLD = 0.5
_MAX_RESERVE = 0.75
"""Where the test has too few samples for any build to pass, a build need only leave this share of the allowance."""


def agreement_for_drop(default: float, max_drop: float) -> float:
    """Return about the agreement at which a build loses `max_drop`. `default` is the task's threshold."""
    return max(1 - (1 - default) * max_drop / USUAL_DROP, _LOWEST_THRESHOLD)


class Chooser:
    """Says whether a build is likely to pass the test. It uses no labels."""

    def __init__(
        self, references: Sequence[Reference], acceptance: Acceptance, task: TaskChoice, test_size: int, job: Job
    ) -> None:
        threshold = 0 if acceptance.by_accuracy else acceptance.threshold
        if acceptance.max_drop is not None:
            default = find_task(task.name).measure.default_threshold
            threshold = max(threshold, agreement_for_drop(default, acceptance.max_drop))
        acceptance = replace(
            acceptance, threshold=round(threshold, 6), max_drop=None, by_accuracy=False, choosing_for=test_size
        )
        self._parts = {reference.part for reference in references}
        self.verifier = Verifier(references, acceptance, replace(job.unrecorded(), doubts=[]), task)

    def judge(self, artifacts: Artifacts) -> VerificationResult:
        """Check the build. A float file beside it is the same for every scheme, and waits for the test."""
        wanted = [each for each in artifacts.candidates if each.precision is not Precision.FP32]
        return self.verifier.verify([each for each in wanted if each.part in self._parts])

    def has_margin(self, candidate: Candidate) -> bool:
        return has_margin(self.verifier.verify([candidate]))


def has_margin(verification: VerificationResult) -> bool:
    """Whether the agreement leaves room for the interval of the test, and for its own standard error."""
    for output in measured_outputs(verification):
        if output.min_agreement and output.agreement is not None and output.agreement_interval:
            reserve = min(output.agreement - output.agreement_interval[0], _MAX_RESERVE * (1 - output.min_agreement))
            if output.agreement - reserve - (output.standard_error or 0) < output.min_agreement:
                return False
    return verification.verdict != "failed"


def best_attempt(attempts: Sequence[Attempt]) -> Attempt:
    """Return the first attempt that is enough, or else the one that agrees best. A doubt counts against it."""

    def rank(attempt: Attempt) -> tuple[bool, bool, bool, bool, float]:
        agreement = 0 if attempt.is_enough else attempt.agreement or -1e9
        return bool(attempt.artifacts), not attempt.has_failed, not attempt.doubts, attempt.is_enough, agreement

    return max(attempts, key=rank)
