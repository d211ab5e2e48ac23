"""What the board's networks are held against: stored answers, or for other samples the bundle on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from onnxport.bundles import fallback_runner
from onnxport.core.job import Job
from onnxport.core.manifest import WHOLE_MODEL, Manifest, VerificationResult
from onnxport.core.messages import counted, log
from onnxport.core.model import Model
from onnxport.core.private import whole_file
from onnxport.core.running import Candidate, Reference, Runner, Sample, evenly
from onnxport.core.source import TaskChoice
from onnxport.data.kinds import reader_for
from onnxport.data.points import grid_step
from onnxport.data.reader import require_within_bounds
from onnxport.data.tensor import require_normalization
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import StoredSet, read_private
from onnxport.formats.files import record_file
from onnxport.formats.onnx import read_onnx
from onnxport.inference.evaluation import calibration_hashes
from onnxport.options.commands import BoardOptions
from onnxport.options.general import ExportOptions
from onnxport.passes.graph import fixed_outputs
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.processing.points import Pillarize
from onnxport.processing.regions import PICTURE, RegionStep
from onnxport.program.application import region_step
from onnxport.program.statements import feed_for
from onnxport.routes import find_target
from onnxport.tasks.choice import adopt_class_names, labels_to_score, task_of_bundle
from onnxport.tasks.regions.application import ApplicationTask, task_for
from onnxport.tasks.regions.stages import Stage
from onnxport.verification.accuracy import GroundTruth, read_ground_truth
from onnxport.verification.application import ApplicationJudge, regions_of, remembering
from onnxport.verification.checks import Verifier
from onnxport.verification.criteria import Acceptance
from onnxport.verification.device import acceptance_of, diagnose, named_precision, stored_for_a_device
from onnxport.verification.device.mistakes import MAX_SAMPLES
from onnxport.verification.device.stored import StoredSamples, read_stored
from onnxport.verification.ranked.pool import StoredRankings

_MAX_TESTED_ALONE = 100
"""The pictures or regions on which each stage of an application is compared by itself."""
_HERE = "on this machine"


@dataclass
class ModelCheck:
    """One bundle, or one stage of an application, with the answers that the board must give."""

    folder: Path
    manifest: Manifest
    local: Candidate
    precision: Precision
    verifier: Verifier
    stored: StoredSamples | None
    job: Job

    @classmethod
    def of(
        cls,
        folder: Path,
        manifest: Manifest,
        options: BoardOptions,
        job: Job,
        samples: list[Sample] | None = None,
        truth: GroundTruth | None = None,
    ) -> Self:
        """Without `samples`, it takes the stored ones. The reference runs now."""
        local = fallback_runner(folder, manifest, job)
        acceptance = acceptance_of(manifest, options)
        stored = None
        if samples is None:
            stored, reference = stored_for_a_device(folder, read_stored(folder, manifest), local, acceptance, job)
        else:
            runner = replace(local.runner, runtime=f"{local.file} {_HERE}, in {local.runner.runtime}")
            graph = _graph_of(folder, manifest, local)
            reference = Reference(lambda: samples, runner, local.part, local.interface, graph=graph, is_bundle=True)
            if graph:
                reference = replace(reference, fixed_outputs=fixed_outputs(graph.onnx.graph))
        if truth:
            asked = ExportOptions.parse({key: manifest.options.get(key) for key in ("max_drop", "min_accuracy")})
            acceptance = replace(acceptance, max_drop=asked.max_drop, min_accuracy=asked.min_accuracy)
        # The export has judged the preparation. Only labels can show more.
        acceptance = replace(acceptance, has_normalization=True)
        verifier = Verifier([reference], acceptance, job, task_of_bundle(manifest, local.interface), truth)
        _ = verifier.expected
        own = Precision.INT8 if find_target(manifest.target.name).is_quantized_later else manifest.target.precision
        return cls(folder, manifest, local, named_precision(options) or own, verifier, stored, job)

    @property
    def samples(self) -> list[Sample]:
        return self.verifier.expected[0].samples

    def judge(self, board: Runner) -> VerificationResult:
        file = str(self.manifest.target.file)
        candidate = Candidate(file, board, self.precision, self.local.part, self.local.interface)
        return self.verifier.verify([candidate], file)

    def diagnose(self, board: Runner) -> tuple[list[str], str]:
        """Return the usual mistakes that explain the board's outputs, and the finding in words."""
        if self.local.part != WHOLE_MODEL:
            return [], ""
        stored = self.stored or self._as_stored()
        with board.open() as run:
            outputs = [run(sample.values) for sample in stored.samples[:MAX_SAMPLES]]
        returned: list[Tensors] = [{key: each[key] for key in stored.expected[0]} for each in outputs]
        tolerances = self.verifier.acceptance.tolerances(self.precision)
        return diagnose(self.folder, self.manifest, stored, returned, tolerances, self.job)

    def _as_stored(self) -> StoredSamples:
        """Return the first samples as --save-samples would have stored them."""
        interface, answers = self.manifest.program.interface, self.verifier.expected[0]
        samples = answers.samples[:MAX_SAMPLES]
        keys = [port.key for port in interface.outputs]
        names = [sample.name for sample in samples]
        index = StoredSet(subject=WHOLE_MODEL, samples=names, inputs=[], outputs=keys, tasks={}, fixed_outputs=[])
        if isinstance(grid_step(interface.inputs), Pillarize):
            index.originals = [port.key for port in interface.inputs]
        fed = [feed_for(interface.inputs, sample.values) for sample in samples]
        expected: list[Tensors] = [{key: each[key] for key in keys} for each in answers.outputs[: len(samples)]]
        return StoredSamples(index, interface, fed, samples, expected, StoredRankings([], [], {}))

    def as_stage(self, runner: Runner) -> Stage:
        return Stage(task_for(self.manifest, self.local.interface), self.local.interface, runner)


