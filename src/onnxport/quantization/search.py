"""Trying a target's quantisation schemes, from the smallest, until one meets the budget."""

import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.manifest import NO_MEASURE, Budget, Change, OutputMetrics, Trial, VerificationResult
from onnxport.core.options import Options
from onnxport.core.options.general import DEFAULT_BUDGET, is_quantized
from onnxport.core.progress import log
from onnxport.core.running import WHOLE_MODEL, Sample, SampleResult
from onnxport.core.source import ImportedModel
from onnxport.core.target import Artifacts, Scheme, Target
from onnxport.core.text import measure_text
from onnxport.data.tensor import require_normalization
from onnxport.errors import OnnxportError, RunError, did_you_mean
from onnxport.passes.precision.formats import already_quantized
from onnxport.quantization.baseline import against_baseline, rest_on
from onnxport.quantization.split import left_to_judge, split_samples, warn_if_too_few
from onnxport.verification.accuracy import GroundTruth
from onnxport.verification.checks import CannotPass, Verifier
from onnxport.verification.declared import correct_output_shapes
from onnxport.verification.errors import figure_beside
from onnxport.verification.figures import answer_metrics
from onnxport.verification.tolerances import Tolerances

_DEFAULT_SECONDS = 1800
_SPARE_SHARE = 0.1
"""A scheme has margin if it leaves this share of the allowed loss unused, and two standard errors of agreement too."""


@dataclass
class Attempt:
    scheme: Scheme
    trial: Trial
    folder: Path
    artifacts: Artifacts | None
    evidence: VerificationResult
    results: list[SampleResult]
    changes: list[Change]
    warnings: list[str]
    given_up: bool
    doubts: list[str]
    """Those that this trial raised."""
    is_enough: bool = False
    """Whether its figures would end the search."""


def search(
    imported: ImportedModel,
    target: Target,
    truth: GroundTruth | None,
    set_apart: Sequence[Sample],
    job: Job,
    folder: Path,
) -> tuple[Attempt, Verifier]:
    """Moves the files of the attempt that is kept into `folder`.

    The samples in `set_apart` calibrate. Without any, half of the reference's own do.
    """
    assert target.quantization is not None
    options, calibration = job.options, list[Sample]()
    plan = target.quantization(imported.model, job, calibration)
    schemes = _chosen(plan.schemes, target, options)
    if imported.model.unfit_for_int8:
        schemes = [scheme for scheme in schemes if not is_quantized(scheme.precision)]
        if not schemes:
            raise OnnxportError(*imported.model.unfit_for_int8)
    references, grounds = imported.references, None
    if plan.baseline and options.verify:
        references, grounds = against_baseline(plan, references, job)
    whole = next((each for each in references if each.part == WHOLE_MODEL), None)
    if target.calibrates and whole:
        calibration[:], judging = _split(whole.samples(), set_apart, schemes, truth, job)
        pictures = [sample for sample in calibration if not sample.generated]
        if pictures and any(is_quantized(scheme.precision) for scheme in schemes):
            require_normalization(pictures[0], whole.interface.inputs, "calibrate")
        references = [replace(each, samples=lambda: judging) if each is whole else each for each in references]
    verifier = Verifier(references if options.verify else [], job, imported.task, truth)
    correct_output_shapes(imported.model, verifier.before_a_build(), job)
    if options.verify and any(sample.generated for sample in calibration):  # The source may have refused one.
        accepted = {sample.name for each in verifier.expected for sample in each.samples}
        calibration[:] = [sample for sample in calibration if not sample.generated or sample.name in accepted]

    attempts: list[Attempt] = []
    deadline = time.monotonic() + (options.time_limit or _DEFAULT_SECONDS)
    for scheme in schemes:
        if attempts and time.monotonic() > deadline:
            job.warn(f"The time limit ended the search before {scheme.name}.")
            break
        if any(each.is_enough and _same_formats(each.scheme, scheme) for each in attempts):
            continue  # Only a doubt keeps the search going, and other scales do not remove it.
        # The first is measured in full, as the figure that the others are read against.
        give_up = options.precision == "auto" and bool(attempts) and scheme is not schemes[-1]
        if attempt := _try(scheme, verifier, job, give_up=give_up):
            attempts.append(attempt)
            if attempt.evidence.verdict != "failed":
                attempt.is_enough = options.precision != "auto" or _has_margin(attempt, options)
                attempt.trial.reason = " ".join(attempt.doubts) or attempt.trial.reason
            if attempt.is_enough and not attempt.doubts:
                break
    if not attempts:
        others = ", ".join(scheme.name for scheme in plan.schemes if scheme not in schemes and not scheme.mixed)
        raise OnnxportError(
            f"The recipe {schemes[0].name} would leave too many of this model's weights as they are.",
            f"Choose another with --recipe: {others}",
        )

    if all(attempt.evidence.verdict == "failed" for attempt in attempts) and time.monotonic() < deadline:
        # The message names the best figure, so those that were given up need theirs.
        attempts = [(each.given_up and _try(each.scheme, verifier, job)) or each for each in attempts]
    kept = _best(attempts, options)
    job.changes[:], job.warnings[:] = kept.changes, dict.fromkeys([*job.warnings, *kept.warnings])
    job.doubts += kept.doubts
    _conclude(kept, attempts, calibration, job)
    if kept.evidence.verdict == "failed":
        for cause in filter(None, map(already_quantized, imported.model.graphs.values())):
            kept.evidence.reason = f"{cause} Start from the float model. {kept.evidence.reason}"
    if grounds:
        rest_on(kept.evidence, grounds)
    for path in kept.folder.iterdir():
        path.rename(folder / path.name)
    return kept, verifier


