"""An export: load, rewrite, build, verify, publish."""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onnxport.bundles import device_files
from onnxport.core.job import Job, Pass
from onnxport.core.manifest import Exported, Manifest, Operators, SourceRecord, TargetRecord, VerificationResult
from onnxport.core.options import Options, Precision
from onnxport.core.private import data_record
from onnxport.core.progress import log
from onnxport.core.running import END_TO_END, SampleResult
from onnxport.core.source import ImportedModel, Source
from onnxport.core.target import Artifacts, Target
from onnxport.data.tensor import require_normalization
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.bundle import private_folder
from onnxport.formats.files import record_files
from onnxport.formats.publish import Destination, claim, discard_failure, refuse_overlap
from onnxport.publishing import claim_private, publish_apart, publish_whole, remove_private
from onnxport.quantization import Calibration, check_budget_options, needs_search, read_calibration, search
from onnxport.routes import check_route, find_source, find_target, name_of
from onnxport.runners.worker import plain_log
from onnxport.tasks import find_task
from onnxport.tasks.choice import adopt_budget
from onnxport.tasks.data_sets import labels_to_score
from onnxport.tasks.labels import labels_of, record_classes, record_labels
from onnxport.verification.accuracy import GroundTruth, read_ground_truth
from onnxport.verification.blame import blame
from onnxport.verification.checks import Verifier, verify_import
from onnxport.verification.coverage import Pair, add_coverage
from onnxport.verification.declared import correct_output_shapes
from onnxport.verification.saving import save_samples

_LIBRARIES = ("onnxport", "onnx", "onnx-ir", "onnxruntime", "numpy")
_NOT_ASKED = "The files were not compared with the source (--no-verify)."


@dataclass
class _Outcome:
    artifacts: Artifacts
    evidence: VerificationResult
    results: Sequence[SampleResult] = ()
    precision: Precision | None = None
    """Where it is not the target's own."""
    logs: list[Path] = field(default_factory=list)
    stored_samples: set[str] = field(default_factory=set)
    """The files that --save-samples wrote."""


def run_export(origin: Any, to: str, out: Path, options: Options) -> Exported:
    target, source = find_target(to), find_source(origin)
    check_route(source, target, options)
    check_budget_options(target, options)
    refuse_overlap(out, [origin] if isinstance(origin, Path) else [])
    has_user_data = bool(options.samples or options.calibration or options.labels)
    with claim(out) as destination, claim_private(destination) if has_user_data else nullcontext() as private:
        job = Job(target.name, options, destination.scratch, target.static_shapes, target.precisions[0])
        job.reduced_precision = bool(options.recipe) or (options.precision or job.precision) != "fp32"
        job.lacking_operators = target.lacking_operators
        with job.resources:
            target.check_options(job)
            log.info("Loading %s", name_of(origin))
            imported = source.load(origin, job)
            adopt_budget(job, imported.task)
            refuse_overlap(out, imported.files)
            hashing = job.resources.enter_context(ThreadPoolExecutor(1)).submit(record_files, imported.files)
            operators = imported.model.operators()
            calibration = read_calibration(imported, target, job)
            try:
                outcome = _rewrite_build_verify(imported, target, calibration, job, destination.staging)
            except RunError as error:
                failed = VerificationResult(verdict="failed", reason=f"{error.message} {error.hint}".strip())
                outcome = _Outcome(
                    Artifacts("", imported.model.interface(), []), failed, logs=[*filter(None, [error.log])]
                )
            log.info("Publishing")
            manifest = _manifest(origin, source, target, imported, outcome, job)
            if manifest.verdict != "failed":
                for path in imported.processing_files:
                    shutil.copyfile(path, destination.staging / path.name)
                manifest.files = record_files(sorted(destination.staging.iterdir()))
                manifest.target.size = sum(manifest.files[name].size for name in {*outcome.artifacts.model_files})
            manifest.source.files = hashing.result()
            manifest.source.calibration = record_files(calibration.files)
            if has_user_data:
                manifest.source.data = data_record(manifest.source, manifest.options)
            manifest.operators = Operators(before=operators, after=imported.model.operators())
        if manifest.verdict == "failed":
            return _publish_failure(manifest, outcome, job, destination, out)
        _publish(manifest, outcome, job, destination, private)
        discard_failure(destination.failed)
        remove_private(destination.failed)
        private_path = _beside(out, private_folder(out)) if private else None
        return Exported(**dict(manifest), path=out, private_path=private_path)


