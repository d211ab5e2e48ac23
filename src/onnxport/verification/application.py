"""The verdict on an application's final answer: the chain of its builds against the chain of its sources."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from onnxport.core.job import Job
from onnxport.core.manifest import WHOLE_MODEL, Check, OutputMetrics, Verdict, VerificationResult, worst_verdict
from onnxport.core.messages import counted
from onnxport.core.records import Accuracy
from onnxport.core.running import Run, Runner, Sample
from onnxport.data.cache import TensorCache
from onnxport.errors import OnnxportError
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.processing.boxes import box_iou
from onnxport.processing.regions import PICTURE
from onnxport.program.application import ANSWERS, REGIONS, STAGES, is_joined, region_step
from onnxport.tasks.parts import Agreement, DecodedMeasure, Measure
from onnxport.tasks.regions.application import ApplicationTask
from onnxport.tasks.regions.results import box_areas
from onnxport.tasks.regions.stages import Stage, application_runner
from onnxport.verification.accuracy import USUAL_DROP, Grades, GroundTruth, compare_accuracy, with_cached_outputs
from onnxport.verification.agreement import Threshold, derived_samples, estimate_agreement
from onnxport.verification.criteria import Acceptance, Criterion, Tolerances
from onnxport.verification.preparation import better_preparation, near_chance_warning

_SAME_REGION = 0.5
"""The IoU from which the upright boxes around two regions count as one."""
_MIN_REGIONS = 3
_SHARED_REGIONS = "share of the regions that both find"


@dataclass(frozen=True)
class _Answers:
    """What one chain gives for each sample."""

    runtime: str
    outputs: list[Tensors]
    grades: Grades


@dataclass(frozen=True)
class ApplicationJudge:
    """Compares chains of stages on `samples`, which must have had no part in any build."""

    task: ApplicationTask
    sources: Sequence[Stage]
    samples: Sequence[Sample]
    acceptance: Acceptance
    truth: GroundTruth | None
    job: Job

    def judge(self, builds: Sequence[Stage], precision: Precision) -> tuple[VerificationResult, dict[str, float]]:
        """Return the verdict on the builds. `precision` is the coarsest of their number formats.

        After a loss, also return for each stage the agreement of the final answer if only that stage is built.
        """
        source = self._run("the sources", self.sources, self.truth)
        build = self._run("the builds", builds, self.truth)
        check = self._check(source, build, precision)
        verdicts: list[tuple[Verdict, str]] = [(check.verdict, check.reason or "")]
        accuracy = None
        if self.truth:
            sides = (source.runtime, source.grades), (build.runtime, build.grades)
            accuracy, by_labels = compare_accuracy(self.truth, *sides, self.acceptance, precision)
            verdicts += by_labels
            self._check_preparation(self.truth, source)
        verdict = worst_verdict(each for each, _ in verdicts)
        reason = next(reason for each, reason in verdicts if each == verdict) or None
        alone = {}
        if verdict != "passed" and self._has_lost(check, accuracy):
            for at, name in enumerate(STAGES):
                mixed = [builds[at] if other == at else each for other, each in enumerate(self.sources)]
                if agreements := self._agreements(source, self._run(f"only the build of {name}", mixed, None))[0]:
                    alone[name] = round(estimate_agreement(agreements).value, 6)
        return VerificationResult(verdict=verdict, reason=reason, accuracy=accuracy, checks=[check]), alone

    def _has_lost(self, check: Check, accuracy: Accuracy | None) -> bool:
        """Whether the builds miss a limit that the sources meet. Otherwise no stage is to blame."""
        if any(each.agreement is not None and each.agreement < (each.min_agreement or 0) for each in check.outputs):
            return True
        if self.truth is None or accuracy is None or accuracy.source is None or accuracy.drop is None:
            return False
        max_drop, floor = self.acceptance.max_drop, self.acceptance.min_accuracy
        if max_drop is None and self.acceptance.is_default:
            max_drop = USUAL_DROP
        source, build = (1 - self.truth.distance(value) for value in (accuracy.source, accuracy.bundle))
        return (max_drop is not None and accuracy.drop > max_drop) or (floor is not None and build < floor <= source)

    def _check_preparation(self, truth: GroundTruth, source: _Answers) -> None:
        """Both chains share the second stage's mean, std and channel order, so only labels can show a mistake there."""
        if better := self._better_preparation(truth, source):
            self.job.doubt(f"Stage 2: {better}")
        elif truth.is_near_chance(score := truth.score(source.grades)):
            self.job.warn(near_chance_warning(truth, score))

    def _better_preparation(self, truth: GroundTruth, source: _Answers) -> str | None:
        """Try the usual preparations on the largest region of each sample. A text's label is not that of one region."""
        last, step = self.sources[1], region_step(self.task.program)
        port = last.task.answer_port(last.interface)
        if is_joined(self.task.program) or port is None or last.task.metric is None:
            return None

        def largest_region(sample: Sample, rows: Array) -> Sample:
            key, row = last.interface.inputs[0].key, rows[box_areas(self.task.regions.boxes(rows)).argmax()]
            return replace(sample, content=lambda: {key: step.cut(sample.values[PICTURE], row)})

        found = zip(self.samples, source.outputs, strict=True)
        regions = [largest_region(sample, outputs[REGIONS]) for sample, outputs in found if len(outputs[REGIONS])]
        grades = {each.name: source.grades[each.name] for each in regions if each.name in source.grades}
        alone = GroundTruth(last.task, last.task.metric(port, last.interface), truth.labels)
        with suppress(OnnxportError):  # The samples with a region may be too few to be scored by themselves.
            return better_preparation(alone, grades, last.runner, last.interface, regions)
        return None

    def _run(self, what: str, stages: Sequence[Stage], truth: GroundTruth | None) -> _Answers:
        runner, interface = application_runner(self.task.program, stages), self.task.program.interface

        def answer(run: Run, sample: Sample) -> tuple[Tensors, Grades]:
            values = sample.values
            outputs = run(values)
            cached = with_cached_outputs(run, values, outputs)
            return outputs, truth.grades(sample, values, cached, interface) if truth else {}

        found = list(runner.each(f"Running {what} in {runner.runtime}", answer, self.samples))
        grades = {name: grade for _, graded in found for name, grade in graded.items()}
        return _Answers(runner.runtime, [outputs for outputs, _ in found], grades)

    def _check(self, source: _Answers, build: _Answers, precision: Precision) -> Check:
        acceptance, finder = self.acceptance, self.sources[0]
        tolerances = Tolerances(precision, threshold=acceptance.threshold)
        limit = None if acceptance.by_accuracy else acceptance.threshold
        answers, regions = self._agreements(source, build)
        outputs = [
            self._metrics(answers, Criterion(ANSWERS, tolerances, self.task.measure, min_agreement=limit)),
            self._metrics(
                regions,
                Criterion(
                    REGIONS, tolerances, finder.task.measure, min_agreement=finder.task.measure.default_threshold
                ),
                _SHARED_REGIONS,
            ),
        ]
        verdict = worst_verdict(each.verdict for each in outputs)
        reason = next((f"In the final answer, {o.reason}" for o in outputs if o.verdict == verdict and o.reason), None)
        if verdict != "failed" and (little := self._too_little(source)):
            verdict = "inconclusive"
            reason = f"The samples cannot show whether the application is right, because {little}. Give other samples."
        return Check(
            subject=WHOLE_MODEL,
            file=" + ".join(STAGES),
            runtime=build.runtime,
            reference=source.runtime,
            precision=precision,
            verdict=verdict,
            reason=reason and f"{reason.removesuffix('.')}.",
            samples=[sample.name for sample in self.samples],
            limits=tolerances.limits,
            outputs=outputs,
        )

    def _metrics(self, agreements: dict[int, Agreement], criterion: Criterion, title: str = "") -> OutputMetrics:
        metrics = OutputMetrics(
            output=str(criterion.key),
            verdict="passed",
            measure=title or criterion.measure.title,
            min_agreement=criterion.min_agreement,
            answers_decide=True,
        )
        if not agreements:
            return metrics.model_copy(update={"verdict": "inconclusive"})
        estimate = estimate_agreement(agreements, derived_samples(self.samples))
        worst = min(agreements, key=lambda at: agreements[at].value)
        metrics.agreement, metrics.lowest_agreement = round(estimate.value, 6), round(agreements[worst].value, 6)
        threshold = Threshold(estimate, criterion, metrics)
        # Each stage in floats has met the limits of rounding, which hold on any input. So it needs no interval.
        is_exact = self.acceptance.threshold_for(criterion.tolerances.precision) is None
        if threshold.verdict == "failed":
            metrics.verdict, metrics.reason, metrics.sample = "failed", threshold.reason, self.samples[worst].name
        elif not is_exact or estimate.value < (criterion.min_agreement or 0):
            threshold.leave_open()
        return metrics

    def _too_little(self, source: _Answers) -> str | None:
        """Return why agreeing with these answers proves nothing, if so."""
        weights = [self.task.regions.weights(each[REGIONS], self.sources[0].interface) for each in source.outputs]
        if sum(each.sum() for each in weights) < _MIN_REGIONS:
            found = counted(sum(map(len, weights)), "region")
            return f"the source finds only {found} in {counted(len(weights), 'sample')}, and too few are clear"
        answers = [answer for each in source.outputs for answer in self.task.answers_in(each)]
        if isinstance(self.task.measure, DecodedMeasure):
            return self.task.measure.too_little(answers, self.sources[1].interface)
        if all(np.array_equal(answer, answers[0]) for answer in answers):
            return "the source gives the same answer for every region"
        return None

    def _agreements(self, source: _Answers, build: _Answers) -> tuple[dict[int, Agreement], dict[int, Agreement]]:
        """Return the agreement of the answers and that of the regions, by the position of the sample."""
        pairs = [self._compare(*sides) for sides in zip(source.outputs, build.outputs, strict=True)]
        answers, regions = ({at: pair[k] for at, pair in enumerate(pairs) if pair[k].weight} for k in (0, 1))
        return answers, regions

    def _compare(self, expected: Tensors, actual: Tensors) -> tuple[Agreement, Agreement]:
        """Pair the regions of one picture, and compare their answers. A region without a partner agrees by 0."""
        finder, sides = self.task.regions, (expected, actual)
        weights = [finder.weights(side[REGIONS], self.sources[0].interface) / 2 for side in sides]
        answers = [self.task.answers_in(side) for side in sides]
        pairs = _pairs(box_iou(*(finder.boxes(side[REGIONS]) for side in sides)))
        parts = [(weights[0][a] + weights[1][b], self._agreement(answers[0][a], answers[1][b])) for a, b in pairs]
        shared = sum(weight for weight, _ in parts)
        for side in (0, 1):
            for at in set(range(len(answers[side]))) - {pair[side] for pair in pairs}:
                own = self._agreement(answers[side][at], answers[side][at])
                parts.append((weights[side][at], replace(own, value=0)))
        total = float(sum(weight * each.weight for weight, each in parts))
        kept = float(sum(weight * each.weight * each.value for weight, each in parts))
        one_answer = max((float(weight * each.answer_weight) for weight, each in parts), default=0)
        regions = float(weights[0].sum() + weights[1].sum())
        return (
            Agreement(kept / total if total else 1, weight=total, answer_weight=one_answer),
            Agreement(min(float(shared) / regions, 1) if regions else 1, weight=regions, answer_weight=1),
        )

    def _agreement(self, expected: Array, actual: Array) -> Agreement:
        measure: Measure = self.task.measure
        if isinstance(measure, DecodedMeasure):
            return measure.compare(expected, actual, self.sources[1].interface)
        if not np.isfinite(actual).all() and np.isfinite(expected).all():
            return replace(self._agreement(expected, expected), value=0)
        if agreement := measure.agreement(expected, actual, Tolerances().limits.relative_l2):
            return agreement
        error = np.linalg.norm(actual.astype(np.float64) - expected) / (np.linalg.norm(expected) or 1)
        return Agreement(max(1 - float(error), 0))


