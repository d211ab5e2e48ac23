"""Trying a target's quantisation schemes from the smallest, choosing one, and testing it once."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.manifest import Trial, VerificationResult
from onnxport.core.messages import log
from onnxport.core.running import Sample
from onnxport.core.source import ImportedModel
from onnxport.core.streams import streamed_plan
from onnxport.core.target import AnyOptions, Artifacts, MixedSchemes, QuantizationPlan, Scheme, Target
from onnxport.errors import OnnxportError, did_you_mean
from onnxport.options.general import PrecisionOptions
from onnxport.passes.precision.formats import already_quantized
from onnxport.precision import Precision
from onnxport.search.attempts import Attempt, Judge
from onnxport.search.baseline import include_baseline, verify_baseline, with_harder_samples
from onnxport.search.choice import Chooser, best_attempt, has_margin
from onnxport.search.mixed import promising_mixes
from onnxport.search.outcome import conclude
from onnxport.search.samples import Roles, Splitter
from onnxport.verification.accuracy import GroundTruth
from onnxport.verification.checks import Verifier
from onnxport.verification.criteria import Acceptance
from onnxport.verification.reference import correct_output_shapes

_DEFAULT_SECONDS = 1800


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
    """Choose one of the target's schemes, test it, and move its files into `folder` unless it failed.

    The samples in `set_apart` calibrate and choose. Without any, a part of the reference's own does.
    """
    plan = target.quantization_plan(imported.model, options, job)
    if imported.model.stream:
        plan = streamed_plan(plan, imported.references, imported.model.stream)
    schemes = _chosen_schemes(plan.schemes, target.precisions[0], options)
    if imported.model.unfit_for_int8:
        schemes = [scheme for scheme in schemes if not scheme.precision.is_quantized]
        if not schemes:
            raise OnnxportError(*imported.model.unfit_for_int8)
    references = imported.references
    baseline = None
    if plan.baseline and job.verifies:
        references, baseline = verify_baseline(plan, references, acceptance, job)
    splitter = Splitter(references, truth, job, has_choice=len(schemes) > 1, is_auto=options.is_auto)
    if not target.calibrates:
        roles = splitter.without_calibration()
    elif all(scheme.precision is Precision.FP16 for scheme in schemes):
        roles = splitter.for_fp16()
    else:
        roles = splitter.with_calibration(set_apart)
    tested = with_harder_samples(roles.for_test(references), plan) if job.verifies else []
    tester = Verifier(tested, acceptance, job, imported.task, truth)
    correct_output_shapes(imported.model, tester.before_a_build(), job)
    if job.verifies and any(sample.generated for sample in roles.calibration):  # The source may have refused one.
        accepted = {sample.name for each in tester.expected for sample in each.samples}
        roles = replace(roles, calibration=[s for s in roles.calibration if not s.generated or s.name in accepted])
    chooser = None
    if roles.choice is not None:
        choosing = with_harder_samples(roles.for_choice(references), plan)
        chooser = Chooser(choosing, acceptance, imported.task, len(roles.test or ()), job)

    def test(artifacts: Artifacts) -> VerificationResult:
        if not job.verifies:
            return VerificationResult(verdict="unchecked")
        return tester.verify(artifacts.candidates, artifacts.main_file)

    attempts, trials = _try_schemes(schemes, roles, chooser, chooser.judge if chooser else test, options, job)
    if not attempts:
        raise _nothing_suits(schemes, plan)
    kept = best_attempt(attempts)
    is_stale = kept is not attempts[-1] and kept.artifacts is not None
    if is_stale:  # Its files are gone, and a simulator holds only the last build.
        kept.build(roles.calibration)
    if chooser or is_stale:
        kept.check(test)
    kept.adopt()
    tester.logs += [*(log for each in attempts for log in each.logs), *(chooser.verifier.logs if chooser else ())]
    tried = {trial.recipe for trial in trials}
    untried = [each.name for each in schemes if isinstance(each, Scheme) and each.name not in tried]
    conclude(kept, trials, untried, roles, options, acceptance, job)
    if kept.has_failed:
        for graph in imported.model.graphs.values():
            if cause := already_quantized(graph):
                kept.verification.reason = f"{cause} Start from the float model. {kept.verification.reason}"
    else:
        for path in kept.folder.iterdir():
            path.rename(folder / path.name)
    if baseline:
        include_baseline(kept.verification, baseline)
    return kept, tester


def _try_schemes(
    schemes: Sequence[Scheme | MixedSchemes],
    roles: Roles,
    chooser: Chooser | None,
    judge: Judge,
    options: PrecisionOptions,
    job: Job,
) -> tuple[list[Attempt], list[Trial]]:
    """Build and judge the schemes until one is enough. Only the last attempt keeps its files."""
    attempts: list[Attempt] = []
    trials = []
    deadline = time.monotonic() + (options.time_limit or _DEFAULT_SECONDS)

    def each_scheme() -> Iterator[Scheme]:
        for entry in schemes:
            if attempts and time.monotonic() > deadline:
                job.warn(f"The time limit ended the search before {entry.name}.")
                return
            if isinstance(entry, Scheme):
                yield entry
            elif chooser and attempts[0].artifacts:
                yield from promising_mixes(entry, roles.calibration, chooser.has_margin)

    for scheme in each_scheme():
        if any(each.is_enough and _same_formats(each.scheme, scheme) for each in attempts):
            continue  # Only a doubt keeps the search going, and other scales do not remove it.
        log.info("Trying %s", scheme.name)
        attempt = Attempt(scheme, job)
        if not attempt.build(roles.calibration):
            log.info("%s does not suit this model", scheme.name)
            continue
        attempt.check(judge)
        attempt.is_enough = has_margin(attempt.verification)
        if attempts:
            attempts[-1].discard_files()
        attempts.append(attempt)
        trials.append(attempt.trial())
        if attempt.is_enough and not attempt.doubts:
            break
    return attempts, trials


def _nothing_suits(schemes: Sequence[Scheme | MixedSchemes], plan: QuantizationPlan) -> OnnxportError:
    others = ", ".join(each.name for each in plan.schemes if each not in schemes and not _is_mixed(each))
    return OnnxportError(
        f"The scheme {schemes[0].name} would leave too many of this model's weights as they are.",
        f"Choose another with --recipe: {others}",
    )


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
        raise OnnxportError(f"--recipe {options.recipe}: there is no such quantisation scheme.", hint)
    wanted = options.precision or default
    searched = [each for each in schemes if isinstance(each, MixedSchemes) or not each.on_request]
    chosen = [each for each in searched if options.is_auto or (each.precision == wanted and not _is_mixed(each))]
    if not chosen:
        raise OnnxportError(f"This model cannot be built in {wanted}.", f"Its schemes are: {', '.join(names)}")
    return chosen
