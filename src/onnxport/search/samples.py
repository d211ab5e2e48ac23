"""The three roles of samples: they calibrate a build, choose among builds, or test the one that was chosen."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from onnxport.core.job import Job
from onnxport.core.manifest import END_TO_END, WHOLE_MODEL
from onnxport.core.messages import some_of
from onnxport.core.parallel import parallel_map
from onnxport.core.running import Reference, Sample, evenly
from onnxport.core.source import ImportedModel
from onnxport.core.target import Target
from onnxport.data.datasets import training_part
from onnxport.data.kinds import reader_for
from onnxport.data.reader import Entry, Reader
from onnxport.data.tensor import require_normalization
from onnxport.errors import OnnxportError
from onnxport.options.general import PrecisionOptions
from onnxport.quantization.trials import held_back
from onnxport.search.options import is_calibrated
from onnxport.verification.accuracy import GroundTruth

_MAX_WHEN_NAMED = 1000
"""The limit for --calibration. Whoever names samples wants them used, but a folder may hold a whole training set."""

MAX_CALIBRATION_SAMPLES = 100
_MIN_RUNS = 4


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


@dataclass(frozen=True)
class Roles:
    """What each of the model's samples is for. No sample of the test has another role."""

    calibration: list[Sample] = field(default_factory=list)
    choice: list[Sample] | None = None
    """Those that choose among builds. None where the test itself may: there is one scheme, or no real sample."""
    test: list[Sample] | None = None
    """None where the reference keeps all its samples."""
    is_split: bool = False
    """Whether all roles come out of --samples."""

    def for_test(self, references: Sequence[Reference]) -> list[Reference]:
        if self.test is None:
            return list(references)
        return [_with_samples(each, self.test) if each.part in END_TO_END else each for each in references]

    def for_choice(self, references: Sequence[Reference]) -> list[Reference]:
        """Return the references that choose. A speech model's graphs lose the inputs that come from test samples."""
        tested = tuple(sample.name for sample in self.test or ())
        chosen = []
        for each in references:
            if each.part in END_TO_END and self.choice:
                chosen.append(_with_samples(each, self.choice))
            elif each.part not in END_TO_END and each.is_baseline:
                chosen.append(_with_samples(each, [s for s in each.samples() if not s.name.startswith(tested)]))
        return chosen


def _with_samples(reference: Reference, samples: list[Sample]) -> Reference:
    return replace(reference, samples=lambda: samples)


class Splitter:
    """Gives the samples of the whole model their roles. `has_choice` says whether there are several schemes."""

    def __init__(
        self, references: Sequence[Reference], truth: GroundTruth | None, job: Job, *, has_choice: bool, is_auto: bool
    ) -> None:
        self._whole = next((each for each in references if each.part in END_TO_END), None)
        self._truth, self._job, self._is_auto = truth, job, is_auto
        self._has_choice = has_choice and job.verifies

    def for_fp16(self) -> Roles:
        """fp16 only looks for what would overflow, and nothing is fitted to the samples."""
        return Roles([sample for sample in self._samples() if not sample.extreme])

    def without_calibration(self) -> Roles:
        """A quarter of the samples chooses."""
        real = list(_real_by_content(self._samples()).values()) if self._has_choice else []
        if not real:
            return Roles()
        choice = evenly(real, min(max(len(real) // 4, 1), len(real) - 1, MAX_CALIBRATION_SAMPLES))
        return Roles([], choice, _without(real, choice), is_split=True)

    def with_calibration(self, set_apart: Sequence[Sample]) -> Roles:
        """The samples that the quantiser holds back also choose. For `auto`, more join them while half is left."""
        if self._whole is None:
            return Roles()
        samples, job = self._samples(), self._job
        if set_apart:
            calibration = list(set_apart)
            test = without_calibration_samples(samples, set_apart, job) if job.verifies else []
        else:
            calibration, test = split_samples(samples, self._truth, needs_test_set=job.verifies)
        require_normalization(calibration[0], self._whole.interface, "calibrate")
        if not self._has_choice:
            return Roles(calibration, None, test, not set_apart)
        spare = []
        if self._is_auto and not set_apart and len(test) > len(calibration) + 1:
            spare = _some_groups(test, self._truth, min((len(test) - len(calibration)) // 2, MAX_CALIBRATION_SAMPLES))
        return Roles(calibration, [*held_back(calibration), *spare], _without(test, spare), not set_apart)

    def _samples(self) -> list[Sample]:
        return self._whole.samples() if self._whole else []


def _some_groups(samples: Sequence[Sample], truth: GroundTruth | None, count: int) -> list[Sample]:
    """Return about `count` samples, taken evenly, and in the whole groups that `truth` has."""
    stills = [sample for sample in samples if sample.seconds is None]
    groups = truth.groups(stills) if truth else [[sample] for sample in stills]
    groups += _runs_of_frames([sample for sample in samples if sample.seconds is not None])
    return [sample for group in evenly(groups, max(1, count * len(groups) // len(samples))) for sample in group]


def _runs_of_frames(frames: Sequence[Sample]) -> list[list[Sample]]:
    """Group frames by their video, since neighbours are nearly copies. Few videos are cut into long runs."""
    videos = [list(same) for _, same in groupby(frames, lambda frame: frame.file)]
    runs = []
    for video in videos:
        length = math.ceil(len(video) / math.ceil(_MIN_RUNS / len(videos)))
        runs += [video[start : start + length] for start in range(0, len(video), length)]
    return runs


def _without(samples: Sequence[Sample], others: Sequence[Sample]) -> list[Sample]:
    taken = set(map(id, others))
    return [sample for sample in samples if id(sample) not in taken]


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
    apart = _some_groups(real, truth, min(len(real) // parts, MAX_CALIBRATION_SAMPLES))
    return apart[:MAX_CALIBRATION_SAMPLES], _with_variations(_without(real, apart), samples)


def without_calibration_samples(samples: list[Sample], calibration: Sequence[Sample], job: Job) -> list[Sample]:
    """Return the real samples, without any that also calibrates under whatever name, or is from a video that does."""
    real = _real_by_content(samples)
    videos = {sample.file for sample in calibration if sample.seconds is not None}
    calibrating = {*_real_by_content(calibration), *(digest for digest, each in real.items() if each.file in videos)}
    test_set = [sample for digest, sample in real.items() if digest not in calibrating]
    if not test_set:
        raise OnnxportError(
            "All of --samples are also in --calibration, so none is left for the test.",
            "Give other samples for the test, or give one set to --samples alone, which divides it in two.",
        )
    if both := [sample.name for digest, sample in real.items() if digest in calibrating]:
        job.warn(f"These samples are also used for calibration, and are left out of the test: {some_of(both)}.")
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
