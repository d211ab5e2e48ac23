"""Trying a target's quantisation schemes, from the smallest, until one meets the threshold."""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.manifest import (
    NO_MEASURE,
    WHOLE_MODEL,
    Budget,
    Change,
    OutputMetrics,
    Trial,
    VerificationResult,
    answer_metrics,
)
from onnxport.core.messages import log, measure_text
from onnxport.core.running import Candidate, Reference, Sample, SampleResult
from onnxport.core.source import ImportedModel
from onnxport.core.target import AnyOptions, Artifacts, MixedSchemes, Scheme, Target
from onnxport.data.tensor import require_normalization
from onnxport.errors import OnnxportError, RunError, did_you_mean
from onnxport.options.general import PrecisionOptions
from onnxport.passes.precision.formats import already_quantized
from onnxport.precision import Precision
from onnxport.search.baseline import include_baseline, verify_baseline
from onnxport.search.mixed import promising_mixes
from onnxport.search.samples import split_samples, warn_if_too_few, without_calibration_samples
from onnxport.tasks.parts import DEFAULT_THRESHOLD
from onnxport.verification.accuracy import GroundTruth
from onnxport.verification.checks import CannotPass, Verifier
from onnxport.verification.criteria import Acceptance
from onnxport.verification.errors import format_beside_limit
from onnxport.verification.reference import correct_output_shapes

_DEFAULT_SECONDS = 1800
_DISAGREEMENT_PER_DROP = 3
_SPARE_SHARE = 0.1
"""A scheme has margin if it leaves this share of the allowed loss unused, and two standard errors of agreement too."""


@dataclass
class Attempt:
    """The build of one scheme, with its verification and all that the job noted meanwhile."""

    scheme: Scheme
    trial: Trial
    folder: Path
    artifacts: Artifacts | None
    verification: VerificationResult
    results: list[SampleResult]
    changes: list[Change]
    warnings: list[str]
    given_up: bool
    doubts: list[str]
    """The doubts that this attempt raised."""
    is_enough: bool = False
    """Whether its metrics would end the search."""


def search(
    imported: ImportedModel,
    target: Target[AnyOptions],
    options: AnyOptions,
    acceptance: Acceptance,
    truth: GroundTruth | None,
    set_apart: Sequence[Sample],
    job: Job,
    folder: Path,
) -> tuple[Attempt, Verifier]:
    """Try the target's schemes, and move the files of the attempt that is kept into `folder`.

    The samples in `set_apart` calibrate. Without any, half of the reference's own do.
    """
    plan = target.quantization_plan(imported.model, options, job)
    schemes = _chosen_schemes(plan.schemes, target.precisions[0], options)
    if imported.model.unfit_for_int8:
        schemes = [scheme for scheme in schemes if not scheme.precision.is_quantized]
        if not schemes:
            raise OnnxportError(*imported.model.unfit_for_int8)
    references = imported.references
    baseline = None
    if plan.baseline and job.verifies:
        references, baseline = verify_baseline(plan, references, acceptance, job)
    whole = next((each for each in references if each.part == WHOLE_MODEL), None)
    calibration: list[Sample] = []
    if target.calibrates and whole:
        calibration, test_set = _split(whole.samples(), set_apart, schemes, truth, job)
        pictures = [sample for sample in calibration if not sample.generated]
        if pictures and any(scheme.precision.is_quantized for scheme in schemes):
            require_normalization(pictures[0], whole.interface.inputs, "calibrate")
        references = [replace(each, samples=lambda: test_set) if each is whole else each for each in references]
    verifier = Verifier(references if job.verifies else [], acceptance, job, imported.task, truth)
    correct_output_shapes(imported.model, verifier.before_a_build(), job)
    if job.verifies and any(sample.generated for sample in calibration):  # The source may have refused one.
        accepted = {sample.name for each in verifier.expected for sample in each.samples}
        calibration = [sample for sample in calibration if not sample.generated or sample.name in accepted]

    attempts: list[Attempt] = []
    deadline = time.monotonic() + (options.time_limit or _DEFAULT_SECONDS)

    def each_scheme() -> Iterator[Scheme]:
        for entry in schemes:
            if attempts and time.monotonic() > deadline:
                job.warn(f"The time limit ended the search before {entry.name}.")
                return
            if isinstance(entry, Scheme):
                yield entry
            elif whole and attempts[0].artifacts:
                yield from promising_mixes(entry, calibration, _judge_on(calibration, whole, imported, acceptance, job))

    for scheme in each_scheme():
        if any(each.is_enough and _same_formats(each.scheme, scheme) for each in attempts):
            continue  # Only a doubt keeps the search going, and other scales do not remove it.
        # The first is measured in full, as the others are read against it.
        give_up = options.is_auto and bool(attempts) and scheme is not schemes[-1]
        if attempt := _try_scheme(scheme, calibration, verifier, job, give_up=give_up):
            attempts.append(attempt)
            if attempt.verification.verdict != "failed":
                attempt.is_enough = not options.is_auto or _has_margin(attempt, acceptance)
                attempt.trial.reason = " ".join(attempt.doubts) or attempt.trial.reason
            if attempt.is_enough and not attempt.doubts:
                break
    if not attempts:
        others = ", ".join(each.name for each in plan.schemes if each not in schemes and not _is_mixed(each))
        raise OnnxportError(
            f"The scheme {schemes[0].name} would leave too many of this model's weights as they are.",
            f"Choose another with --recipe: {others}",
        )

    if all(attempt.verification.verdict == "failed" for attempt in attempts) and time.monotonic() < deadline:
        # The message names the best agreement, so the attempts that were given up must be measured in full.
        for index, earlier in enumerate(attempts):
            if earlier.given_up and (again := _try_scheme(earlier.scheme, calibration, verifier, job)):
                attempts[index] = again
    kept = _best_attempt(attempts, acceptance)
    job.changes[:], job.warnings[:] = kept.changes, dict.fromkeys([*job.warnings, *kept.warnings])
    job.doubts += kept.doubts
    _conclude(kept, attempts, calibration, options, acceptance, job)
    if kept.verification.verdict == "failed":
        for graph in imported.model.graphs.values():
            if cause := already_quantized(graph):
                kept.verification.reason = f"{cause} Start from the float model. {kept.verification.reason}"
    if baseline:
        include_baseline(kept.verification, baseline)
    for path in kept.folder.iterdir():
        path.rename(folder / path.name)
    return kept, verifier