def _pairs(overlaps: Array) -> list[tuple[int, int]]:
    """Pair rows with columns, the largest overlap first."""
    partners: dict[int, int] = {}
    for row, column in sorted(np.argwhere(overlaps >= _SAME_REGION).tolist(), key=lambda at: -overlaps[tuple(at)]):
        if row not in partners and column not in partners.values():
            partners[row] = column
    return list(partners.items())


def remembering(stage: Stage, job: Job) -> Stage:
    """Return the stage with its outputs kept on disk, so that a slow runtime sees each picture once."""
    cache = TensorCache(job.scratch)
    known = {}

    @contextmanager
    def open_stage() -> Iterator[Run]:
        with stage.runner.open() as run:

            def remembered(values: Tensors) -> Tensors:
                (pixels,) = values.values()
                key = pixels.shape, hashlib.sha256(pixels.tobytes()).digest()
                if key not in known:
                    known[key] = cache.keep(run(values))
                return dict(known[key].load())

            yield remembered

    return replace(stage, runner=Runner(stage.runner.runtime, open_stage))


def regions_of(stage: Stage, samples: Sequence[Sample]) -> list[Array]:
    """Return the rows that a first stage gives for each sample."""
    doing = f"Finding regions in {stage.runner.runtime}"
    return list(stage.runner.each(doing, lambda run, sample: stage.answer(run, sample.values[PICTURE]), samples))