def _rewrite_build_verify(
    imported: ImportedModel, target: Target, calibration: Calibration, job: Job, folder: Path
) -> _Outcome:
    def passes() -> Iterator[Pass]:
        yield from imported.passes
        yield from target.passes(job)

    truth = _ground_truth(imported, job.for_user_data())
    grounds = verify_import(imported, job) if job.options.verify else None
    if grounds and grounds.verdict == "failed":
        return _Outcome(Artifacts("", imported.model.interface(), []), grounds)
    log.info("Rewriting")
    original = imported.model.clone() if job.options.verify else None
    for rewrite in passes():
        if change := rewrite.run(imported.model, job):
            job.record(rewrite.name, change)

    if needs_search(target, job.options):
        kept, verifier = search(imported, target, truth, calibration.samples, job, folder)
        artifacts = kept.artifacts or Artifacts("", imported.model.interface(), [])
        outcome = _Outcome(artifacts, kept.evidence, kept.results, kept.scheme.precision)
        if original:  # The kept files have moved, so their candidates no longer run.
            add_coverage(
                outcome.evidence, Pair.of_export(original, artifacts, folder, imported.model), verifier, [], job
            )
    else:
        verifier = Verifier(imported.references if original else [], job, imported.task, truth)
        correct_output_shapes(imported.model, verifier.before_a_build(), job)
        log.info("Writing the files for %s", target.name)
        artifacts = target.build(imported.model, job, folder)
        evidence = (
            verifier.judge(artifacts.candidates, artifacts.main_file)
            if original
            else VerificationResult(verdict="unchecked")
        )
        if original:
            add_coverage(evidence, Pair(original, lambda: imported.model), verifier, artifacts.candidates, job)
        outcome = _Outcome(artifacts, evidence, list(verifier.results), artifacts.precision)
    if truth and not outcome.evidence.accuracy and outcome.evidence.verdict != "failed":
        job.warn("The accuracy was not measured, because the whole model does not run here.")

    if job.options.save_samples and outcome.evidence.verdict != "failed":
        outcome.stored_samples = save_samples(verifier.expected, artifacts, folder, job)
    outcome.logs = list(verifier.logs)
    if outcome.evidence.verdict == "unchecked" and not original:
        outcome.evidence.reason = _NOT_ASKED
    elif outcome.evidence.verdict == "failed" and original and _has_a_cause_to_find(outcome.evidence):
        blame(outcome.evidence, original, passes(), verifier, target, job)
    elif outcome.evidence.verdict == "unchecked" and imported.unchecked:
        outcome.evidence.reason = imported.unchecked
    if grounds:
        outcome.evidence.include(grounds)
    outcome.evidence.doubt(job.doubts)
    return outcome


def _ground_truth(imported: ImportedModel, job: Job) -> GroundTruth | None:
    """Read before anything is built, so that a slip in the labels costs no time."""
    if labels_of(job.options) is None or not job.options.verify:
        return None
    whole = next(reference for reference in imported.references if reference.part in END_TO_END)
    task, samples = find_task(imported.task.name).for_interface(whole.interface), whole.samples()
    labels = labels_to_score(task, samples, job, required=job.options.max_drop is not None)
    if labels is None:
        return None
    require_normalization(samples[0], whole.interface.inputs, "be scored")
    return read_ground_truth(labels, imported.task, whole.interface, samples, job)


def _has_a_cause_to_find(evidence: VerificationResult) -> bool:
    """Not where nothing was built, or where only the accuracy was lost."""
    lost_accuracy = evidence.accuracy is not None and all(check.verdict != "failed" for check in evidence.checks)
    return bool(evidence.checks) and not lost_accuracy


def _keys_of(details: BaseModel | None) -> dict[str, Any]:
    return details.model_dump(mode="json") if details else {}


def _manifest(
    origin: Any, source: Source, target: Target, imported: ImportedModel, outcome: _Outcome, job: Job
) -> Manifest:
    artifacts, precision = outcome.artifacts, outcome.precision or target.precisions[0]
    samples = record_files(job.sample_files)
    labels = record_labels(job.options, job.sample_files)
    classes = record_classes(job.options)
    return Manifest(
        **dict(outcome.evidence) | {"warnings": job.warnings},
        task=imported.task.name,
        task_assumed=imported.task.assumed,
        source=SourceRecord(
            kind=source.name,
            name=name_of(origin),
            samples=samples,
            labels=labels,
            classes=classes,
            **_keys_of(imported.details),
        ),
        target=TargetRecord(
            name=target.name, precision=precision, file=artifacts.main_file or None, **_keys_of(artifacts.details)
        ),
        options=job.options.recorded(),
        versions={name: version(name) for name in _LIBRARIES} | imported.versions | artifacts.versions,
        inputs=artifacts.interface.inputs,
        outputs=artifacts.interface.outputs,
        postprocess=artifacts.interface.postprocess,
        companions=artifacts.other_parts | artifacts.equivalents,
        stages=artifacts.stages,
        cost=artifacts.cost,
        advice=[*artifacts.advice, *imported.task.advice],
        steps=job.changes,
    )


def _publish(
    manifest: Manifest, outcome: _Outcome, job: Job, destination: Destination, private: Destination | None
) -> None:
    if manifest.source.data is None:
        return publish_whole(manifest, outcome.results, destination)
    # Only what is known to be a model stays. Logs, calibration arrays and a vendor's demo inputs go.
    models = [*outcome.artifacts.model_files, *manifest.companions]
    public = {*device_files(manifest), *models, *(f"{name}.data" for name in models), *outcome.stored_samples}
    return publish_apart(manifest, outcome.results, job.private, public, destination, private)


def _publish_failure(manifest: Manifest, outcome: _Outcome, job: Job, bundle: Destination, out: Path) -> Exported:
    """The report and the logs, but no model: a wrong file that looks right does the most harm."""
    texts = {path.name: plain_log(path) for path in (*bundle.staging.glob("*.log"), *outcome.logs)}
    private_path = None
    try:
        with claim(bundle.failed) as destination, ExitStack() as stack:
            private = None
            if manifest.source.data:
                with suppress(OnnxportError):  # The report is still worth having, and says what it lacks.
                    private = stack.enter_context(claim_private(destination))
            for name, text in texts.items():
                (destination.staging / name).write_text(text, encoding="utf-8")
            manifest.files = record_files(destination.staging / name for name in texts)
            _publish(manifest, outcome, job, destination, private)
            private_path = _beside(out, private_folder(bundle.failed)) if private else None
    except (OnnxportError, OSError) as error:
        manifest.warnings.append(f"The report could not be written: {error}")
    return Exported(**dict(manifest), path=_beside(out, bundle.failed), private_path=private_path)


def _beside(out: Path, folder: Path) -> Path:
    """`folder`, spelt the way that the user spelt `out` if that leads to it."""
    short = out.parent / folder.name
    return short if short.resolve() == folder else folder
