"""The samples of an application. They get their roles once, for all stages, so none that shaped a stage tests it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from onnxport.core.job import Job
from onnxport.core.manifest import SourceRecord
from onnxport.core.running import Sample, evenly
from onnxport.core.source import TaskChoice
from onnxport.data.image import image_suffixes
from onnxport.data.kinds import reader_for
from onnxport.data.reader import Entry, Reader
from onnxport.formats.files import record_files
from onnxport.labels.matching import record_classes, record_labels
from onnxport.options.general import DataOptions, ExportOptions
from onnxport.processing import Array
from onnxport.processing.regions import PICTURE, RegionStep, whole_levels
from onnxport.recipes.read import ApplicationExport, Export
from onnxport.routes import find_target
from onnxport.search.samples import calibration_entries, split_samples, without_calibration_samples
from onnxport.tasks.choice import labels_to_score
from onnxport.tasks.regions.application import ApplicationTask
from onnxport.verification.accuracy import GroundTruth, read_ground_truth
from onnxport.verification.criteria import Acceptance


@dataclass(frozen=True)
class Photos:
    calibration: list[Sample] = field(default_factory=list)
    """They calibrate the stages, and choose among their builds."""
    test: list[Sample] = field(default_factory=list)
    truth: GroundTruth | None = None
    calibration_files: list[Path] = field(default_factory=list)
    """Those that were set apart from the samples."""


def read_photos(application: ApplicationExport, task: ApplicationTask, job: Job) -> Photos:
    """Read the samples and their labels, and divide them if a stage is calibrated."""
    interface = task.program.interface
    reader = reader_for(interface.inputs, job)
    samples = reader.given()
    entries = set_apart(application, reader, job)
    apart, files = reader.load(entries), [file for entry in entries for file in entry.files]
    truth = None
    if samples and job.verifies:
        choice, of_labels = TaskChoice(task.name), job.for_user_data()
        required = Acceptance.of(application.options, choice).needs_labels
        if labels := labels_to_score(task, samples, of_labels, required=required):
            truth = read_ground_truth(labels, choice, interface, samples, of_labels, task)
    if not application.coarsest.is_calibrated:
        return Photos([], samples, truth)
    if apart:
        test = without_calibration_samples(samples, apart, job.for_user_data()) if job.verifies else []
        return Photos(apart, test, truth, files)
    calibration, test = split_samples(samples, truth, needs_test_set=job.verifies)
    return Photos(calibration, test if job.verifies else [], truth)


def set_apart(export: Export | ApplicationExport, reader: Reader, job: Job) -> list[Entry]:
    """Return the entries that only calibrate: those of `calibration`, or the `train` of a data set."""
    stage = export.coarsest if isinstance(export, ApplicationExport) else export
    return calibration_entries(reader, find_target(stage.to), stage.options.select(ExportOptions), job)


def record_data(
    source: SourceRecord, application: ApplicationExport, samples: Sequence[Path], calibration: Sequence[Path]
) -> None:
    """Write the names and the hashes of the user's files into `source`."""
    data = application.options.select(DataOptions)
    source.samples, source.calibration = record_files(samples), record_files(calibration)
    source.labels = record_labels(data, samples)
    source.classes = {
        f"stage{number}/{name}": record
        for number, stage in enumerate(application.stages, 1)
        for name, record in record_classes(stage.options.given().get("classes"), DataOptions.model_construct()).items()
    }


def photo_files(samples: Sequence[Sample], folder: Path) -> list[Path]:
    """Return a file for each sample. A frame of a video or a part of an array is written into `folder`."""
    suffixes = image_suffixes()
    return [
        sample.file
        if sample.file and sample.file.suffix.lower() in suffixes
        else _written(whole_levels(sample.values[PICTURE]), folder / f"{number} {_stem(sample)}.png")
        for number, sample in enumerate(samples, 1)
    ]


def region_files(
    samples: Sequence[Sample], rows: Sequence[Array], step: RegionStep, folder: Path, most: int
) -> list[Path]:
    """Write up to `most` of the samples' regions into `folder`, taken evenly. `rows` has those of each sample."""
    places = [(at, index) for at, found in enumerate(rows) for index in range(len(found))]
    files = []
    for at, indices in _by_sample(evenly(places, most)).items():
        pixels = samples[at].values[PICTURE]
        for index in indices:
            path = folder / f"{at + 1} {_stem(samples[at])} region {index + 1}.png"
            files.append(_written(step.cut(pixels, rows[at][index]), path))
    return files


def _by_sample(places: Sequence[tuple[int, int]]) -> dict[int, list[int]]:
    grouped: dict[int, list[int]] = {}
    for at, index in places:
        grouped.setdefault(at, []).append(index)
    return grouped


def _stem(sample: Sample) -> str:
    return sample.file.stem[:40] if sample.file else ""


def _written(pixels: Array, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels[0].squeeze(-1) if pixels.shape[3] == 1 else pixels[0]).save(path, compress_level=1)
    return path
