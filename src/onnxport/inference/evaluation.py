"""`onnxport eval`: the accuracy of a bundle against labels."""

from functools import partial
from pathlib import Path

from onnxport.bundles import compiles_first, exact_candidate, fallback_runner, open_manifest, warn_if_unverified
from onnxport.core.job import Job, temporary_job
from onnxport.core.manifest import Manifest
from onnxport.core.messages import with_progress
from onnxport.core.records import Evaluation
from onnxport.core.running import Candidate, Run, Sample
from onnxport.data.datasets import split_folders
from onnxport.data.kinds import reader_for
from onnxport.data.reader import require_within_bounds
from onnxport.data.tensor import require_normalization
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import read_private
from onnxport.formats.files import record_files
from onnxport.inference.bundle import with_normalization
from onnxport.labels.matching import labels_of
from onnxport.options.commands import EvaluateOptions
from onnxport.options.general import DataOptions
from onnxport.tasks.choice import adopt_class_names, labels_to_score, task_of_bundle
from onnxport.tasks.regions.application import task_for
from onnxport.tasks.results import Result
from onnxport.verification.accuracy import Grades, GroundTruth, read_ground_truth
from onnxport.verification.preparation import better_preparation, near_chance_warning


def evaluate_bundle(folder: Path, options: EvaluateOptions) -> Evaluation:
    """Score the bundle in `folder` on the labelled samples that the options name."""
    data = options.select(DataOptions)
    if not data.samples or labels_of(data) is None:
        raise OnnxportError(
            "eval needs --samples and --labels.",
            "Name the inputs and their true answers, or give --samples a data.yaml.",
        )
    manifest = open_manifest(folder)
    with temporary_job(data) as job:
        warn_if_unverified(folder, manifest, job)
        # The labels come first, as a build can take minutes to start.
        quick = with_normalization(fallback_runner(folder, manifest, job), manifest, options, job)
        choice = task_of_bundle(manifest, quick.interface)
        reader = reader_for(quick.interface.inputs, job)
        task = task_for(manifest, quick.interface)
        entries = reader.not_trained_on(reader.entries(options.samples))
        samples = reader.load(entries)
        files = [file for entry in entries for file in entry.files]
        require_normalization(samples[0], quick.interface, "measure the accuracy")
        labels = labels_to_score(task, samples, job, required=True)
        assert labels is not None
        if not manifest.application:
            adopt_class_names(task, quick.interface, quick.interface.outputs, job)
        truth = read_ground_truth(labels, choice, quick.interface, samples, job, task)
        samples = [sample for sample in samples if sample.name in truth.labels]
        build = with_normalization(exact_candidate(folder, manifest, job), manifest, options, job)
        if compiles_first(build, manifest):
            for sample in with_progress("Checking the samples", samples):
                _ = sample.values  # A picture is only decoded here, and may be damaged.
        grades = _grades(build, samples, truth)
        score = truth.score(grades)
        # Other levels in the whole picture would say nothing about either stage's own preparation.
        better = (
            None if manifest.application else better_preparation(truth, grades, quick.runner, quick.interface, samples)
        )
        if better:
            job.warn(better)
        elif truth.is_near_chance(score):
            job.warn(near_chance_warning(truth, score))
        job.warnings += job.doubts
        if choice.assumed:
            job.warn(
                f"The task, {choice.name}, is a guess from the shape of the output. Export with --task to name it."
            )
        _warn_of_training_folders(files, job)
        _warn_of_calibration(read_private(folder, manifest) or manifest, files, job)
        return Evaluation(
            **dict(score),
            interval=truth.estimate(grades, score).interval,
            task=choice.name,
            task_assumed=choice.assumed,
            file=build.file,
            runtime=build.runner.runtime,
            precision=build.precision,
            warnings=job.warnings,
        )


def _grades(build: Candidate, samples: list[Sample], truth: GroundTruth) -> Grades:
    interface = truth.metric.for_scoring(build.interface)

    def predict(run: Run, sample: Sample) -> Result:
        require_within_bounds(sample, interface.inputs)
        return truth.task.predict(sample.name, run, sample.values, interface)

    def grade(run: Run, sample: Sample) -> tuple[str, object]:
        result = truth.task.result.of_sample(sample, partial(predict, run), interface)
        return sample.name, truth.grade(sample.name, result)

    return dict(build.runner.each(f"Running {build.file} in {build.runner.runtime}", grade, samples))


def _warn_of_training_folders(files: list[Path], job: Job) -> None:
    for path in job.data.samples:
        splits = split_folders(path)
        if splits and any(file.is_relative_to(splits.train[0]) for file in files):
            job.warn(
                f"The accuracy is for all of {path}, with {splits.train[0].name}/. "
                f"For samples that the model was not trained on, give --samples {splits.test[0]}"
            )


def calibration_hashes(manifest: Manifest) -> set[str]:
    """Return the SHA-256 of each file that calibrated the build. Only a private manifest knows them."""
    fitted = manifest.application or manifest.budget
    if fitted is None or not manifest.target.precision.is_quantized:
        return set()
    known = manifest.source.samples
    halved = [known[name] for name in fitted.calibration_samples if name in known]
    return {record.sha256 for record in manifest.source.calibration.values() or halved}


def _warn_of_calibration(manifest: Manifest, files: list[Path], job: Job) -> None:
    calibrated = calibration_hashes(manifest)
    if calibrated and (seen := sum(record.sha256 in calibrated for record in record_files(files).values())):
        job.warn(f"{seen:,} of the samples were used to calibrate this build, so the accuracy may be a little high.")