def _same_formats(first: Scheme, second: Scheme) -> bool:
    return first.precision == second.precision and not first.mixed and not second.mixed


def _chosen(schemes: Sequence[Scheme], target: Target, options: Options) -> list[Scheme]:
    names = [scheme.name for scheme in schemes]
    if options.recipe:
        if options.recipe not in names:
            hint = did_you_mean(options.recipe, names, f"This model has: {', '.join(names)}")
            raise OnnxportError(f"--recipe {options.recipe}: there is no such recipe.", hint)
        return [schemes[names.index(options.recipe)]]
    wanted = options.precision or target.precisions[0]
    chosen = [scheme for scheme in schemes if wanted == "auto" or (scheme.precision == wanted and not scheme.mixed)]
    if not chosen:
        raise OnnxportError(f"This model cannot be built in {wanted}.", f"Its recipes are: {', '.join(names)}")
    return chosen


def _split(
    samples: list[Sample], set_apart: Sequence[Sample], schemes: list[Scheme], truth: GroundTruth | None, job: Job
) -> tuple[list[Sample], list[Sample]]:
    """The samples that calibrate, and those that judge."""
    if set_apart:
        return list(set_apart), left_to_judge(samples, set_apart, job) if job.options.verify else []
    if all(scheme.precision == "fp16" and not scheme.mixed for scheme in schemes):
        # fp16 only looks for what would overflow, and nothing is fitted to these.
        return [sample for sample in samples if not sample.extreme], samples
    return split_samples(samples, truth, judged=job.options.verify)


def _try(scheme: Scheme, verifier: Verifier, job: Job, *, give_up: bool = False) -> Attempt | None:
    log.info("Trying %s", scheme.name)
    folder, start = job.scratch / f"trial-{scheme.name}", time.monotonic()
    folder.mkdir(exist_ok=True)
    changes, warnings, artifacts, given_up = list(job.changes), list(job.warnings), None, False
    doubts = list(job.doubts)
    try:
        if (artifacts := scheme.build(folder)) is None:
            return None
        evidence = VerificationResult(verdict="unchecked")
        if job.options.verify:
            count = len(job.doubts)
            warnings += _warnings_of_the_source(verifier, job)
            doubts += job.doubts[count:]
            evidence = verifier.judge(artifacts.candidates, artifacts.main_file, give_up=give_up)
    except CannotPass as error:
        evidence, given_up = VerificationResult(verdict="failed", reason=str(error)), True
    except RunError as error:
        verifier.logs += filter(None, [error.log])
        evidence = VerificationResult(verdict="failed", reason=f"{error.message} {error.hint}".strip())
    agreements = [output.agreement for output in _measured(evidence) if output.agreement is not None]
    trial = Trial(
        recipe=scheme.name,
        precision=scheme.precision,
        size=artifacts and sum((folder / name).stat().st_size for name in artifacts.model_files),
        agreement=min(agreements, default=None),
        accuracy=evidence.accuracy and evidence.accuracy.bundle,
        seconds=round(time.monotonic() - start, 1),
        reason=evidence.reason if evidence.verdict == "failed" else None,
    )
    if trial.agreement is not None:
        log.info("%s: agreement %.4f at %s bytes", scheme.name, trial.agreement, f"{trial.size:,}")
    noted = list(job.changes), list(job.warnings)
    own_doubts = [doubt for doubt in job.doubts if doubt not in doubts]
    attempt = Attempt(scheme, trial, folder, artifacts, evidence, verifier.results, *noted, given_up, own_doubts)
    job.changes[:], job.warnings[:], job.doubts[:] = changes, warnings, doubts
    if evidence.verdict == "failed":
        shutil.rmtree(folder)
        folder.mkdir()
    return attempt


def _warnings_of_the_source(verifier: Verifier, job: Job) -> list[str]:
    """The source runs during the first trial that builds, and what it warns of holds for all of them."""
    count = len(job.warnings)
    return job.warnings[count:] if verifier.expected else []


def _measured(evidence: VerificationResult) -> list[OutputMetrics]:
    """The outputs that the budget is about."""
    checks = [check for check in evidence.checks if check.precision != "fp32"]
    return answer_metrics(checks) or [output for check in checks for output in check.outputs]


def _drop(attempt: Attempt) -> float:
    accuracy = attempt.evidence.accuracy
    return math.inf if accuracy is None or accuracy.drop is None else accuracy.drop


