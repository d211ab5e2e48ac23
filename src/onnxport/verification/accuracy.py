"""Accuracy against labels: of the source, of a build, and what the difference means for the verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.job import Job
from onnxport.core.manifest import Verdict
from onnxport.core.messages import interval_text
from onnxport.core.records import Accuracy, Interval, Score
from onnxport.core.running import Run, Sample
from onnxport.core.source import TaskChoice
from onnxport.errors import OnnxportError
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Interface
from onnxport.tasks import FALLBACK, all_tasks, find_task
from onnxport.tasks.parts import Metric, Task
from onnxport.tasks.results import Result
from onnxport.verification.criteria import Acceptance
from onnxport.verification.intervals import Estimate, Statistic, resampled, too_few_samples

Grades = dict[str, Any]
"""What a metric keeps of each result, by the name of the sample."""
USUAL_DROP = 0.025
"""About the accuracy that a build loses if its agreement is just its task's default threshold."""
BROKEN_DROP = 0.04
_NO_SKILL = 0.02
_MAX_CLASSES_IN_A_MANIFEST = 50


@dataclass(frozen=True)
class GroundTruth:
    """The labels of the samples, with the task that turns outputs into answers and the metric that scores those."""

    task: Task
    metric: Metric[Any, Any, Any]
    labels: Mapping[str, Any]

    def grades(self, sample: Sample, values: Tensors, run: Run, interface: Interface) -> Grades:
        """Grade the answer of `run` for one sample, whose inputs are `values`. Empty if the sample has no label."""
        if sample.name not in self.labels or sample.generated:
            return {}
        result = self.task.predict(sample.name, run, values, self.metric.for_scoring(interface))
        return {sample.name: self.grade(sample.name, result)}

    def grade(self, name: str, result: Result) -> Any:
        """Grade the result for the sample with this name."""
        subject = result.subject()
        if subject is None:
            return self.metric.grade_missed(self.labels[name])
        return self.metric.grade(self.labels[name], subject)

    def score(self, grades: Grades) -> Score:
        """Return the accuracy over these grades. Raise if there are none."""
        if not grades:
            raise OnnxportError("Every sample with a label was used for calibration.", "Give more labelled samples.")
        return self.metric.score(grades)

    def groups(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """Return the samples in groups that a selection must not divide, such as the pictures of one identity."""
        groups: dict[str | int, list[Sample]] = {}
        for index, sample in enumerate(samples):
            group = self.metric.group(self.labels[sample.name]) if sample.name in self.labels else None
            groups.setdefault(index if group is None else group, []).append(sample)
        return list(groups.values())

    def skill(self, score: Score, less: float = 0.0) -> float:
        """Rescale a score so that chance is 0 and a perfect score is 1. `less` is accuracy to take off first."""
        room = self.metric.perfect - score.metrics.chance
        return (score.value - score.metrics.chance) / room - less / abs(room) if room else 1.0

    def is_near_chance(self, score: Score) -> bool:
        return self.skill(score) < self.metric.near_chance

    def is_at_chance(self, score: Score) -> bool:
        """Whether the score is near chance, and no further above it than guessing can get on so few samples."""
        chance = score.metrics.chance
        room = abs(self.metric.perfect - score.metrics.chance)
        luck = 2 * math.sqrt(max(chance * (1 - chance), 0) / max(score.samples, 1))
        return self.is_near_chance(score) and self.skill(score) * room <= max(_NO_SKILL * room, luck)

    def distance(self, value: float) -> float:
        """Return how far a score is from a perfect one."""
        return abs(self.metric.perfect - value)

    def estimate(self, grades: Grades, score: Score) -> Estimate:
        """Return the score of these grades with its interval."""
        estimate = self._estimate(score.value, self.metric.resampling(grades), list(grades), score.samples, (0, 1))
        return estimate.within(0, 1 if self.metric.perfect else math.inf)

    def estimate_drop(self, grades: tuple[Grades, Grades], source: Score, build: Score) -> Estimate:
        """Return how much further from a perfect score the build is. `grades` has the source's, then the build's."""
        names = [name for name in grades[1] if name in grades[0]]
        of_source, of_build = (self.metric.resampling({name: side[name] for name in names}) for side in grades)
        perfect = self.metric.perfect

        def drops(counts: Array) -> Array:
            return np.asarray(np.abs(perfect - of_build(counts)) - np.abs(perfect - of_source(counts)))

        # On an unseen sample, one side may lose all that the source usually has.
        most = 1 if self.metric.counts_samples else abs(1 - self.distance(source.value))
        drop = self.distance(build.value) - self.distance(source.value)
        return self._estimate(drop, drops, names, build.samples, (-most, most))

    def _estimate(self, value: float, statistic: Statistic, names: list[str], count: int, unseen: Interval) -> Estimate:
        """Resample the samples, and also their groups. Few groups alone can give too narrow an interval."""
        estimate = Estimate.of(value, resampled(statistic, range(len(names))), count, unseen)
        groups = [self.metric.group(self.labels[name]) for name in names]
        if None in groups:
            return estimate
        numbers = np.unique(list(map(str, groups)), return_inverse=True)[1].tolist()
        return estimate.widened_to(Estimate.of(value, resampled(statistic, numbers), count, unseen))


def read_ground_truth(
    path: Path, choice: TaskChoice, interface: Interface, samples: Sequence[Sample], job: Job, task: Task | None = None
) -> GroundTruth:
    """Read the labels at `path` for the task `choice`. Raise if that task has no metric for this model.

    `task` is for an application, whose task is not in the list.
    """
    task = task or find_task(choice.name).for_interface(interface)
    port = task.answer_port(interface)
    if task.metric is None and task.name != FALLBACK:
        raise OnnxportError(
            f"onnxport has no metric for {task.name} on {interface.inputs[0].kind}.",
            "Export without --labels, and score what `onnxport run -o` writes with the data set's own tools.",
        )
    if task.metric is None or port is None:
        scored = ", ".join(each.name for each in all_tasks() if each.metric)
        raise OnnxportError(
            f"The task of this model is {task.name}, and it has no answer that labels can score.",
            f"Export it with --task, as one of: {scored}.",
        )
    metric = task.metric(port, interface)
    try:
        return GroundTruth(task, metric, metric.read_labels(path, samples, job.warn))
    except OnnxportError as error:
        hint = error.hint
        if choice.assumed:
            hint += f" The task, {task.name}, is a guess: name it with --task when you export."
        raise OnnxportError(error.message, hint) from None


def with_cached_outputs(run: Run, values: Tensors, outputs: Tensors) -> Run:
    """Wrap `run` so that it returns `outputs` for these very `values`, and does not compute them again."""

    def cached_run(given: Tensors) -> Tensors:
        is_the_same = all(given[key] is values.get(key) for key in given)
        return outputs if is_the_same else run(given)

    return cached_run


def compare_accuracy(
    truth: GroundTruth,
    of_source: tuple[str, Grades] | None,
    of_build: tuple[str, Grades],
    acceptance: Acceptance,
    precision: Precision,
) -> tuple[Accuracy, list[tuple[Verdict, str]]]:
    """Score both sides, each given as its runtime and its grades. Return the accuracy, and the verdicts that follow."""
    runtime, grades = of_build
    build = truth.score(grades)
    source = truth.score(of_source[1]) if of_source else None
    if build.metrics.confusion and len(build.metrics.confusion.classes) > _MAX_CLASSES_IN_A_MANIFEST:
        build.metrics.confusion = None
    estimate = truth.estimate(grades, build)
    drop = truth.estimate_drop((of_source[1], grades), source, build) if source and of_source else None
    accuracy = Accuracy(
        metric=build.metric,
        source=source.value if source else None,
        bundle=build.value,
        bundle_interval=estimate.interval,
        samples=build.samples,
        drop=drop.value if drop else None,
        drop_interval=drop.interval if drop else None,
        reference=of_source[0] if of_source else None,
        runtime=runtime,
        metrics=build.metrics,
    )
    verdicts = [chance] if (chance := chance_verdict(truth, source, build)) else []
    needed = []
    if source and drop and acceptance.max_drop is not None:
        verdicts.append(drop_verdict(truth, source, build, drop, acceptance.max_drop))
        needed.append(drop.samples_to_settle(acceptance.max_drop))
    elif source and drop and acceptance.is_default and acceptance.threshold_for(precision):
        verdicts.append(large_drop_verdict(truth, source, build, drop))
    if (floor := acceptance.min_accuracy) is not None:
        verdicts.append(floor_verdict(truth, source, estimate, floor))
        needed.append(estimate.samples_to_settle(floor if truth.metric.perfect else 1 - floor))
    accuracy.samples_needed = max(filter(None, needed), default=None)
    return accuracy, verdicts


def chance_verdict(truth: GroundTruth, source: Score | None, build: Score) -> tuple[Verdict, str] | None:
    """Return `inconclusive` with its reason if either side scores at chance, and otherwise None.

    Both sides share the decoder, the preprocessing and the labels, so a mistake there agrees with itself.
    """
    for side, score in (("source", source), ("build", build)):
        if score and truth.is_at_chance(score):
            return "inconclusive", (
                f"The {side}'s {truth.metric.title} is {score.value:.4g} and random guessing gives "
                f"{score.metrics.chance:.4g}, so its answers have nothing to do with the labels. "
                f"{_what_to_check(truth)}"
            )
    return None


def _what_to_check(truth: GroundTruth) -> str:
    decoder = "--decoder, " if "decoder" in truth.task.options.keywords() else ""
    if truth.metric.interface.inputs[0].kind == "audio":
        return "Check that the labels belong to these recordings, and are in the model's language."
    advice = f"Check {decoder}how the inputs are prepared (--mean, --std, --channel-order, --resize)"
    if truth.task.head.class_count(truth.metric.port, truth.metric.interface) == 0:
        return f"{advice}, and that the labels belong to these samples."
    return f"{advice}, and that the labels' classes are the model's, in the same order (--classes)."


def drop_verdict(truth: GroundTruth, source: Score, build: Score, drop: Estimate, limit: float) -> tuple[Verdict, str]:
    """Return the verdict on the build's loss of accuracy under --max-drop, with its reason."""
    title = truth.metric.title
    verdict = drop.at_most(limit)
    reason = f"{_loss_text(truth, source, build, drop)}, and --max-drop allows {limit:g}."
    if verdict == "failed":
        return verdict, reason
    if truth.is_near_chance(source) or truth.skill(source, less=limit) <= 0:
        return "inconclusive", (
            f"The source's {title} is {source.value:.4g} and random guessing gives {source.metrics.chance:.4g}, "
            f"so a broken build could meet --max-drop too. {_what_to_check(truth)}"
        )
    return verdict, "" if verdict == "passed" else f"{reason} {too_few_samples(drop, limit)}"


def large_drop_verdict(truth: GroundTruth, source: Score, build: Score, drop: Estimate) -> tuple[Verdict, str]:
    """Return the verdict on the loss under a default threshold. It stands for a small loss, which labels can refute."""
    reason = f"{_loss_text(truth, source, build, drop)}, which is more than the default threshold is meant to allow."
    if drop.low > USUAL_DROP:
        return "failed", reason
    if drop.low > 0 and drop.value >= BROKEN_DROP:
        return "inconclusive", f"{reason} Give more samples, or state the loss that you accept with --max-drop."
    return "passed", ""


def _loss_text(truth: GroundTruth, source: Score, build: Score, drop: Estimate) -> str:
    both = f"The {truth.metric.title} is {source.value:.4g} for the source and {build.value:.4g} for the build."
    if drop.value <= 0:
        return f"{both} On other data, the loss could be up to {max(drop.interval[1], 0):.3g} (95% interval)"
    return f"{both} That is a loss of {drop.value:.3g} ({interval_text(drop.interval)})"


def floor_verdict(truth: GroundTruth, source: Score | None, build: Estimate, floor: float) -> tuple[Verdict, str]:
    """Return the verdict on the build's own accuracy under --min-accuracy, with its reason."""
    is_error_rate = truth.metric.perfect == 0
    limit = 1 - floor if is_error_rate else floor
    verdict = build.at_most(limit) if is_error_rate else build.at_least(limit)
    reason = (
        f"The {truth.metric.title} is {build.value:.4g} ({interval_text(build.interval)}), and --min-accuracy asks "
        f"for at {'most' if is_error_rate else 'least'} {limit:g}."
    )
    if verdict == "inconclusive":
        return verdict, f"{reason} {too_few_samples(build, limit)}"
    if verdict == "failed" and source and 1 - truth.distance(source.value) < floor:
        reason += (
            f" The source itself has only {source.value:.4g}: check its weights, its preprocessing and the labels."
        )
    return verdict, "" if verdict == "passed" else reason
