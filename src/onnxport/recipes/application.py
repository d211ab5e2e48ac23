"""Builds an application: each stage as a bundle of its own, and then the verdict on the two together."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxport.bundles import exact_candidate, open_stage
from onnxport.core.gallery import measured_threshold
from onnxport.core.job import Job
from onnxport.core.manifest import (
    APPLICATION,
    Application,
    Exported,
    Manifest,
    SourceRecord,
    StageRecord,
    TargetRecord,
    VerificationResult,
    processing_digest,
    stored_form,
)
from onnxport.core.messages import agreement_text, log
from onnxport.core.private import DATA_OPTIONS, data_record
from onnxport.core.running import Sample, evenly
from onnxport.core.source import TaskChoice
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.bundle import MANIFEST, REPORT, private_folder, read_manifest
from onnxport.formats.files import paths_in, record_named
from onnxport.formats.publish import Destination, claim, discard_failure, refuse_overlap
from onnxport.options.general import DataOptions, ExportOptions
from onnxport.pipeline import add_previous_accuracy, load_reference, run_export
from onnxport.precision import Precision
from onnxport.processing.regions import CropBox
from onnxport.program.application import FINDER, STAGES, region_step
from onnxport.publishing import beside, claim_private, publish_apart, publish_failure, publish_whole, remove_private
from onnxport.recipes.photos import Photos, photo_files, read_photos, record_data, region_files
from onnxport.recipes.read import ApplicationExport, Export, located
from onnxport.routes import name_of
from onnxport.search.choice import agreement_for_drop
from onnxport.tasks import find_task
from onnxport.tasks.regions.application import ApplicationTask
from onnxport.tasks.regions.stages import Stage, join_stages
from onnxport.verification.application import ApplicationJudge, regions_of, remembering
from onnxport.verification.criteria import Acceptance

_MAX_CALIBRATION_REGIONS = 200
_MAX_TESTED_ALONE = 100
"""The pictures or regions on which a stage is compared with its own source. The final answer is tested on all."""
_NOT_ASKED = "The files were not compared with the sources (verify = false)."
_NO_SAMPLES = "Each stage was only compared alone, on generated inputs. Give samples to compare the final answer."


def build_application(application: ApplicationExport) -> Exported:
    """Build and judge an application. Its folder changes only if the verdict is not `failed`."""
    out, options = application.out, application.options.select(ExportOptions)
    refuse_overlap(out, [stage.source for stage in application.stages])
    has_user_data = bool(options.samples or options.calibration)
    with claim(out) as destination, claim_private(destination) if has_user_data else nullcontext() as private:
        job = Job(destination.scratch, application.options.select(DataOptions), verifies=options.verify)
        with job.resources:
            sources = [_source_of(stage, number, out, job) for number, stage in enumerate(application.stages, 1)]
            task = ApplicationTask.of(join_stages(*sources), *(source.task for source in sources))
            build = _Build(application, task, sources, read_photos(application, task, job), job)
            manifest = _manifest(build, build.run())
            if manifest.application and task.gives_embeddings and manifest.verdict != "failed":
                manifest.application.match_threshold = threshold = measured_threshold(manifest)
                manifest.warnings += _remarks_on_matching(manifest, threshold)
            record_data(manifest.source, application, job.sample_files, build.photos.calibration_files)
            if has_user_data:
                manifest.source.data = data_record(manifest.source, manifest.options)
                add_previous_accuracy(manifest, destination.folder)
        if manifest.verdict == "failed":
            return _publish_failure(manifest, build, destination)
        for name, stage in zip(STAGES, build.exported, strict=True):
            shutil.move(stage.path, destination.staging / name)
            if private and stage.private_path:
                shutil.move(stage.private_path, private.staging / name)
        _publish(manifest, job, destination, private)
        discard_failure(destination.failed)
        remove_private(destination.failed)
        return Exported(**dict(manifest), path=out, private_path=beside(out, private_folder(out)) if private else None)


def _remarks_on_matching(manifest: Manifest, threshold: float | None) -> list[str]:
    remarks = []
    if isinstance(region_step(manifest.program), CropBox):
        remarks.append(
            "Stage 1 gives no five landmarks, so regions are cropped and not aligned. "
            "A face model then tells people apart much less well."
        )
    if threshold is None:
        remarks.append(
            "No threshold for a gallery was measured. That takes 60 or more labelled pictures of 10 or more "
            "identities. Or give your own, with `run --match-threshold` and in C."
        )
    return remarks


def _source_of(stage: Export, number: int, out: Path, job: Job) -> Stage:
    """Load a stage's source. Its warnings are dropped, since the stage's own export repeats them."""
    data = job.data if number == 1 else DataOptions.model_construct()
    own = Job(job.scratch / f"source{number}", data, resources=job.resources)
    own.scratch.mkdir()
    with located(f"Stage {number}"):
        imported, reference = load_reference(stage.source, stage.to, stage.options, own)
        refuse_overlap(out, imported.files)
        if imported.task.assumed:
            raise OnnxportError(
                f"The task of {name_of(stage.source)} could only be guessed.",
                f'Name it in the stage, such as task = "{"detection" if number == 1 else imported.task.name}".',
            )
        if reference is None or reference.runner is None:
            raise OnnxportError(f"{name_of(stage.source)} cannot run here as one model.", imported.unchecked)
    interface = reference.interface
    return Stage(find_task(imported.task.name).for_interface(interface), interface, reference.runner)


@dataclass
class _Build:
    """Exports the stages in turn into the job's scratch folder, and keeps what it has learnt on the way."""

    application: ApplicationExport
    task: ApplicationTask
    sources: Sequence[Stage]
    photos: Photos
    job: Job
    exported: list[Exported] = field(default_factory=list)
    alone: dict[str, float] = field(default_factory=dict)
    lost_by: str | None = None

    def run(self) -> VerificationResult:
        verification = self._export_and_judge()
        if verification.verdict != "unchecked":
            for number, stage in enumerate(self.exported, 1):
                if stage.verdict != "passed" and not stage.doubts and not _lacks_only_samples(stage):
                    verification.take_worse_verdict(self._verdict_of(stage, number))
        verification.doubt(self.job.doubts)
        return verification

    def _export_and_judge(self) -> VerificationResult:
        photos, pictures = self.photos, self.job.scratch / "pictures"
        first, last = self.application.stages
        calibration = photo_files(photos.calibration, pictures / "calibration") if first.is_calibrated else []
        if failure := self._export(calibration, photo_files(evenly(photos.test, _MAX_TESTED_ALONE), pictures / "test")):
            return failure
        try:
            finder = remembering(self._built(0), self.job) if photos.test or last.is_calibrated else None
            calibration, test = [], []
            if finder and last.is_calibrated:
                calibration = self._regions(finder, photos.calibration, "calibrate", _MAX_CALIBRATION_REGIONS)
            if finder and photos.test:
                test = self._regions(finder, photos.test, "test", _MAX_TESTED_ALONE)
            if failure := self._export(calibration, test):
                return failure
            if not self.job.verifies:
                return VerificationResult(verdict="unchecked", reason=_NOT_ASKED)
            if finder is None or not photos.test:
                return VerificationResult(verdict="inconclusive", reason=_NO_SAMPLES)
            return self._judge([finder, self._built(1)])
        except RunError as error:
            return VerificationResult(verdict="failed", reason=f"{error.message} {error.hint}".strip())

    @property
    def precision(self) -> Precision:
        """The coarsest number format among the stages."""
        return Precision.coarsest(stage.target.precision for stage in self.exported)

    def _export(self, calibration: list[Path], test: list[Path]) -> VerificationResult | None:
        """Export the next stage. Return the verdict of the application if that has failed."""
        at = len(self.exported)
        stage, job = self.application.stages[at], self.job
        log.info("Stage %d: %s", at + 1, name_of(stage.source))
        changes = {"samples": test, "calibration": calibration} | self._threshold_of(at)
        with located(f"Stage {at + 1}"):
            options = stage.options.model_copy(update=changes)
            result = run_export(stage.source, stage.to, job.scratch / STAGES[at], options)
        self.exported.append(result)
        public = _public_manifest(result)
        for warning in result.warnings:
            (job if warning in public.warnings else job.for_user_data()).warn(f"Stage {at + 1}: {warning}")
        for doubt in result.doubts:
            own_job = job if doubt in public.doubts else job.for_user_data()
            note = own_job.doubt_on_board if doubt in result.board_doubts else own_job.doubt
            note(f"Stage {at + 1}: {doubt}")
        if result.verdict != "failed":
            return None
        self.lost_by = STAGES[at]
        return self._verdict_of(result, at + 1)

    def _threshold_of(self, at: int) -> dict[str, Any]:
        """Return a threshold for a stage that has none, so that it is no stricter than the application's limit."""
        stage, asked = self.application.stages[at], self.application.options.select(ExportOptions)
        if not self.job.verifies or not stage.has_reduced_precision or "min_agreement" in stage.options.given():
            return {}
        if asked.min_agreement and at == len(STAGES) - 1:
            return {"min_agreement": asked.min_agreement}
        default = self.sources[at].task.measure.default_threshold
        if asked.max_drop is not None and (enough := agreement_for_drop(default, asked.max_drop)) < default:
            return {"min_agreement": round(enough, 4)}
        return {}

    def _verdict_of(self, stage: Exported, number: int) -> VerificationResult:
        reason = stage.reason or ""
        if reason != _public_manifest(stage).reason:
            self.job.private.sentences.add(reason)
        where = f"Stage {number} ({stage.source.name})"
        return VerificationResult(verdict=stage.verdict, reason=f"{where}, compared alone: {reason}")

    def _built(self, at: int) -> Stage:
        quiet = replace(self.job, warnings=[], doubts=[])
        return open_stage(self.exported[at].path, exact_candidate, quiet)[0]

    def _regions(self, finder: Stage, samples: Sequence[Sample], role: str, most: int) -> list[Path]:
        """Write the regions that the first stage's build finds in the samples. `role` is what they are for."""
        folder = self.job.scratch / "regions" / role
        files = region_files(samples, regions_of(finder, samples), region_step(self.task.program), folder, most)
        if not files and self.application.stages[1].is_calibrated:
            raise OnnxportError(
                f"Stage 1 finds no region in the {len(samples):,} samples that would {role} stage 2.",
                "Give whole pictures like those of your camera, and check the detector's options.",
            )
        return files

    def _judge(self, builds: Sequence[Stage]) -> VerificationResult:
        acceptance = Acceptance.of(self.application.options, TaskChoice(self.task.name))
        # A stage that only met a threshold has not shown that it differs by rounding alone.
        if any(each.min_agreement for stage in self.exported for check in stage.checks for each in check.outputs):
            acceptance = replace(acceptance, fp16_has_threshold=True)
        judge = ApplicationJudge(self.task, self.sources, self.photos.test, acceptance, self.photos.truth, self.job)
        verification, self.alone = judge.judge(builds, self.precision)
        if len(self.alone) == len(STAGES):
            self.lost_by = min(self.alone, key=self.alone.__getitem__)
            at = STAGES.index(self.lost_by)
            figures = " and ".join(f"{agreement_text(self.alone[name])} with {name}" for name in STAGES)
            verification.reason = (
                f"{verification.reason}\n  Stage {at + 1} ({self.exported[at].source.name}) loses the most: if only "
                f"one stage is converted, the agreement is {figures}."
            )
            if verification.verdict == "failed":
                verification.reason += " Give that stage a higher precision."
        return verification