def _graph_of(folder: Path, manifest: Manifest, local: Candidate) -> Model | None:
    """Return the graph of a bundle that is one ONNX file. It tells ties and rounding from errors."""
    is_one_graph = local.part == WHOLE_MODEL and not manifest.stages and not manifest.control_flow
    if not is_one_graph or local.is_compiled or not local.file.endswith(".onnx"):
        return None
    return Model.of(read_onnx(folder / local.file).model, local.interface.inputs, local.interface.outputs)


def read_samples(folder: Path, manifest: Manifest, job: Job) -> tuple[list[Sample], GroundTruth | None]:
    """Read --samples, without those that shaped the build, and their labels."""
    interface = manifest.program.interface if manifest.application else fallback_runner(folder, manifest, job).interface
    reader = reader_for(interface.inputs, job)
    samples = _not_fitted_on(reader.given() if manifest.application else reader.samples(), folder, manifest, job)
    for sample in samples if any(port.bounds for port in interface.inputs) else []:
        require_within_bounds(sample, interface.inputs)
    task = task_for(manifest, interface)
    labels = labels_to_score(task, samples, job, required=False)
    if labels is None:
        return samples, None
    require_normalization(samples[0], interface, "measure the accuracy")
    if not manifest.application:
        adopt_class_names(task, interface, interface.outputs, job)
    real = [sample for sample in samples if not sample.generated]
    return samples, read_ground_truth(labels, task_of_bundle(manifest, interface), interface, real, job, task)


def _not_fitted_on(samples: list[Sample], folder: Path, manifest: Manifest, job: Job) -> list[Sample]:
    record = read_private(folder, manifest) or manifest
    if record is manifest and manifest.source.data and manifest.target.precision.is_quantized:
        job.warn(
            "The bundle's private folder is missing, so any of --samples that calibrated it could not be left out."
        )
    chose = map(whole_file, record.budget.choice_samples if record.budget else [])
    known = record.source.samples
    fitted = calibration_hashes(record) | {known[name].sha256 for name in chose if name in known}
    files = {sample.file for sample in samples if sample.file} if fitted else set()
    seen = {file for file in files if record_file(file).sha256 in fitted}
    kept = [sample for sample in samples if sample.file not in seen]
    if seen and all(sample.generated for sample in kept):
        raise OnnxportError("Every one of --samples calibrated or chose this build.", "Give other samples.")
    if seen:
        job.warn(f"Left out: {counted(len(seen), 'file')} of --samples, which calibrated or chose this build.")
    return kept


@dataclass
class ApplicationCheck:
    """An application on whole pictures: each stage by itself, and then the final answer."""

    stages: list[ModelCheck]
    final: ApplicationJudge

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, parts: dict[str, Manifest], options: BoardOptions, job: Job) -> Self:
        """`parts` has the manifest of each stage, by its folder."""
        samples, truth = read_samples(folder, manifest, job)
        task = task_for(manifest, manifest.program.interface)
        assert isinstance(task, ApplicationTask)
        (first_name, first), (last_name, last) = parts.items()
        # A threshold on the command line is for the final answer.
        of_a_stage = options.model_copy(update={"min_agreement": None})

        def check(name: str, part: Manifest, given: list[Sample]) -> ModelCheck:
            key = part.program.interface.inputs[0].key
            own = [replace(each, content=partial(_under, key, each)) for each in given]
            return ModelCheck.of(folder / name, part, of_a_stage, job, own)

        pictures = evenly(samples, _MAX_TESTED_ALONE)
        finding = check(first_name, first, pictures)
        finder = remembering(finding.as_stage(finding.local.runner), job)
        step = region_step(manifest.program)
        regions = [
            Sample(f"{sample.name}, region {number}", partial(_region, step, sample, row))
            for sample, rows in zip(pictures, regions_of(finder, pictures), strict=True)
            for number, row in enumerate(rows, 1)
        ]
        if not regions:
            raise OnnxportError(
                f"Stage 1 finds no region in {counted(len(pictures), 'sample')}, so stage 2 cannot be checked.",
                "Give whole pictures like those of your camera.",
            )
        reading = check(last_name, last, evenly(regions, _MAX_TESTED_ALONE))
        recorded = {key: manifest.options.get(key) for key in ("min_agreement", "max_drop", "min_accuracy")}
        recorded["min_agreement"] = options.min_agreement or recorded["min_agreement"]
        acceptance = Acceptance.of(ExportOptions.parse(recorded), TaskChoice(task.name))
        if truth is None:
            acceptance = replace(acceptance, max_drop=None, min_accuracy=None, by_accuracy=False)
        if any(each.verifier.acceptance.threshold_for(each.precision) for each in (finding, reading)):
            acceptance = replace(acceptance, fp16_has_threshold=True)
        here = [finder, reading.as_stage(reading.local.runner)]
        return cls([finding, reading], ApplicationJudge(task, here, samples, acceptance, truth, job))

    def judge(self, boards: Sequence[Runner]) -> VerificationResult:
        log.info("Comparing the final answer")
        builds = [stage.as_stage(board) for stage, board in zip(self.stages, boards, strict=True)]
        verification, _ = self.final.judge(builds, Precision.coarsest(stage.precision for stage in self.stages))
        for check in verification.checks:
            check.reference, check.against_bundle = f"the bundle {_HERE}, in {check.reference}", True
        return verification


def _under(key: str, sample: Sample) -> Tensors:
    return {key: sample.values[PICTURE]}


def _region(step: RegionStep, sample: Sample, row: Array) -> Tensors:
    return {PICTURE: step.cut(sample.values[PICTURE], row)}
