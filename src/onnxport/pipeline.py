"""An export: load, rewrite, build, verify, publish."""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onnxport.bundles import device_files
from onnxport.core.job import Constraints, Job, Pass
from onnxport.core.manifest import (
    END_TO_END,
    WHOLE_MODEL,
    Exported,
    Manifest,
    Operators,
    SourceRecord,
    TargetRecord,
    VerificationResult,
    stored_form,
)
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.names import note_source_names
from onnxport.core.private import data_record
from onnxport.core.running import Reference, Sample, SampleResult
from onnxport.core.source import ImportedModel, Source
from onnxport.core.streams import streamed_artifacts
from onnxport.core.target import Artifacts, Target
from onnxport.data.tensor import require_normalization
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.bundle import private_folder, read_manifest
from onnxport.formats.files import record_files
from onnxport.formats.publish import Destination, claim, discard_failure, refuse_overlap
from onnxport.keywords import named_task
from onnxport.labels.matching import labels_of, record_classes, record_labels
from onnxport.options import Options
from onnxport.options.general import DataOptions, ExportOptions
from onnxport.options.targets import TargetOptions
from onnxport.precision import Precision
from onnxport.publishing import beside, claim_private, publish_apart, publish_failure, publish_whole, remove_private
from onnxport.routes import check_route, find_source, find_target, name_of
from onnxport.runners.worker import plain_log
from onnxport.search.options import check_search_options, has_reduced_precision, may_quantize, needs_search
from onnxport.search.samples import read_calibration
from onnxport.search.schemes import search
from onnxport.tasks import find_task
from onnxport.tasks.choice import labels_to_score
from onnxport.verification.accuracy import GroundTruth, read_ground_truth
from onnxport.verification.blame import blame
from onnxport.verification.checks import Verifier, verify_import
from onnxport.verification.coverage import GraphPair, add_coverage
from onnxport.verification.criteria import Acceptance
from onnxport.verification.reference import correct_output_shapes
from onnxport.verification.saving import save_samples

_LIBRARIES = ("onnxport", "onnx", "onnx-ir", "onnxruntime", "numpy")
_NOT_ASKED = "The files were not compared with the source (--no-verify)."


@dataclass(frozen=True)
class _Export:
    """What was asked for, and the model that it is about."""

    source: Source[Any]
    target: Target[Any]
    given: Options
    """Every option. The source, the target and the verifier each get their own part of these."""
    target_options: TargetOptions
    acceptance: Acceptance
    imported: ImportedModel


@dataclass
class _Outcome:
    verification: VerificationResult
    artifacts: Artifacts | None = None
    """None where nothing was built."""
    results: Sequence[SampleResult] = ()
    precision: Precision | None = None
    """Only set where it is not the target's default."""
    logs: list[Path] = field(default_factory=list)
    stored_samples: set[str] = field(default_factory=set)
    """The files that --save-samples wrote."""


def run_export(origin: Any, to: str, out: Path, given: Options) -> Exported:
    """Export `origin`, a path or a Python object, for the target `to` into the folder `out`."""
    target = find_target(to)
    source = find_source(origin)
    options, target_options = given.select(ExportOptions), given.select(target.options)
    check_route(source, target, given)
    source_options = given.select(source.options, named_task=named_task(given))
    check_search_options(target, options)
    refuse_overlap(out, [origin] if isinstance(origin, Path) else [])
    has_user_data = bool(options.samples or options.calibration or options.labels)
    with claim(out) as destination, claim_private(destination) if has_user_data else nullcontext() as private:
        job = Job(destination.scratch, given.select(DataOptions), _constraints(target, options), options.verify)
        with job.resources:
            target.validate(target_options)
            log.info("Loading %s", name_of(origin))
            imported = source.load(origin, source_options, job)
            refuse_overlap(out, imported.files)
            export = _Export(source, target, given, target_options, Acceptance.of(given, imported.task), imported)
            hashing = job.resources.enter_context(ThreadPoolExecutor(1)).submit(record_files, imported.files)
            operators = imported.model.operators()
            calibration = read_calibration(imported, target, options, job)
            try:
                outcome = _rewrite_build_verify(export, calibration.samples, job, destination.staging)
            except RunError as error:
                failed = VerificationResult(verdict="failed", reason=f"{error.message} {error.hint}".strip())
                outcome = _Outcome(failed, logs=[error.log] if error.log else [])
            log.info("Saving the results")
            manifest = _manifest(name_of(origin), export, outcome, job)
            if outcome.artifacts and manifest.verdict != "failed":
                for path in imported.processing_files:
                    shutil.copyfile(path, destination.staging / path.name)
                manifest.files = record_files(sorted(destination.staging.iterdir()))
                manifest.target.device_files = outcome.artifacts.device_files
                manifest.target.size = sum(manifest.files[name].size for name in outcome.artifacts.device_files)
                manifest.processing_sha256 = target.code_digest(manifest)
            manifest.source.files = hashing.result()
            manifest.source.calibration = record_files(calibration.files)
            if has_user_data:
                manifest.source.data = data_record(manifest.source, manifest.options)
                add_previous_accuracy(manifest, destination.folder)
            manifest.operators = Operators(before=operators, after=imported.model.operators())
        if manifest.verdict == "failed":
            return _publish_failure(manifest, outcome, job, destination, out)
        _publish(manifest, outcome, job, destination, private)
        discard_failure(destination.failed)
        remove_private(destination.failed)
        private_path = beside(out, private_folder(out)) if private else None
        return Exported(**dict(manifest), path=out, private_path=private_path)


