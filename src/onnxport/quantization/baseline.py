"""Judging schemes against the target's own fp32 build, which in turn is judged against the source."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from onnxport.core.job import Job
from onnxport.core.manifest import VerificationResult
from onnxport.core.running import FP32_BUILD, Reference
from onnxport.core.target import QuantizationPlan
from onnxport.errors import RunError
from onnxport.verification.checks import Verifier


def against_baseline(
    plan: QuantizationPlan, references: Sequence[Reference], job: Job
) -> tuple[list[Reference], VerificationResult]:
    """References that run the baseline, and the evidence for the baseline itself."""
    assert plan.baseline is not None
    folder = job.scratch / "baseline"
    folder.mkdir()
    candidates = {each.part: each for each in plan.baseline(folder).candidates}
    verifier = Verifier(references, job)
    evidence = verifier.judge(list(candidates.values()))
    if evidence.verdict == "failed":
        raise RunError(f"The model is already wrong in fp32. {evidence.reason}", log=next(iter(verifier.logs), None))
    found = []
    for expected in verifier.expected:
        candidate = candidates.get(expected.reference.part)
        # What a recogniser makes of generated samples alone is no evidence.
        if candidate and (candidate.must == "agree" or not all(sample.generated for sample in expected.samples)):
            samples = expected.samples + plan.more_samples(expected.samples)
            runner = replace(candidate.runner, runtime=f"{FP32_BUILD} in {candidate.runner.runtime}")
            found.append(replace(expected.reference, samples=partial(list, samples), runner=runner))
        elif candidate:
            found.append(expected.reference)
    return found, evidence


def rest_on(evidence: VerificationResult, baseline: VerificationResult) -> None:
    evidence.checks[:0] = [check.model_copy(update={"file": f"{check.file} (fp32)"}) for check in baseline.checks]
    evidence.rest_on(baseline)
