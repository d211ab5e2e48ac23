"""Naming the step that broke a model, by doing the steps again and checking after each."""

from collections.abc import Callable, Iterable

from onnxport.core.job import Job, Pass
from onnxport.core.manifest import WHOLE_MODEL, Check, VerificationResult, answer_metrics
from onnxport.core.model import Model
from onnxport.core.progress import log
from onnxport.core.running import Candidate, Sample
from onnxport.core.text import agreement_text, measure_text
from onnxport.errors import RunError
from onnxport.passes.observe import scratch_runner
from onnxport.passes.simplify import PASS_NAMES
from onnxport.precision import Precision
from onnxport.tasks import FALLBACK, find_task
from onnxport.verification.checks import Verifier
from onnxport.verification.criteria import Acceptance
from onnxport.verification.divergence import first_divergence

Explain = Callable[[Model, Sample], str | None]
"""The target's own search for the node at which its build goes wrong on a sample."""
_OUTSIDE_THE_PASSES = {
    "load": "The ONNX graph from the framework's exporter already differs, before any rewrite by onnxport.",
    "build": "The ONNX graph matches the source. The difference comes from the build for the target.",
}


def blame(
    verification: VerificationResult,
    model: Model,
    passes: Iterable[Pass],
    verifier: Verifier,
    explain: Explain,
    job: Job,
) -> None:
    """`model` is a copy from before the passes, and is used up. Adds what is found to the evidence."""
    expected = next((each for each in verifier.expected if each.reference.part == WHOLE_MODEL), None)
    if expected is None or expected.reference.runner is None or not model.is_one_graph:
        return
    job = job.unrecorded()

    def check() -> Check:
        interface = model.interface()
        runner = scratch_runner(model.onnx, job).through(interface)
        return verifier.check(Candidate("the graph", runner, interface=interface), expected)

    last = check()
    if last.verdict == "failed" and last.outputs:
        return _name(verification, "load")
    # A graph that onnxruntime cannot run, such as a sparse one, says nothing until a pass makes it run.
    sound = None if last.verdict == "failed" else model.clone()
    for step in passes:
        try:
            changed = step.run(model, job)
        except RunError:
            return None
        if not changed:
            continue
        log.info("Looking for the step that broke the model: %s", step.name)
        last = check()
        if last.verdict != "failed":
            sound = model.clone()
        elif sound or last.outputs:
            _name(verification, step.name)
            return locate(verification, last, sound, model, verifier, job) if sound else None
    if sound:
        _name(verification, "build")
        _explain_build(verification, model, verifier, explain)
    return None


def _explain_build(verification: VerificationResult, model: Model, verifier: Verifier, explain: Explain) -> None:
    failed = [check for check in verification.checks if check.decisive and check.verdict == "failed"]
    if failed and (way_on := _budget_that_would_do(failed, verifier.acceptance)):
        verification.reason = f"{verification.reason} {way_on}"
    if failed and not failed[0].precision.is_quantized:
        samples = {sample.name: sample for expected in verifier.expected for sample in expected.samples}
        names = [*(output.sample for output in failed[0].outputs if output.sample), *failed[0].samples]
        if names and names[0] in samples and (found := explain(model, samples[names[0]])):
            verification.reason = f"{verification.reason} {found}"


def _budget_that_would_do(failed: list[Check], acceptance: Acceptance) -> str | None:
    """An NPU's fp16 can exceed the limits of rounding, and still give the same boxes or classes."""
    budget, answers = acceptance.threshold, answer_metrics(failed)
    if (
        any(check.precision is not Precision.FP16 for check in failed)
        or acceptance.threshold_for(Precision.FP16)
        or not answers
    ):
        return None
    worst = min(answers, key=lambda each: each.agreement or 0)
    if worst.assumed or worst.measure == find_task(FALLBACK).measure.title or (worst.agreement or 0) < budget:
        return None
    return (
        f"The {measure_text(worst.measure)} is {agreement_text(worst.agreement)}. "
        f"To let that decide, give --min-agreement {budget:g}."
    )


def locate(
    verification: VerificationResult, check: Check, reference: Model, candidate: Model, verifier: Verifier, job: Job
) -> None:
    """Add the first tensor that differs on the first sample that failed the check."""
    failed = {output.sample for output in check.outputs}
    sample = next((s for expected in verifier.expected for s in expected.samples if s.name in failed), None)
    if found := sample and first_divergence(reference, candidate, sample, check.limits, job):
        verification.first_divergence = found
        where = f"{found.tensor!r}, from {found.operator}" + (f" {found.node!r}" if found.node else "")
        verification.reason = f"{verification.reason} The first tensor that differs is {where}: {found.reason}."


def _name(verification: VerificationResult, step: str) -> None:
    verification.broken_by = step
    way_on = f" To export without it, add --skip-pass {step}. Please report this bug." if step in PASS_NAMES else ""
    verification.reason = (
        f"{verification.reason} {_OUTSIDE_THE_PASSES.get(step, f'The difference comes from the step {step}.')}{way_on}"
    )