def _public_manifest(stage: Exported) -> Manifest:
    """Return what a stage's bundle says. It holds nothing private."""
    with suppress(OSError):
        return read_manifest(stage.path)
    return stage.model_copy(update={"warnings": [], "doubts": [], "reason": None})  # Its report was not written.


def _lacks_only_samples(stage: Manifest) -> bool:
    """Whether a stage is `inconclusive` only by an interval. That of the final answer then decides."""
    checks = [check for check in stage.checks if check.decisive and check.verdict != "passed"]
    outputs = [output for check in checks for output in check.outputs if output.verdict != "passed"]
    is_explained = any(stage.reason == check.reason for check in checks) and all(check.outputs for check in checks)
    return stage.verdict == "inconclusive" and is_explained and all(output.too_few_samples for output in outputs)


def _manifest(build: _Build, verification: VerificationResult) -> Manifest:
    application, program = build.application, build.task.program
    stages = dict(zip(STAGES, build.exported, strict=False))
    records = [
        StageRecord(
            folder=name,
            source=stage.source.name,
            task=source.task.name,
            target=stage.target.name,
            chip=asked.chip,
            precision=stage.target.precision,
            file=stage.target.file,
            size=stage.target.size,
            options={key: value for key, value in asked.options.recorded().items() if key not in DATA_OPTIONS},
            verdict=stage.verdict,
            runs_for_each="frame" if name == FINDER else "region",
            cost=stage.cost,
            agreement_alone=build.alone.get(name),
        )
        for (name, stage), asked, source in zip(stages.items(), application.stages, build.sources, strict=False)
    ]
    target = TargetRecord(name=APPLICATION, precision=build.precision, file=FINDER)
    digest = None
    if verification.verdict != "failed":
        files = {
            f"{name}/{file}": stage.files[file] for name, stage in stages.items() for file in stage.target.device_files
        }
        target.device_files, target.size = list(files), sum(record.size for record in files.values())
        steps = [each.model_dump(mode="json") for each in (program, *(stage.program for stage in stages.values()))]
        digest = hashlib.sha256(json.dumps([[each.sha256 for each in files.values()], steps]).encode()).hexdigest()
    return Manifest(
        **dict(verification) | {"warnings": build.job.warnings},
        **stored_form(program, FINDER),
        processing_sha256=processing_digest(program, [stage.processing_sha256 for stage in stages.values()]),
        task=build.task.name,
        source=SourceRecord(kind=APPLICATION, name=" + ".join(name_of(stage.source) for stage in application.stages)),
        target=target,
        application=Application(
            stages=records,
            calibration_samples=[sample.name for sample in build.photos.calibration],
            lost_by=build.lost_by,
            build=digest,
        ),
        options=application.options.recorded(),
        versions={name: version for stage in stages.values() for name, version in stage.versions.items()},
        steps=[],
        board_doubts=[doubt for doubt in verification.doubts if doubt in build.job.board_doubts],
    )


