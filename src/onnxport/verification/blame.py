"""Finding the step that broke a model, and the first tensor that it changed."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.manifest import (
    STEP,
    Check,
    Divergence,
    LayerError,
    Limits,
    VerificationResult,
    answer_metrics,
)
from onnxport.core.messages import agreement_text, log, measure_text, some_of
from onnxport.core.model import Model
from onnxport.core.names import node_name
from onnxport.core.running import Candidate, Sample
from onnxport.errors import RunError
from onnxport.passes.graph import is_op, values_by_name
from onnxport.passes.observe import ending_at, scratch_runner
from onnxport.passes.rankings import downstream
from onnxport.passes.simplify import PASS_NAMES
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Interface, Output, shape_text
from onnxport.tasks import FALLBACK, find_task
from onnxport.verification.checks import Verifier
from onnxport.verification.criteria import Acceptance, Tolerances
from onnxport.verification.errors import Scale, non_finite_mismatch

Explain = Callable[[Model, Sample], str | None]
"""The target's own search for the node at which its build goes wrong on a sample."""
_OUTSIDE_THE_PASSES = {
    "load": "The ONNX graph from the framework's exporter already differs, before any rewrite by onnxport.",
    "build": "The ONNX graph matches the source. The difference comes from the build for the target.",
}

_TENSORS_AT_ONCE = 400


def blame(
    verification: VerificationResult,
    model: Model,
    passes: Iterable[Pass],
    verifier: Verifier,
    explain: Explain,
    job: Job,
) -> None:
    """Find the step that broke the model, and add it to `verification`.

    `model` is a copy from before the passes. They run on it again, with a check after each, which uses it up.
    """
    expected = next((each for each in verifier.expected if each.reference.part == model.graph_part), None)
    if expected is None or expected.reference.runner is None or not model.is_one_graph:
        return
    job = job.unrecorded()
    if model.stream:
        _explain_state(verification)

    def check() -> Check:
        interface = model.interface()
        runner = scratch_runner(model.onnx, job).through(interface)
        return verifier.check(Candidate("the graph", runner, part=model.graph_part, interface=interface), expected)

    last_check = check()
    if last_check.verdict == "failed" and last_check.outputs:
        _record_cause(verification, "load")
        return
    # A graph that onnxruntime cannot run, such as a sparse one, says nothing until a pass makes it run.
    last_good = None if last_check.verdict == "failed" else model.clone()
    for step in passes:
        try:
            changed = step.run(model, job)
        except RunError:
            return
        if not changed:
            continue
        log.info("Looking for the step that broke the model: %s", step.name)
        last_check = check()
        if last_check.verdict != "failed":
            last_good = model.clone()
        elif last_good or last_check.outputs:
            _record_cause(verification, step.name)
            if step.name in PASS_NAMES:
                verification.reason = f"{verification.reason} {_advice_on_pass(step.name, last_check)}"
            if last_good:
                add_first_divergence(verification, last_check, last_good, model, verifier, job)
            return
    if last_good:
        _record_cause(verification, "build")
        _explain_build(verification, model, verifier, explain)


def _explain_state(verification: VerificationResult) -> None:
    """Say whether a single step is wrong, or only the sequence, for the file that failed first."""
    first = next((check for check in verification.checks if check.decisive and check.verdict == "failed"), None)
    if first is None or first.subject == STEP:
        return
    for check in verification.checks:
        if (check.subject, check.file, check.runtime) == (STEP, first.file, first.runtime):
            wrong = [repr(output.output) for output in check.outputs if output.verdict == "failed"]
            found = f"it already differs in {some_of(wrong)}" if wrong else "it agrees, so the error builds up"
            verification.reason = f"{verification.reason} In a single step from the source's state, {found}."


def _explain_build(verification: VerificationResult, model: Model, verifier: Verifier, explain: Explain) -> None:
    """Add to the reason what is known about a build that differs although its graph is right."""
    failed = [check for check in verification.checks if check.decisive and check.verdict == "failed"]
    if not failed:
        return
    if advice := _threshold_advice(failed, verifier.acceptance):
        verification.reason = f"{verification.reason} {advice}"
    failed = [check for check in failed if check.subject == model.graph_part] if model.stream else failed
    if failed and not failed[0].precision.is_quantized:
        samples = {sample.name: sample for expected in verifier.expected for sample in expected.samples}
        names = [*(output.sample for output in failed[0].outputs if output.sample), *failed[0].samples]
        if names and names[0] in samples and (found := explain(model, samples[names[0]])):
            verification.reason = f"{verification.reason} {found}"


def _threshold_advice(failed: list[Check], acceptance: Acceptance) -> str | None:
    """Return advice to give --min-agreement, if the failed fp16 checks meet the default threshold.

    An NPU's fp16 can exceed the limits of rounding, and still give the same boxes or classes.
    """
    threshold = acceptance.threshold
    answers = answer_metrics(failed)
    if (
        any(check.precision is not Precision.FP16 for check in failed)
        or acceptance.threshold_for(Precision.FP16)
        or not answers
    ):
        return None
    worst = min(answers, key=lambda each: each.agreement or 0)
    if worst.assumed or worst.measure == find_task(FALLBACK).measure.title or (worst.agreement or 0) < threshold:
        return None
    return (
        f"The {measure_text(worst.measure)} is {agreement_text(worst.agreement)}. "
        f"To judge the build by that, give --min-agreement {threshold:g}."
    )


