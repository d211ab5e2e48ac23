"""The samples that are set apart for calibration: those of --calibration, or the `train` of a data set."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxport.core.job import Job
from onnxport.core.manifest import WHOLE_MODEL
from onnxport.core.running import Sample
from onnxport.core.source import ImportedModel
from onnxport.core.target import Target
from onnxport.data.datasets import training_part
from onnxport.data.kinds import reader_for
from onnxport.data.reader import Entry, Reader
from onnxport.options.general import PrecisionOptions
from onnxport.quantization.options import is_calibrated
from onnxport.quantization.split import MOST_FOR_CALIBRATION, evenly

_MOST_WHEN_NAMED = 1000
"""Whoever names them wants them used. The limit is for a folder that holds a whole training set."""


@dataclass(frozen=True)
class Calibration:
    """Empty where the build is not calibrated, or where half of --samples has to do it."""

    samples: list[Sample] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)


def read_calibration(imported: ImportedModel, target: Target[Any], options: PrecisionOptions, job: Job) -> Calibration:
    whole = next((reference for reference in imported.references if reference.part == WHOLE_MODEL), None)
    if whole is None:
        return Calibration()
    reader = reader_for(whole.interface.inputs, job)
    entries = calibration_entries(reader, target, options, job)
    # One file may be a stack of many samples.
    samples = [piece for sample in reader.load(entries, reread=True) for piece in reader.pieces(sample)]
    return Calibration(evenly(samples, _limit(job)), [file for entry in entries for file in entry.files])


def calibration_entries(reader: Reader, target: Target[Any], options: PrecisionOptions, job: Job) -> list[Entry]:
    """The files that calibrate, taken evenly from all that are set apart."""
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
    return _MOST_WHEN_NAMED if job.data.calibration else MOST_FOR_CALIBRATION