def load_reference(origin: Any, to: str, given: Options, job: Job) -> tuple[ImportedModel, Reference | None]:
    """Check an export's options, and load its source as it would. Also return the reference for the whole model."""
    target = find_target(to)
    source = find_source(origin)
    options = given.select(ExportOptions)
    check_route(source, target, given)
    check_search_options(target, options)
    target.validate(given.select(target.options))
    job = replace(job, constraints=_constraints(target, options))
    imported = source.load(origin, given.select(source.options, named_task=named_task(given)), job)
    return imported, next((each for each in imported.references if each.part == WHOLE_MODEL), None)


def _constraints(target: Target[Any], options: ExportOptions) -> Constraints:
    return Constraints(
        target=target.name,
        default_precision=target.precisions[0],
        static_shapes=target.static_shapes,
        reduced_precision=target.is_quantized_later or has_reduced_precision(target, options),
        may_quantize=may_quantize(options),
        lacking_operators=target.lacking_operators,
        is_export=True,
    )


def _passes(export: _Export, job: Job) -> Iterator[Pass]:
    yield from export.imported.passes
    yield from export.target.passes(export.target_options, job)


def _rewrite_build_verify(export: _Export, calibration: Sequence[Sample], job: Job, folder: Path) -> _Outcome:
    imported = export.imported
    truth = _ground_truth(imported, export.acceptance, job.for_user_data())
    of_the_import = verify_import(imported, export.acceptance, job) if job.verifies else None
    if of_the_import and of_the_import.verdict == "failed":
        return _Outcome(of_the_import)
    log.info("Rewriting")
    note_source_names(imported.model)
    original = imported.model.clone() if job.verifies else None
    for rewrite in _passes(export, job):
        if change := rewrite.run(imported.model, job):
            job.record(rewrite.name, change)

    if needs_search(export.target, export.target_options):
        outcome, verifier = _search(export, original, truth, calibration, job, folder)
    else:
        outcome, verifier = _build(export, original, truth, job, folder)
    verification = outcome.verification
    if outcome.artifacts and verification.verdict != "failed":
        if truth and not verification.accuracy:
            job.warn("The accuracy was not measured, because the whole model does not run here.")
        if export.given.select(ExportOptions).save_samples:
            outcome.stored_samples = save_samples(verifier.expected, outcome.artifacts, folder, export.acceptance, job)
    outcome.logs = list(verifier.logs)

    if verification.verdict == "unchecked":
        verification.reason = (imported.unchecked or verification.reason) if job.verifies else _NOT_ASKED
    elif verification.verdict == "failed" and original and _has_a_cause_to_find(verification):

        def explain(model: Model, sample: Sample) -> str | None:
            return export.target.explain_difference(model, export.target_options, job.unrecorded(), sample)

        blame(verification, original, _passes(export, job), verifier, explain, job)
    if of_the_import:
        verification.include(of_the_import)
    verification.doubt(job.doubts)
    return outcome


def _build(
    export: _Export, original: Model | None, truth: GroundTruth | None, job: Job, folder: Path
) -> tuple[_Outcome, Verifier]:
    """Build in the target's default precision. `original` is the model before the passes, or None with --no-verify."""
    imported = export.imported
    verifier = Verifier(imported.references if original else [], export.acceptance, job, imported.task, truth)
    correct_output_shapes(imported.model, verifier.before_a_build(), job)
    log.info("Writing the files for %s", export.target.name)
    artifacts = export.target.compile(imported.model, export.target_options, job, folder)
    artifacts = streamed_artifacts(artifacts, imported.model.stream)
    verification = VerificationResult(verdict="unchecked")
    if original:
        verification = verifier.verify(artifacts.candidates, artifacts.main_file)
        add_coverage(verification, GraphPair(original, lambda: imported.model), verifier, artifacts.candidates, job)
    return _Outcome(verification, artifacts, list(verifier.results), artifacts.precision), verifier


