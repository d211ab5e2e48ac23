"""Dividing the samples, so that calibration never sees those that judge."""

import hashlib
import math
from collections.abc import Sequence
from typing import TypeVar

from onnxport.core.job import Job
from onnxport.core.manifest import VerificationResult
from onnxport.core.parallel import in_order
from onnxport.core.running import Sample
from onnxport.core.text import measure_text, some_of
from onnxport.errors import OnnxportError
from onnxport.tasks import task_with_measure, task_with_metric
from onnxport.verification.accuracy import GroundTruth
from onnxport.verification.criteria import Acceptance

T = TypeVar("T")
MOST_FOR_CALIBRATION = 100
_ENOUGH_FOR_A_MEAN = 10


def split_samples(
    samples: list[Sample], truth: GroundTruth | None, *, judged: bool
) -> tuple[list[Sample], list[Sample]]:
    """Those that calibrate and those that judge, taken evenly from the whole list. Copies count once."""
    real = list(_real_by_content(samples).values())
    if len(real) < 1 + judged:
        raise OnnxportError(
            f"int8 is calibrated on real inputs{' and checked on others' * judged}, and there are {len(real)}.",
            "Give a few dozen different ones with --samples. Generated inputs would calibrate it wrongly.",
        )
    groups = truth.groups(real) if truth else [[sample] for sample in real]
    count = max(1, min(len(real) // (1 + judged), MOST_FOR_CALIBRATION) * len(groups) // len(real))
    chosen = {index * len(groups) // count for index in range(count)}
    calibrating = [sample for index in sorted(chosen) for sample in groups[index]][:MOST_FOR_CALIBRATION]
    judging = [sample for index, group in enumerate(groups) if index not in chosen for sample in group]
    return calibrating, _with_variations(judging, samples)


def left_to_judge(samples: list[Sample], calibration: Sequence[Sample], job: Job) -> list[Sample]:
    """The real samples, without any that also calibrates, under whatever name. Copies count once."""
    real, calibrating = _real_by_content(samples), _real_by_content(calibration).keys()
    judging = [sample for digest, sample in real.items() if digest not in calibrating]
    if not judging:
        raise OnnxportError(
            "Every one of --samples also calibrates, so none is left for the test.",
            "Give other samples for the test, or give one set to --samples alone, which divides it in two.",
        )
    if both := [sample.name for digest, sample in real.items() if digest in calibrating]:
        job.warn(f"These samples also calibrate, and are left out of the test: {some_of(both)}.")
    return _with_variations(judging, samples)


def evenly(items: Sequence[T], most: int) -> list[T]:
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]


def _with_variations(judging: list[Sample], samples: list[Sample]) -> list[Sample]:
    """One answer cannot show that the output varies, so a single sample keeps those that were made from it."""
    if len(judging) != 1:
        return judging
    return judging + [each for each in samples if each.generated and each.name.startswith(f"{judging[0].name},")]


def _real_by_content(samples: Sequence[Sample]) -> dict[bytes, Sample]:
    real = [sample for sample in samples if not sample.generated]
    return dict(zip(in_order(_digest, real), real, strict=True))


def _digest(sample: Sample) -> bytes:
    digest = hashlib.sha256()
    for value in sample.values.values():
        digest.update(value.tobytes())
    return digest.digest()


def warn_if_too_few(verification: VerificationResult, acceptance: Acceptance, job: Job) -> None:
    accuracy, max_drop, budget = verification.accuracy, acceptance.max_drop, acceptance.threshold
    task = task_with_metric(accuracy.metric) if accuracy else None
    if (
        accuracy
        and max_drop
        and task
        and task.metric
        and task.metric.counts_samples
        and accuracy.samples * max_drop < 1
    ):
        job.warn(
            f"The accuracy was measured on only {accuracy.samples} samples. To see a loss of {max_drop:g}, give at "
            f"least {math.ceil(1 / max_drop)}, in addition to those for calibration."
        )
    for check in verification.checks:
        for output in (output for output in check.outputs if output.min_agreement is not None):
            # With no miss in n tries, the miss rate is below 3/n at 95% confidence.
            counted = (measured := task_with_measure(output.measure)) and measured.measure.counts
            needed = math.ceil(round(3 / max(1 - budget, 1e-4), 6)) if counted else _ENOUGH_FOR_A_MEAN
            unit = "words" if output.transcripts else "samples"
            have = sum(len((each.reference or "").split()) for each in output.transcripts) or len(check.samples)
            if have < needed:
                job.warn(
                    f"The {measure_text(output.measure)} was measured on only {have} {unit}. To confirm {budget:g}, "
                    f"give at least {needed}, in addition to those for calibration."
                )
