"""Choosing the samples that calibrate, so that calibration never sees those that test."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxport.core.job import Job
from onnxport.core.manifest import WHOLE_MODEL, VerificationResult
from onnxport.core.messages import measure_text, some_of
from onnxport.core.parallel import parallel_map
from onnxport.core.running import Sample, evenly
from onnxport.core.source import ImportedModel
from onnxport.core.target import Target
from onnxport.data.datasets import training_part
from onnxport.data.kinds import reader_for
from onnxport.data.reader import Entry, Reader
from onnxport.errors import OnnxportError
from onnxport.options.general import PrecisionOptions
from onnxport.search.options import is_calibrated
from onnxport.tasks import task_with_measure, task_with_metric
from onnxport.verification.accuracy import GroundTruth
from onnxport.verification.criteria import Acceptance

_MAX_WHEN_NAMED = 1000
"""The limit for --calibration. Whoever names samples wants them used, but a folder may hold a whole training set."""

MAX_CALIBRATION_SAMPLES = 100
_ENOUGH_FOR_A_MEAN = 10


@dataclass(frozen=True)
class Calibration:
    """The samples that are set apart for calibration: those of --calibration, or the `train` of a data set.

    It is empty where the build is not calibrated, or where half of --samples has to do it.
    """

    samples: list[Sample] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)


def read_calibration(imported: ImportedModel, target: Target[Any], options: PrecisionOptions, job: Job) -> Calibration:
    """Read the samples that are set apart for calibration."""
    whole = next((reference for reference in imported.references if reference.part == WHOLE_MODEL), None)
    if whole is None:
        return Calibration()
    reader = reader_for(whole.interface.inputs, job)
    entries = calibration_entries(reader, target, options, job)
    # One file may be a stack of many samples.
    samples = [piece for sample in reader.load(entries, reread=True) for piece in reader.pieces(sample)]
    return Calibration(evenly(samples, _limit(job)), [file for entry in entries for file in entry.files])


def calibration_entries(reader: Reader, target: Target[Any], options: PrecisionOptions, job: Job) -> list[Entry]:
    """Return the files that calibrate, taken evenly from all that are set apart."""
    if not is_calibrated(target, options):
        return []
    paths: list[Path] = []
    if job.data.calibration:
        for path in job.data.calibration:
            paths += training_part(path) or [path]
    else:
        for path in job.data.samples:
            paths += training_part(path)
    return evenly(reader.entries(paths), _limit(job))


def _limit(job: Job) -> int:
    return _MAX_WHEN_NAMED if job.data.calibration else MAX_CALIBRATION_SAMPLES


def split_samples(
    samples: list[Sample], truth: GroundTruth | None, *, needs_test_set: bool
) -> tuple[list[Sample], list[Sample]]:
    """Divide the real samples evenly into those that calibrate and those that test. Copies count once.

    Without `needs_test_set`, all of them may calibrate. `truth` keeps the samples of one group on the same side.
    """
    real = list(_real_by_content(samples).values())
    parts = 2 if needs_test_set else 1
    if len(real) < parts:
        checked = " and checked on others" if needs_test_set else ""
        raise OnnxportError(
            f"int8 is calibrated on real inputs{checked}, but the number of different ones is {len(real)}.",
            "Give a few dozen different ones with --samples. Generated inputs would calibrate it wrongly.",
        )
    groups = truth.groups(real) if truth else [[sample] for sample in real]
    count = max(1, min(len(real) // parts, MAX_CALIBRATION_SAMPLES) * len(groups) // len(real))
    chosen = {index * len(groups) // count for index in range(count)}
    calibrating = [sample for index in sorted(chosen) for sample in groups[index]][:MAX_CALIBRATION_SAMPLES]
    test_set = [sample for index, group in enumerate(groups) if index not in chosen for sample in group]
    return calibrating, _with_variations(test_set, samples)


def without_calibration_samples(samples: list[Sample], calibration: Sequence[Sample], job: Job) -> list[Sample]:
    """Return the real samples, without any that also calibrates under whatever name. Copies count once."""
    real = _real_by_content(samples)
    calibrating = _real_by_content(calibration).keys()
    test_set = [sample for digest, sample in real.items() if digest not in calibrating]
    if not test_set:
        raise OnnxportError(
            "Every one of --samples also calibrates, so none is left for the test.",
            "Give other samples for the test, or give one set to --samples alone, which divides it in two.",
        )
    if both := [sample.name for digest, sample in real.items() if digest in calibrating]:
        job.warn(f"These samples also calibrate, and are left out of the test: {some_of(both)}.")
    return _with_variations(test_set, samples)


def _with_variations(test_set: list[Sample], samples: list[Sample]) -> list[Sample]:
    """Add to a single test sample those that were made from it, as one answer cannot show that the output varies."""
    if len(test_set) != 1:
        return test_set
    return test_set + [each for each in samples if each.generated and each.name.startswith(f"{test_set[0].name},")]


def _real_by_content(samples: Sequence[Sample]) -> dict[bytes, Sample]:
    real = [sample for sample in samples if not sample.generated]
    return dict(zip(parallel_map(_digest, real), real, strict=True))


def _digest(sample: Sample) -> bytes:
    digest = hashlib.sha256()
    for value in sample.values.values():
        digest.update(value.tobytes())
    return digest.digest()


def warn_if_too_few(verification: VerificationResult, acceptance: Acceptance, job: Job) -> None:
    """Warn where the test samples are too few to confirm the threshold or --max-drop."""
    accuracy = verification.accuracy
    max_drop = acceptance.max_drop
    threshold = acceptance.threshold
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
        for output in check.outputs:
            if output.min_agreement is None:
                continue
            # With no miss in n tries, the miss rate is below 3/n at 95% confidence.
            measured = task_with_measure(output.measure)
            counted = measured is not None and measured.measure.counts
            needed = math.ceil(round(3 / max(1 - threshold, 1e-4), 6)) if counted else _ENOUGH_FOR_A_MEAN
            unit = "words" if output.transcripts else "samples"
            have = sum(len((each.reference or "").split()) for each in output.transcripts) or len(check.samples)
            if have < needed:
                job.warn(
                    f"The {measure_text(output.measure)} was measured on only {have} {unit}. To confirm {threshold:g}, "
                    f"give at least {needed}, in addition to those for calibration."
                )
