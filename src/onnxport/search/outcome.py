"""The record of a search, and the next step for the user where its build failed."""

import math
from collections.abc import Sequence

from onnxport.core.job import Job
from onnxport.core.manifest import NO_MEASURE, Budget, OutputMetrics, Trial, VerificationResult
from onnxport.core.messages import in_brackets, measure_text, output_text
from onnxport.options.general import PrecisionOptions
from onnxport.precision import Precision
from onnxport.search.attempts import Attempt, measured_outputs
from onnxport.search.samples import MAX_CALIBRATION_SAMPLES, Roles
from onnxport.verification.accuracy import BROKEN_DROP, USUAL_DROP
from onnxport.verification.criteria import Acceptance
from onnxport.verification.errors import format_beside_limit

_DEVICE_SLACK = 0.005


def conclude(
    kept: Attempt,
    trials: list[Trial],
    untried: Sequence[str],
    roles: Roles,
    options: PrecisionOptions,
    acceptance: Acceptance,
    job: Job,
) -> None:
    """Record the search in the verification of the attempt that was tested. `untried` names the other schemes."""
    verification = kept.verification
    measured = measured_outputs(verification)
    trial = next(each for each in trials if each.recipe == kept.scheme.name)
    trial.accuracy = verification.accuracy.bundle if verification.accuracy else None
    trial.kept = not kept.has_failed
    if trial.kept:
        job.record("precision", f"built with the scheme {kept.scheme.name}")
        trial.reason = None
        if verification.reason:
            verification.reason += _samples_to_give(verification, roles, options)
    else:
        was_chosen = trial.reason is None and bool(roles.choice)
        trial.reason = verification.reason
        other_way = _other_way(kept, untried, options)
        verification.reason = _with_next_step(kept, other_way, options, names_it=was_chosen or bool(options.recipe))
    for output in measured:
        if output.min_agreement is not None and output.assumed:
            job.warn(
                f"Output {output.output!r} was compared by {measure_text(output.measure)}, which is a guess from its "
                "shape. Name the task with --task."
            )
    measure = " and ".join(dict.fromkeys(output.measure for output in measured if output.measure))
    verification.budget = Budget(
        min_agreement=_device_threshold(measured, acceptance) if acceptance.by_accuracy else acceptance.threshold,
        max_drop=options.max_drop,
        measure=measure if measure and acceptance.threshold_for(kept.scheme.precision) else NO_MEASURE,
        calibration_samples=[sample.name for sample in roles.calibration],
        choice_samples=[sample.name for sample in roles.choice or ()],
        trials=trials,
        quantization=kept.artifacts.quantization if kept.artifacts else None,
    )


def _with_next_step(kept: Attempt, other_way: str, options: PrecisionOptions, *, names_it: bool) -> str | None:
    """Return why the build failed, with advice. `names_it` is for a scheme that is not known to be the best of all."""
    verification, scheme = kept.verification, kept.scheme.name
    failures = [o for check in verification.checks if check.decisive for o in check.outputs if o.verdict == "failed"]
    below = [output for output in failures if _is_below_its_threshold(output)]
    if below:
        output = min(below, key=lambda each: each.agreement or 0)
        limit = output.min_agreement or 0
        value = format_beside_limit(output.agreement or 0, limit, 4)
        figure = f"{measure_text(output.measure)} was {value}{in_brackets(output.agreement_interval)}"
        outcome = f"No scheme meets the threshold of {limit:g}. The best was {scheme}, whose {figure}."
        if names_it:
            outcome = f"{scheme} misses the threshold of {limit:g}. Its {figure}."
        if lower := _reachable_threshold(verification, failures):
            return f"{outcome} {other_way} If this build is good enough, lower --min-agreement to {lower:g}."
        others = [f"In {output_text(each.output)}, {each.reason}." for each in failures if each not in below]
        others += [f"Also, {each.obstacle}." for each in below if each.obstacle]
        return " ".join([outcome, *others[:1], other_way])
    accuracy = verification.accuracy
    if not accuracy or any(check.verdict == "failed" for check in verification.checks if check.decisive):
        return verification.reason
    low, high = accuracy.drop_interval or (0, 0)
    if low <= (USUAL_DROP if options.max_drop is None else options.max_drop):  # Only --min-accuracy fails it.
        return verification.reason
    if (accuracy.drop or 0) < BROKEN_DROP:
        other_way += f" If this build is good enough, raise --max-drop to {math.ceil(high * 1e3) / 1e3:g}."
    return f"{verification.reason} That was with {scheme}. {other_way}"


def _samples_to_give(verification: VerificationResult, roles: Roles, options: PrecisionOptions) -> str:
    """Return what it takes to get the test samples that an `inconclusive` verdict asks for. It may be empty."""
    counts = [output.samples_needed for check in verification.checks if check.decisive for output in check.outputs]
    counts.append(verification.accuracy.samples_needed if verification.accuracy else None)
    needed = max(filter(None, counts), default=0)
    if not needed or not roles.test or not roles.is_split:
        return ""
    if any(sample.seconds is not None for sample in roles.test):
        return " Videos give 200 frames at most. To test on all of those, give other videos to --calibration."
    most = MAX_CALIBRATION_SAMPLES * (2 if options.is_auto and roles.calibration else 1)
    others = min(needed if roles.calibration else math.ceil(needed / 3), most)
    return f" Give about {needed + others:,} to --samples, since some are used to calibrate or choose the build."


def _is_below_its_threshold(output: OutputMetrics) -> bool:
    return bool(
        output.min_agreement and output.agreement_interval and output.agreement_interval[1] < output.min_agreement
    )


def _reachable_threshold(verification: VerificationResult, failures: list[OutputMetrics]) -> float:
    """Return a lower threshold under which the build passes, or 0 if it is broken or something else fails it."""
    if any(check.decisive and check.verdict == "failed" and not check.outputs for check in verification.checks):
        return 0
    return min(output.reachable_budget or 0 for output in failures)


def _other_way(kept: Attempt, untried: Sequence[str], options: PrecisionOptions) -> str:
    if kept.scheme.precision is Precision.FP16 or (options.is_auto and not untried):
        return "This model needs higher precision."
    if options.is_auto:
        return f"Name a safer scheme with --recipe, in place of --precision: {', '.join(untried)}."
    return f"Try --precision auto{' in place of --recipe' if options.recipe else ''}."


def _device_threshold(measured: list[OutputMetrics], acceptance: Acceptance) -> float:
    """Return the threshold for a device's outputs, which have no labels: a little below this build's interval."""
    floors = [output.agreement_interval[0] - _DEVICE_SLACK for output in measured if output.agreement_interval]
    return max(math.floor(1e3 * min(floors, default=acceptance.threshold)) / 1e3, 0.001)