def _search(
    export: _Export,
    original: Model | None,
    truth: GroundTruth | None,
    calibration: Sequence[Sample],
    job: Job,
    folder: Path,
) -> tuple[_Outcome, Verifier]:
    """Build with the target's quantisation schemes, and keep the best."""
    imported = export.imported
    kept, verifier = search(
        imported, export.target, export.target_options, export.acceptance, truth, calibration, job, folder
    )
    if original and kept.artifacts:  # The kept files have moved, so their candidates no longer run.
        add_coverage(
            kept.verification, GraphPair.of_export(original, kept.artifacts, folder, imported.model), verifier, [], job
        )
    return _Outcome(kept.verification, kept.artifacts, list(verifier.results), kept.scheme.precision), verifier


def _ground_truth(imported: ImportedModel, acceptance: Acceptance, job: Job) -> GroundTruth | None:
    """Read the labels, if there are any. That comes before any build, so that a slip in them costs no time."""
    if labels_of(job.data) is None or not job.verifies:
        return None
    whole = next(reference for reference in imported.references if reference.part in END_TO_END)
    task = find_task(imported.task.name).for_interface(whole.interface)
    samples = whole.samples()
    labels = labels_to_score(task, samples, job, required=acceptance.needs_labels)
    if labels is None:
        return None
    require_normalization(samples[0], whole.interface, "measure the accuracy")
    return read_ground_truth(labels, imported.task, whole.interface, samples, job)


def _has_a_cause_to_find(verification: VerificationResult) -> bool:
    """Whether to look for the step that failed the export: not if nothing was built, or only accuracy was lost."""
    lost_accuracy = verification.accuracy is not None and all(
        check.verdict != "failed" for check in verification.checks
    )
    return bool(verification.checks) and not lost_accuracy


def add_previous_accuracy(manifest: Manifest, folder: Path) -> None:
    """Note the accuracy of the bundle that is in `folder` now, if it was scored on the same samples."""
    with suppress(OnnxportError, OSError):
        previous = read_manifest(folder)
        now, before = manifest.accuracy, previous.accuracy
        has_same_data = previous.source.data == manifest.source.data
        if now and before and has_same_data and (now.metric, now.samples) == (before.metric, before.samples):
            now.previous = before.bundle


def _keys_of(details: BaseModel | None) -> dict[str, Any]:
    return details.model_dump(mode="json") if details else {}


def _manifest(source_name: str, export: _Export, outcome: _Outcome, job: Job) -> Manifest:
    imported = export.imported
    artifacts = outcome.artifacts
    source = SourceRecord(
        kind=export.source.name,
        name=source_name,
        samples=record_files(job.sample_files),
        labels=record_labels(job.data, job.sample_files),
        classes=record_classes(export.given.given().get("classes"), job.data),
        **_keys_of(imported.details),
    )
    target = TargetRecord(
        name=export.target.name,
        precision=outcome.precision or export.target.precisions[0],
        file=artifacts.main_file if artifacts else None,
        **_keys_of(artifacts.details if artifacts else None),
    )
    versions = {name: version(name) for name in _LIBRARIES} | imported.versions
    advice = list(imported.task.advice)
    if artifacts:
        of_the_files = stored_form(artifacts.program, artifacts.main_file) | {"cost": artifacts.cost}
        versions |= artifacts.versions
        advice = artifacts.advice + advice
    else:
        of_the_files = dict(imported.model.interface())
    return Manifest(
        **dict(outcome.verification) | {"warnings": job.warnings},
        **of_the_files,
        task=imported.task.name,
        task_assumed=imported.task.assumed,
        source=source,
        target=target,
        options=export.given.recorded(),
        versions=versions,
        advice=advice,
        steps=job.changes,
        board_doubts=[doubt for doubt in outcome.verification.doubts if doubt in job.board_doubts],
    )


def _publish(
    manifest: Manifest, outcome: _Outcome, job: Job, destination: Destination, private: Destination | None
) -> None:
    if manifest.source.data is None:
        publish_whole(manifest, outcome.results, destination)
        return
    # Only what is known to be a model stays. Logs, calibration arrays and a vendor's demo inputs go.
    models = list(manifest.companions)
    if outcome.artifacts:
        models += outcome.artifacts.device_files
    public = {*device_files(manifest), *models, *(f"{name}.data" for name in models), *outcome.stored_samples}
    publish_apart(manifest, outcome.results, job.private, public, destination, private)


def _publish_failure(manifest: Manifest, outcome: _Outcome, job: Job, bundle: Destination, out: Path) -> Exported:
    """Publish the report and the logs, but no model: a wrong file that looks right does the most harm."""
    texts = {path.name: plain_log(path) for path in (*bundle.staging.glob("*.log"), *outcome.logs)}

    def publish(destination: Destination, private: Destination | None) -> None:
        for name, text in texts.items():
            (destination.staging / name).write_text(text, encoding="utf-8")
        manifest.files = record_files(destination.staging / name for name in texts)
        _publish(manifest, outcome, job, destination, private)

    return publish_failure(manifest, bundle, out, publish)
