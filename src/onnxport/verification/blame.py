"""Naming the step that broke a model, by doing the steps again and checking after each."""

from collections.abc import Iterable
from dataclasses import replace

from onnxport.core.job import Job, Pass
from onnxport.core.manifest import Check, VerificationResult
from onnxport.core.model import MAIN, Model
from onnxport.core.options import is_quantized
from onnxport.core.progress import log
from onnxport.core.running import WHOLE_MODEL, Candidate
from onnxport.core.target import Target
from onnxport.core.text import agreement_text, measure_text
from onnxport.errors import RunError
from onnxport.passes.observe import scratch_runner
from onnxport.passes.simplify import PASS_NAMES
from onnxport.tasks import FALLBACK, find_task
from onnxport.verification.checks import Verifier
from onnxport.verification.divergence import first_divergence
from onnxport.verification.figures import answer_metrics

_OUTSIDE_THE_PASSES = {
    "load": "The ONNX graph from the framework's exporter already differs, before any rewrite by onnxport.",
    "build": "The ONNX graph matches the source. The difference comes from the build for the target.",
}


def blame(
    evidence: VerificationResult, model: Model, passes: Iterable[Pass], verifier: Verifier, target: Target, job: Job
) -> None:
    """`model` is a copy from before the passes, and is used up. Adds what is found to the evidence."""
    expected = next((each for each in verifier.expected if each.reference.part == WHOLE_MODEL), None)
    if expected is None or expected.reference.runner is None or model.graphs.keys() != {MAIN}:
        return
    job = replace(job, changes=[], warnings=[])

    def check() -> Check:
        interface = model.interface()
        runner = scratch_runner(model.onnx, job).through(interface)
        return verifier.check(Candidate("the graph", runner, interface=interface), expected)

    last = check()
    if last.verdict == "failed" and last.outputs:
        return _name(evidence, "load")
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
            _name(evidence, step.name)
            return locate(evidence, last, sound, model, verifier, job) if sound else None
    if sound:
        _name(evidence, "build")
        _explain_build(evidence, model, verifier, target, job)
    return None


def _explain_build(evidence: VerificationResult, model: Model, verifier: Verifier, target: Target, job: Job) -> None:
    failed = [check for check in evidence.checks if check.decisive and check.verdict == "failed"]
    if failed and (way_on := _budget_that_would_do(failed, job)):
        evidence.reason = f"{evidence.reason} {way_on}"
    if target.explain_difference and failed and not is_quantized(failed[0].precision):
        samples = {sample.name: sample for expected in verifier.expected for sample in expected.samples}
        names = [*(output.sample for output in failed[0].outputs if output.sample), *failed[0].samples]
        if names and names[0] in samples and (found := target.explain_difference(model, job, samples[names[0]])):
            evidence.reason = f"{evidence.reason} {found}"


def _budget_that_would_do(failed: list[Check], job: Job) -> str | None:
    """An NPU's fp16 can exceed the limits of rounding, and still give the same boxes or classes."""
    budget, answers = job.options.budget, answer_metrics(failed)
    if any(check.precision != "fp16" for check in failed) or job.options.budget_for("fp16") or not answers:
        return None
    worst = min(answers, key=lambda each: each.agreement or 0)
    if worst.assumed or worst.measure == find_task(FALLBACK).measure_name or (worst.agreement or 0) < budget:
        return None
    return (
        f"The {measure_text(worst.measure)} is {agreement_text(worst.agreement)}. "
        f"To let that decide, give --min-agreement {budget:g}."
    )


def locate(
    evidence: VerificationResult, check: Check, reference: Model, candidate: Model, verifier: Verifier, job: Job
) -> None:
    """Add the first tensor that differs on the first sample that failed the check."""
    failed = {output.sample for output in check.outputs}
    sample = next((s for expected in verifier.expected for s in expected.samples if s.name in failed), None)
    if found := sample and first_divergence(reference, candidate, sample, check.limits, job):
        evidence.first_divergence = found
        where = f"{found.tensor!r}, from {found.operator}" + (f" {found.node!r}" if found.node else "")
        evidence.reason = f"{evidence.reason} The first tensor that differs is {where}: {found.reason}."


def _name(evidence: VerificationResult, step: str) -> None:
    evidence.broken_by = step
    way_on = f" To export without it, add --skip-pass {step}. Please report this bug." if step in PASS_NAMES else ""
    evidence.reason = (
        f"{evidence.reason} {_OUTSIDE_THE_PASSES.get(step, f'The difference comes from the step {step}.')}{way_on}"
    )