def _judge_on(
    samples: list[Sample], reference: Reference, imported: ImportedModel, acceptance: Acceptance, job: Job
) -> Callable[[Candidate], bool]:
    """Return a function that says whether a candidate meets the threshold with margin on these samples.

    They have no labels. So where accuracy decides, the threshold is the agreement that such a loss usually leaves.
    """
    if acceptance.by_accuracy and acceptance.max_drop is not None:
        acceptance = replace(acceptance, threshold=1 - _DISAGREEMENT_PER_DROP * acceptance.max_drop)
    acceptance = replace(acceptance, threshold=max(acceptance.threshold, 0.5), max_drop=None, by_accuracy=False)
    quiet = replace(job.unrecorded(), doubts=[])
    verifier = Verifier([replace(reference, samples=lambda: samples)], acceptance, quiet, imported.task)

    def is_good(candidate: Candidate) -> bool:
        verification = verifier.verify([candidate])
        return verification.verdict != "failed" and _agrees_with_margin(verification, acceptance)

    return is_good


def _is_mixed(scheme: Scheme | MixedSchemes) -> bool:
    return isinstance(scheme, MixedSchemes) or scheme.mixed


def _same_formats(first: Scheme, second: Scheme) -> bool:
    return first.precision == second.precision and not first.mixed and not second.mixed


def _chosen_schemes(
    schemes: Sequence[Scheme | MixedSchemes], default: Precision, options: PrecisionOptions
) -> list[Scheme | MixedSchemes]:
    """Return the schemes that --recipe or --precision asks for. `default` is the target's default precision."""
    names = [scheme.name for scheme in schemes]
    if options.recipe:
        for entry in schemes:
            scheme = entry.named(options.recipe) if isinstance(entry, MixedSchemes) else entry
            if scheme and scheme.name == options.recipe:
                return [scheme]
        hint = f"This model has: {', '.join(names)}"
        if options.recipe in names:
            hint = "Put a number of layers in the place of N."
        elif "-keep-" not in options.recipe:
            hint = did_you_mean(options.recipe, names, hint)
        raise OnnxportError(f"--recipe {options.recipe}: there is no such recipe.", hint)
    wanted = options.precision or default
    searched = [each for each in schemes if isinstance(each, MixedSchemes) or not each.on_request]
    chosen = [each for each in searched if options.is_auto or (each.precision == wanted and not _is_mixed(each))]
    if not chosen:
        raise OnnxportError(f"This model cannot be built in {wanted}.", f"Its schemes are: {', '.join(names)}")
    return chosen


def _split(
    samples: list[Sample],
    set_apart: Sequence[Sample],
    schemes: list[Scheme | MixedSchemes],
    truth: GroundTruth | None,
    job: Job,
) -> tuple[list[Sample], list[Sample]]:
    """Return the samples that calibrate, and those that test."""
    if set_apart:
        return list(set_apart), without_calibration_samples(samples, set_apart, job) if job.verifies else []
    if all(scheme.precision is Precision.FP16 and not _is_mixed(scheme) for scheme in schemes):
        # fp16 only looks for what would overflow, and nothing is fitted to these.
        return [sample for sample in samples if not sample.extreme], samples
    return split_samples(samples, truth, needs_test_set=job.verifies)


