"""Building one quantisation scheme in a scratch folder, and checking it."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxport.core.job import Job
from onnxport.core.manifest import OutputMetrics, Trial, VerificationResult, answer_metrics
from onnxport.core.messages import log
from onnxport.core.running import Sample
from onnxport.core.target import Artifacts, Scheme
from onnxport.errors import RunError
from onnxport.precision import Precision

Judge = Callable[[Artifacts], VerificationResult]


@dataclass
class Attempt:
    """The build of one scheme, with its last check. What the job notes meanwhile stays here until `adopt`."""

    scheme: Scheme
    job: Job
    artifacts: Artifacts | None = None
    """None if the build failed."""
    verification: VerificationResult = field(default_factory=lambda: VerificationResult(verdict="unchecked"))
    logs: list[Path] = field(default_factory=list)
    seconds: float = 0
    is_enough: bool = False
    """Whether its agreement would end the search."""
    _notes: tuple[list[Any], ...] = field(default_factory=lambda: ([], [], []))
    """Its own changes, warnings and doubts."""

    @property
    def folder(self) -> Path:
        return self.job.scratch / f"trial-{self.scheme.name}"

    @property
    def doubts(self) -> list[str]:
        return self._notes[2]

    @property
    def has_failed(self) -> bool:
        return self.verification.verdict == "failed"

    @property
    def agreement(self) -> float | None:
        outputs = measured_outputs(self.verification)
        return min((output.agreement for output in outputs if output.agreement is not None), default=None)

    def build(self, calibration: Sequence[Sample]) -> bool:
        """Write the files. Return False if the scheme declines to build this model."""
        self.discard_files()
        self.folder.mkdir()
        self.artifacts, self._notes = None, ([], [], [])
        with self._noting():
            self.artifacts = self.scheme.build(self.folder, calibration)
        return self.artifacts is not None or self.has_failed

    def check(self, judge: Judge) -> None:
        if self.artifacts:
            with self._noting():
                self.verification = judge(self.artifacts)

    def trial(self) -> Trial:
        """Return the record of the attempt as it stands."""
        files = self.artifacts.device_files if self.artifacts else None
        size = sum((self.folder / name).stat().st_size for name in files) if files else None
        reason = self.verification.reason if self.has_failed else " ".join(self.doubts)
        if self.agreement is not None:
            log.info("%s: agreement %.4f at %s bytes", self.scheme.name, self.agreement, f"{size:,}")
        return Trial(
            recipe=self.scheme.name,
            precision=self.scheme.precision,
            size=size,
            agreement=self.agreement,
            seconds=round(self.seconds, 1),
            reason=reason or (None if self.is_enough else "It meets the threshold, but with too little margin."),
        )

    def discard_files(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def adopt(self) -> None:
        """Give the job what was noted for this attempt."""
        changes, warnings, doubts = self._notes
        for each in changes:
            self.job.record(each.name, each.change)
        for warning in warnings:
            self.job.warn(warning)
        for doubt in doubts:
            self.job.doubt(doubt)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Move what the job notes into the attempt. A runtime's error fails the attempt, and not the export."""
        start = time.monotonic()
        of_the_job: tuple[list[Any], ...] = self.job.changes, self.job.warnings, self.job.doubts
        earlier = [list(notes) for notes in of_the_job]
        try:
            yield
        except RunError as error:
            self.logs += [error.log] if error.log else []
            self.verification = VerificationResult(verdict="failed", reason=f"{error.message} {error.hint}".strip())
        for notes, own, before in zip(of_the_job, self._notes, earlier, strict=True):
            own += [each for each in notes if each not in before and each not in own]
            notes[:] = before
        self.seconds += time.monotonic() - start


def measured_outputs(verification: VerificationResult) -> list[OutputMetrics]:
    """Return the outputs that the threshold is about."""
    checks = [check for check in verification.checks if check.precision is not Precision.FP32]
    return answer_metrics(checks) or [output for check in checks for output in check.outputs]