def _publish(manifest: Manifest, job: Job, bundle: Destination, private: Destination | None) -> None:
    """Publish the staged folders. Each stage has already put its private files apart."""
    manifest.files = record_named(bundle.staging, paths_in(bundle.staging))
    if manifest.source.data is None:
        publish_whole(manifest, (), bundle)
    else:
        publish_apart(manifest, (), job.private, list(manifest.files), bundle, private)


def _publish_failure(manifest: Manifest, build: _Build, bundle: Destination) -> Exported:
    """Publish the reports and the logs of the application and of its stages, but no model."""

    def publish(destination: Destination, private: Destination | None) -> None:
        for name, stage in zip(STAGES, build.exported, strict=False):
            _copy_reports(stage, stage.path, destination.staging / name)
            if private and stage.private_path:
                _copy_reports(stage, stage.private_path, private.staging / name)
        _publish(manifest, build.job, destination, private)

    return publish_failure(manifest, bundle, build.application.out, publish)


def _copy_reports(stage: Exported, source: Path, folder: Path) -> None:
    """A stage that has not failed leaves its manifest out, which would list a model."""
    folder.mkdir()
    for path in source.iterdir():
        if path.name == REPORT or path.suffix == ".log" or (path.name == MANIFEST and stage.verdict == "failed"):
            shutil.copyfile(path, folder / path.name)
