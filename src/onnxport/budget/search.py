"""Climbing a target's ladder until a recipe meets the budget."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxport.budget.baseline import against_baseline, rest_on
from onnxport.budget.split import split_samples, warn_if_too_few
from onnxport.core.errors import OnnxportError, RunError, nearest
from onnxport.core.exhibit import Exhibit
from onnxport.core.ladder import Recipe
from onnxport.core.manifest import Budget, Evidence, OutputFigures, StepRecord, Trial
from onnxport.core.options import Options
from onnxport.core.options.general import DEFAULT_BUDGET
from onnxport.core.progress import log
from onnxport.core.route import Built, Job, Loaded, Target
from onnxport.core.running import WHOLE_MODEL, Probe, Sample
from onnxport.verifier import Verifier

_DEFAULT_SECONDS = 1800
_SPARE_SHARE = 0.1
"""A recipe has margin if it leaves this share of the allowed loss unused, and two standard errors too."""


@dataclass
class Attempt:
    recipe: Recipe
    trial: Trial
    folder: Path
    built: Built | None
    evidence: Evidence
    exhibits: list[Exhibit]
    steps: list[StepRecord]
    warnings: list[str]


def needs_search(target: Target, options: Options) -> bool:
    asked = options.precision not in (None, target.precisions[0])
    return asked or bool(options.recipe or options.min_agreement)


def check_budget_options(target: Target, options: Options) -> None:
    given, auto = options.given(), options.precision == "auto"
    small = options.recipe or (options.precision or target.precisions[0]) != "fp32"
    conflicts = {
        "min_agreement": (not small and "without --precision") or (not options.verify and "with --no-verify"),
        "measure": not options.verify and "with --no-verify",
        "time_limit": not auto and "without --precision auto",
        "recipe": (target.ladder is None and f"for {target.name}") or (options.precision and "with --precision"),
    }
    for name, conflict in conflicts.items():
        if name in given and conflict:
            raise OnnxportError(f"{options.flag(name)} has no effect {conflict}.", "Change one of them.")
    if auto and not options.verify:
        raise OnnxportError("--precision auto chooses by verifying.", "Leave out --no-verify, or name a --recipe.")


def search(loaded: Loaded, target: Target, job: Job, folder: Path) -> tuple[Attempt, Verifier]:
    """Moves the files of the attempt that is kept into `folder`."""
    assert target.ladder is not None
    options, calibration = job.options, list[Sample]()
    ladder = target.ladder(loaded.model, job, calibration)
    recipes = _chosen(ladder.recipes, target, options)
    probes, grounds = loaded.probes, None
    if ladder.baseline and options.verify:
        probes, grounds = against_baseline(ladder, probes, job)
    if target.calibrates:
        probes = [
            _split(probe, recipes, calibration, job) if probe.subject == WHOLE_MODEL else probe for probe in probes
        ]
    verifier, budget = Verifier(probes if options.verify else [], job), options.min_agreement or DEFAULT_BUDGET

    attempts: list[Attempt] = []
    deadline = time.monotonic() + (options.time_limit or _DEFAULT_SECONDS)
    for recipe in recipes:
        if attempts and time.monotonic() > deadline:
            job.warn(f"The time limit ended the search before {recipe.name}.")
            break
        if attempt := _try(recipe, verifier, job):
            attempts.append(attempt)
            if attempt.evidence.verdict != "failed" and (options.precision != "auto" or _has_margin(attempt, budget)):
                break
    if not attempts:
        raise OnnxportError(f"The recipe {recipes[0].name} changes nothing in this model.", "Choose another.")

    kept = _best(attempts)
    job.steps[:], job.warnings[:] = kept.steps, dict.fromkeys([*job.warnings, *kept.warnings])
    _conclude(kept, attempts, budget, calibration, job)
    if grounds:
        rest_on(kept.evidence, grounds)
    for path in kept.folder.iterdir():
        path.rename(folder / path.name)
    return kept, verifier


def _chosen(recipes: Sequence[Recipe], target: Target, options: Options) -> list[Recipe]:
    names = [recipe.name for recipe in recipes]
    if options.recipe:
        if options.recipe not in names:
            hint = f"Did you mean {nearest(options.recipe, names, 1)[0]}? This model has: {', '.join(names)}"
            raise OnnxportError(f"--recipe {options.recipe}: there is no such recipe.", hint)
        return [recipes[names.index(options.recipe)]]
    wanted = options.precision or target.precisions[0]
    chosen = [recipe for recipe in recipes if wanted == "auto" or (recipe.precision == wanted and not recipe.mixed)]
    if not chosen:
        raise OnnxportError(f"This model cannot be built in {wanted}.", f"Its recipes are: {', '.join(names)}")
    return chosen


def _split(probe: Probe, recipes: list[Recipe], calibration: list[Sample], job: Job) -> Probe:
    """Fills `calibration`, and returns the probe with the samples that are left."""
    samples = probe.samples()
    if all(recipe.precision == "fp16" and not recipe.mixed for recipe in recipes):
        # fp16 only looks for what would overflow, and nothing is fitted to these.
        calibration += [sample for sample in samples if not sample.extreme]
        return replace(probe, samples=lambda: samples)
    calibration[:], judging = split_samples(samples, judged=job.options.verify)
    return replace(probe, samples=lambda: judging)


def _try(recipe: Recipe, verifier: Verifier, job: Job) -> Attempt | None:
    log.info("Trying %s", recipe.name)
    folder, start = job.scratch / f"trial-{recipe.name}", time.monotonic()
    folder.mkdir()
    steps, warnings, built = list(job.steps), list(job.warnings), None
    try:
        if (built := recipe.build(folder)) is None:
            return None
        evidence = verifier.judge(built.candidates) if job.options.verify else Evidence(verdict="unchecked")
    except RunError as error:
        verifier.logs += filter(None, [error.log])
        evidence = Evidence(verdict="failed", reason=f"{error.message} {error.hint}".strip())
    agreements = [output.agreement for output in _measured(evidence) if output.agreement is not None]
    trial = Trial(
        recipe=recipe.name,
        precision=recipe.precision,
        size=built and sum((folder / name).stat().st_size for name in built.model_files or [built.main_file]),
        agreement=min(agreements, default=None),
        seconds=round(time.monotonic() - start, 1),
        reason=evidence.reason if evidence.verdict == "failed" else None,
    )
    if trial.agreement is not None:
        log.info("%s: agreement %.4f at %s bytes", recipe.name, trial.agreement, f"{trial.size:,}")
    attempt = Attempt(recipe, trial, folder, built, evidence, verifier.exhibits, list(job.steps), list(job.warnings))
    job.steps[:], job.warnings[:] = steps, warnings
    if evidence.verdict == "failed":
        shutil.rmtree(folder)
        folder.mkdir()
    return attempt


def _measured(evidence: Evidence) -> list[OutputFigures]:
    outputs = [output for check in evidence.checks if check.precision != "fp32" for output in check.outputs]
    return [output for output in outputs if output.min_agreement is not None] or outputs


def _has_margin(attempt: Attempt, budget: float) -> bool:
    spare = _SPARE_SHARE * (1 - budget)
    met = attempt.evidence.verdict == "passed" and all(
        (output.agreement or 0) - max(spare, 2 * (output.standard_error or 0)) >= budget
        for output in _measured(attempt.evidence)
    )
    attempt.trial.reason = None if met else attempt.evidence.reason or "It meets the budget without margin."
    return met


def _best(attempts: list[Attempt]) -> Attempt:
    """The last if it ended the search. Otherwise the one with the best verdict, and then the best figure."""
    if attempts[-1].trial.reason is None:
        return attempts[-1]
    order = ("failed", "inconclusive", "unchecked", "passed")
    return max(attempts, key=lambda each: (order.index(each.evidence.verdict), each.trial.agreement or -1e9))


def _conclude(kept: Attempt, attempts: list[Attempt], budget: float, calibration: list[Sample], job: Job) -> None:
    evidence, measured = kept.evidence, _measured(kept.evidence)
    measure = " and ".join(dict.fromkeys(output.measure for output in measured if output.measure)) or "none"
    kept.trial.kept = evidence.verdict != "failed"
    if kept.trial.kept:
        job.record("precision", f"built with the recipe {kept.recipe.name}")
        if evidence.verdict == "passed" and kept.trial.reason:
            job.warn(f"No recipe met the budget with margin. {kept.recipe.name} only just meets it.")
        kept.trial.reason = None
        warn_if_too_few(evidence, budget, job)
    elif kept.trial.agreement is not None and kept.trial.agreement < budget:
        more = "" if job.options.precision == "auto" else ", or try --precision auto"
        evidence.reason = (
            f"No recipe meets the budget of {budget:g}. The best {measure} was {kept.trial.agreement:.6g}, "
            f"with {kept.recipe.name}. Lower --min-agreement{more}."
        )
    for output in measured:
        if output.min_agreement is not None and output.assumed:
            job.warn(
                f"Output {output.output!r} was judged by {output.measure}, from its shape. --measure changes that."
            )
    names = [sample.name for sample in calibration]
    evidence.budget = Budget(
        min_agreement=budget, measure=measure, calibration_samples=names, trials=[each.trial for each in attempts]
    )