def add_first_divergence(
    verification: VerificationResult, check: Check, reference: Model, candidate: Model, verifier: Verifier, job: Job
) -> None:
    """Add the first tensor that differs on the first sample that failed the check."""
    failed = {output.sample for output in check.outputs}
    samples = (sample for expected in verifier.expected for sample in expected.samples)
    sample = next((each for each in samples if each.name in failed), None)
    if sample is None:
        return
    if found := first_divergence(reference, candidate, sample, check.limits, job):
        verification.first_divergence = found
        where = f"{found.tensor!r}, from {found.operator}" + (f" {found.node!r}" if found.node else "")
        verification.reason = f"{verification.reason} The first tensor that differs is {where}: {found.reason}."


def _record_cause(verification: VerificationResult, step: str) -> None:
    verification.broken_by = step
    cause = _OUTSIDE_THE_PASSES.get(step, f"The difference comes from the step {step}.")
    verification.reason = f"{verification.reason} {cause}"


def _advice_on_pass(name: str, check: Check) -> str:
    """Return what to do about a pass that failed the check. Under a tight --tolerance, rounding is enough for that."""
    skip = f"To export without it, add --skip-pass {name}."
    usual = Tolerances().limits.relative_l2
    errors = [output.relative_l2 for output in check.outputs if output.verdict == "failed"]
    if check.limits.relative_l2 < usual and errors and all(each is not None and each <= usual for each in errors):
        return f"{skip} An error this small can be rounding: the default --tolerance is {usual:g}."
    return f"{skip} Please report this bug."


def first_divergence(reference: Model, candidate: Model, sample: Sample, limits: Limits, job: Job) -> Divergence | None:
    """Return the first tensor in which two graphs differ on `sample`, among those with the same name in both."""
    in_reference, in_candidate = values_by_name(reference.onnx.graph), values_by_name(candidate.onnx.graph)
    shared = [
        name
        for name, value in in_candidate.items()
        if value.producer() and name in in_reference and in_reference[name].producer()
    ]
    found = None
    layers = []
    reordered: set[ir.Value] = set()
    for name, expected, actual in _tensor_pairs(reference, candidate, shared, sample, job):
        problem, error = _difference(expected, actual, limits)
        if problem and found is None and _is_order_of_ties(in_candidate[name], expected, actual):
            reordered = downstream(candidate.onnx.graph, [*reordered, in_candidate[name]])
        if in_candidate[name] in reordered:  # Position by position, it says nothing.
            continue
        layers.append(LayerError(tensor=name, relative_l2=error))
        if problem and found is None:
            node = in_candidate[name].producer()
            assert isinstance(node, ir.Node)
            found = Divergence(
                tensor=name,
                node=node_name(node) if node.name else None,
                operator=node.op_type,
                sample=sample.name,
                reason=problem,
                relative_l2=error,
            )
    return found.model_copy(update={"layers": layers}) if found else None


def _is_order_of_ties(value: ir.Value, expected: Array, actual: Array) -> bool:
    """Whether a tensor that differs, although all before it agree, is a TopK's indices: only ties can move those."""
    return is_op(value.producer(), "TopK") and value.index() == 1 and expected.shape == actual.shape


def _tensor_pairs(
    reference: Model, candidate: Model, names: Sequence[str], sample: Sample, job: Job
) -> Iterator[tuple[str, Array, Array]]:
    """Yield each named tensor with its value in both models. Stop if either does not run."""
    for start in range(0, len(names), _TENSORS_AT_ONCE):
        some = names[start : start + _TENSORS_AT_ONCE]
        try:
            expected, actual = (_compute_tensors(model, some, sample, job) for model in (reference, candidate))
        except RunError:
            return
        for name in some:
            yield name, expected[name], actual[name]


def _compute_tensors(model: Model, names: Sequence[str], sample: Sample, job: Job) -> Tensors:
    interface = Interface(inputs=model.inputs, outputs=[Output(name=name) for name in names])
    with scratch_runner(ending_at(model.onnx, names), job).through(interface).open() as run:
        return run(sample.values)


def _difference(expected: Array, actual: Array, limits: Limits) -> tuple[str | None, float | None]:
    """Return what is over the limits, if anything, and the relative L2 error, if there is one."""
    if expected.shape != actual.shape:
        return f"its shape is {shape_text(actual.shape)} instead of {shape_text(expected.shape)}", None
    if expected.dtype.kind != "f" or actual.dtype.kind != "f":
        wrong = np.count_nonzero(expected != actual)
        return (f"{wrong} of {expected.size} values differ", None) if wrong else (None, 0.0)
    if problem := non_finite_mismatch(expected, actual):
        return problem, None
    errors = Scale([expected], Precision.FP32, channels=False).errors(expected, actual)
    return errors.excess(limits), float(f"{min(errors.relative_l2, 1e300):.3g}")