def _has_margin(attempt: Attempt, options: Options) -> bool:
    budget = options.budget
    spare = _SPARE_SHARE * (1 - budget)
    agrees = all(
        (output.agreement or 0) - max(spare, 2 * (output.standard_error or 0)) >= budget
        for output in _measured(attempt.evidence)
        if output.min_agreement is not None or options.max_drop is None
    )
    keeps_accuracy = options.max_drop is None or _drop(attempt) <= (1 - _SPARE_SHARE) * options.max_drop + 1e-9
    met = attempt.evidence.verdict == "passed" and agrees and keeps_accuracy
    attempt.trial.reason = None if met else attempt.evidence.reason or "It meets the budget only just."
    return met


def _best(attempts: list[Attempt], options: Options) -> Attempt:
    """The last if it ended the search. Otherwise the one with the best verdict, and then the best figure."""
    if attempts[-1].trial.reason is None:
        return attempts[-1]
    order = ("failed", "inconclusive", "unchecked", "passed")

    def rank(attempt: Attempt) -> tuple[int, float, float]:
        verdict = order.index(attempt.evidence.verdict)
        if attempt.doubts:
            verdict = min(verdict, order.index("inconclusive"))
        if attempt.is_enough:  # Of those that only a doubt holds back, the first is the smallest.
            return verdict, math.inf, 0
        loss = 0 if options.max_drop is None else _drop(attempt)
        return verdict, -loss, attempt.trial.agreement or -1e9

    return max(attempts, key=rank)


def _conclude(kept: Attempt, attempts: list[Attempt], calibration: list[Sample], job: Job) -> None:
    evidence, measured, options = kept.evidence, _measured(kept.evidence), job.options
    budget, by_accuracy = options.budget, Tolerances.of("int8", options).by_accuracy
    measure = " and ".join(dict.fromkeys(output.measure for output in measured if output.measure))
    has_budget = options.budget_for(kept.scheme.precision) is not None
    more = "" if options.precision == "auto" else ", or try --precision auto"
    kept.trial.kept = evidence.verdict != "failed"
    if kept.trial.kept:
        job.record("precision", f"built with the recipe {kept.scheme.name}")
        if evidence.verdict == "passed" and kept.trial.reason and not kept.doubts:
            job.warn(f"The recipe {kept.scheme.name} only just meets the budget, and no other did better.")
        kept.trial.reason = None
        warn_if_too_few(evidence, budget, job)
    elif has_budget and not by_accuracy and kept.trial.agreement is not None and kept.trial.agreement < budget:
        if lower := _reachable_budget(evidence):
            next_step = f"Lower --min-agreement to {lower:g}{more}."
        else:
            next_step = f"{_hardest_failure(evidence)} {_other_way(options)}"
        evidence.reason = (
            f"No recipe meets the budget of {budget:g}. The best {measure_text(measure)} was "
            f"{figure_beside(kept.trial.agreement, budget, 6)}, with {kept.scheme.name}. {next_step}"
        )
    elif (
        options.max_drop is not None
        and all(check.verdict != "failed" for check in evidence.checks if check.decisive)
        and evidence.accuracy
    ):
        evidence.reason = f"{evidence.reason} No recipe did better than {kept.scheme.name}. Raise --max-drop{more}."
    for output in measured:
        if output.min_agreement is not None and output.assumed:
            job.warn(
                f"Output {output.output!r} was judged by {measure_text(output.measure)}, which is a guess from its "
                "shape. Name the task with --task."
            )
    evidence.budget = Budget(
        min_agreement=_later_budget(measured) if by_accuracy else budget,
        max_drop=options.max_drop,
        measure=measure if measure and has_budget else NO_MEASURE,
        calibration_samples=[sample.name for sample in calibration],
        trials=[each.trial for each in attempts],
    )


def _failures(evidence: VerificationResult) -> list[OutputMetrics]:
    return [
        output for check in evidence.checks if check.decisive for output in check.outputs if output.verdict == "failed"
    ]


def _reachable_budget(evidence: VerificationResult) -> float:
    """0 if something else than the budget fails the build."""
    if any(check.decisive and check.verdict == "failed" and not check.outputs for check in evidence.checks):
        return 0
    return min((output.reachable_budget or 0 for output in _failures(evidence)), default=0)


def _hardest_failure(evidence: VerificationResult) -> str:
    output = next((output for output in _failures(evidence) if not output.reachable_budget), None)
    return f"In output {output.output!r}, {output.reason}." if output else evidence.reason or ""


def _other_way(options: Options) -> str:
    if options.precision == "auto":
        return "This model needs a larger number format."
    return f"Try --precision auto{' in place of --recipe' if options.recipe else ''}."


def _later_budget(measured: list[OutputMetrics]) -> float:
    """A device's outputs come without labels, and should agree with the source about as well as this build did."""
    floors = [(output.agreement or 0) - max(2 * (output.standard_error or 0), 0.005) for output in measured]
    return round(max(min([DEFAULT_BUDGET, *floors]), 0.001), 3)