def _try_scheme(
    scheme: Scheme, calibration: Sequence[Sample], verifier: Verifier, job: Job, *, give_up: bool = False
) -> Attempt | None:
    """Build and verify one scheme in a scratch folder. Return None if the scheme declines to build.

    What the build noted in `job` moves into the attempt. `give_up` ends the check once it cannot pass.
    """
    log.info("Trying %s", scheme.name)
    folder = job.scratch / f"trial-{scheme.name}"
    start = time.monotonic()
    folder.mkdir(exist_ok=True)
    changes = list(job.changes)
    warnings = list(job.warnings)
    artifacts = None
    given_up = False
    doubts = list(job.doubts)
    try:
        if (artifacts := scheme.build(folder, calibration)) is None:
            log.info("%s does not suit this model", scheme.name)
            return None
        verification = VerificationResult(verdict="unchecked")
        if job.verifies:
            count = len(job.doubts)
            warnings += _warnings_of_the_source(verifier, job)
            doubts += job.doubts[count:]
            verification = verifier.verify(artifacts.candidates, artifacts.main_file, give_up=give_up)
    except CannotPass as error:
        verification = VerificationResult(verdict="failed", reason=str(error))
        given_up = True
    except RunError as error:
        if error.log:
            verifier.logs.append(error.log)
        verification = VerificationResult(verdict="failed", reason=f"{error.message} {error.hint}".strip())
    agreements = [output.agreement for output in _measured_outputs(verification) if output.agreement is not None]
    trial = Trial(
        recipe=scheme.name,
        precision=scheme.precision,
        size=sum((folder / name).stat().st_size for name in artifacts.device_files) if artifacts else None,
        agreement=min(agreements, default=None),
        accuracy=verification.accuracy.bundle if verification.accuracy else None,
        seconds=round(time.monotonic() - start, 1),
        reason=verification.reason if verification.verdict == "failed" else None,
    )
    if trial.agreement is not None:
        log.info("%s: agreement %.4f at %s bytes", scheme.name, trial.agreement, f"{trial.size:,}")
    noted = list(job.changes), list(job.warnings)
    own_doubts = [doubt for doubt in job.doubts if doubt not in doubts]
    attempt = Attempt(scheme, trial, folder, artifacts, verification, verifier.results, *noted, given_up, own_doubts)
    job.changes[:] = changes
    job.warnings[:] = warnings
    job.doubts[:] = doubts
    if verification.verdict == "failed":
        shutil.rmtree(folder)
        folder.mkdir()
    return attempt


def _warnings_of_the_source(verifier: Verifier, job: Job) -> list[str]:
    """Run the source if it has not run yet, and return its new warnings, which hold for every attempt."""
    count = len(job.warnings)
    return job.warnings[count:] if verifier.expected else []


def _measured_outputs(verification: VerificationResult) -> list[OutputMetrics]:
    """Return the outputs that the threshold is about."""
    checks = [check for check in verification.checks if check.precision is not Precision.FP32]
    return answer_metrics(checks) or [output for check in checks for output in check.outputs]


def _drop(attempt: Attempt) -> float:
    accuracy = attempt.verification.accuracy
    return math.inf if accuracy is None or accuracy.drop is None else accuracy.drop


def _agrees_with_margin(verification: VerificationResult, acceptance: Acceptance) -> bool:
    threshold = acceptance.threshold
    spare = _SPARE_SHARE * (1 - threshold)
    return all(
        (output.agreement or 0) - max(spare, 2 * (output.standard_error or 0)) >= threshold
        for output in _measured_outputs(verification)
        if output.min_agreement is not None or acceptance.max_drop is None
    )


def _has_margin(attempt: Attempt, acceptance: Acceptance) -> bool:
    """Whether the attempt passes with room to spare. It also sets the trial's reason if it does not."""
    agrees = _agrees_with_margin(attempt.verification, acceptance)
    keeps_accuracy = acceptance.max_drop is None or _drop(attempt) <= (1 - _SPARE_SHARE) * acceptance.max_drop + 1e-9
    met = attempt.verification.verdict == "passed" and agrees and keeps_accuracy
    attempt.trial.reason = None if met else attempt.verification.reason or "It meets the threshold only just."
    return met


