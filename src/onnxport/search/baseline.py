"""Comparing schemes with the target's own fp32 build, which in turn is compared with the source."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from onnxport.core.job import Job
from onnxport.core.manifest import VerificationResult
from onnxport.core.running import Reference, Sample
from onnxport.core.target import QuantizationPlan
from onnxport.errors import RunError
from onnxport.verification.checks import Verifier
from onnxport.verification.criteria import Acceptance


def verify_baseline(
    plan: QuantizationPlan, references: Sequence[Reference], acceptance: Acceptance, job: Job
) -> tuple[list[Reference], VerificationResult]:
    """Build and verify the fp32 baseline. Return references that run it, and the result of its own verification."""
    assert plan.baseline is not None
    folder = job.scratch / "baseline"
    folder.mkdir()
    candidates = {each.part: each for each in plan.baseline(folder).candidates}
    verifier = Verifier(references, acceptance, job)
    verification = verifier.verify(list(candidates.values()))
    if verification.verdict == "failed":
        raise RunError(
            f"The model is already wrong in fp32. {verification.reason}", log=next(iter(verifier.logs), None)
        )
    found = []
    for expected in verifier.expected:
        candidate = candidates.get(expected.reference.part)
        # What a recogniser makes of generated samples alone proves nothing.
        if candidate and (acceptance.must_agree(candidate) or not all(sample.generated for sample in expected.samples)):
            runner = replace(candidate.runner, runtime=f"the fp32 build in {candidate.runner.runtime}")
            found.append(
                replace(expected.reference, samples=partial(list, expected.samples), runner=runner, is_baseline=True)
            )
        elif candidate:
            found.append(expected.reference)
    return found, verification


def with_harder_samples(references: Sequence[Reference], plan: QuantizationPlan) -> list[Reference]:
    """Give each reference that runs the baseline the plan's further samples, which are made from its own."""

    def samples_of(reference: Reference) -> list[Sample]:
        samples = reference.samples()
        return samples + plan.more_samples(samples)

    return [replace(each, samples=partial(samples_of, each)) if each.is_baseline else each for each in references]


def include_baseline(verification: VerificationResult, baseline: VerificationResult) -> None:
    """Put the baseline's checks before the others, and take its verdict if that is worse."""
    verification.checks[:0] = [check.model_copy(update={"file": f"{check.file} (fp32)"}) for check in baseline.checks]
    verification.take_worse_verdict(baseline)