def _best_attempt(attempts: list[Attempt], acceptance: Acceptance) -> Attempt:
    """Return the last attempt if it ended the search, or else the best by verdict and then by metric."""
    if attempts[-1].trial.reason is None:
        return attempts[-1]
    order = ("failed", "inconclusive", "unchecked", "passed")

    def rank(attempt: Attempt) -> tuple[int, float, float]:
        verdict = order.index(attempt.verification.verdict)
        if attempt.doubts:
            verdict = min(verdict, order.index("inconclusive"))
        if attempt.is_enough:  # Of those that only a doubt holds back, the first is the smallest.
            return verdict, math.inf, 0
        loss = 0 if acceptance.max_drop is None else _drop(attempt)
        return verdict, -loss, attempt.trial.agreement or -1e9

    return max(attempts, key=rank)


def _conclude(
    kept: Attempt,
    attempts: list[Attempt],
    calibration: list[Sample],
    options: PrecisionOptions,
    acceptance: Acceptance,
    job: Job,
) -> None:
    """Record the search in the kept attempt's verification, with the next step if it failed."""
    verification = kept.verification
    measured = _measured_outputs(kept.verification)
    threshold = acceptance.threshold
    by_accuracy = acceptance.by_accuracy
    measure = " and ".join(dict.fromkeys(output.measure for output in measured if output.measure))
    has_threshold = acceptance.threshold_for(kept.scheme.precision) is not None
    more = "" if options.is_auto else ", or try --precision auto"
    kept.trial.kept = verification.verdict != "failed"
    if kept.trial.kept:
        job.record("precision", f"built with the scheme {kept.scheme.name}")
        if verification.verdict == "passed" and kept.trial.reason and not kept.doubts:
            job.warn(f"The scheme {kept.scheme.name} only just meets the threshold, and no other did better.")
        kept.trial.reason = None
        warn_if_too_few(verification, acceptance, job)
    elif has_threshold and not by_accuracy and kept.trial.agreement is not None and kept.trial.agreement < threshold:
        if lower := _reachable_threshold(verification):
            next_step = f"Lower --min-agreement to {lower:g}{more}."
        else:
            next_step = f"{_hardest_failure(verification)} {_other_way(options)}"
        figure = f"{measure_text(measure)} was {format_beside_limit(kept.trial.agreement, threshold, 6)}"
        outcome = f"No scheme meets the threshold of {threshold:g}. The best {figure}, with {kept.scheme.name}."
        if options.recipe:
            outcome = f"{kept.scheme.name} misses the threshold of {threshold:g}. Its {figure}."
        verification.reason = f"{outcome} {next_step}"
    elif (
        options.max_drop is not None
        and all(check.verdict != "failed" for check in verification.checks if check.decisive)
        and verification.accuracy
    ):
        verification.reason = (
            f"{verification.reason} No scheme did better than {kept.scheme.name}. Raise --max-drop{more}."
        )
    for output in measured:
        if output.min_agreement is not None and output.assumed:
            job.warn(
                f"Output {output.output!r} was compared by {measure_text(output.measure)}, which is a guess from its "
                "shape. Name the task with --task."
            )
    verification.budget = Budget(
        min_agreement=_device_threshold(measured) if by_accuracy else threshold,
        max_drop=options.max_drop,
        measure=measure if measure and has_threshold else NO_MEASURE,
        calibration_samples=[sample.name for sample in calibration],
        trials=[each.trial for each in attempts],
        quantization=kept.artifacts.quantization if kept.artifacts else None,
    )


def _failures(verification: VerificationResult) -> list[OutputMetrics]:
    return [
        output
        for check in verification.checks
        if check.decisive
        for output in check.outputs
        if output.verdict == "failed"
    ]


def _reachable_threshold(verification: VerificationResult) -> float:
    """Return a lower threshold under which the build passes, or 0 if something else fails it."""
    if any(check.decisive and check.verdict == "failed" and not check.outputs for check in verification.checks):
        return 0
    return min((output.reachable_budget or 0 for output in _failures(verification)), default=0)


def _hardest_failure(verification: VerificationResult) -> str:
    output = next((output for output in _failures(verification) if not output.reachable_budget), None)
    return f"In output {output.output!r}, {output.reason}." if output else verification.reason or ""


def _other_way(options: PrecisionOptions) -> str:
    if options.is_auto:
        return "This model needs a larger number format."
    return f"Try --precision auto{' in place of --recipe' if options.recipe else ''}."


def _device_threshold(measured: list[OutputMetrics]) -> float:
    """Return the threshold for a device's outputs, which have no labels: about the agreement of this build."""
    floors = [(output.agreement or 0) - max(2 * (output.standard_error or 0), 0.005) for output in measured]
    return round(max(min([DEFAULT_THRESHOLD, *floors]), 0.001), 3)
