"""Accuracy against labels: of the source, of a build, and what the difference means for the verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxport.core.accuracy import Score
from onnxport.core.job import Job
from onnxport.core.manifest import Verdict
from onnxport.core.running import Run, Sample
from onnxport.core.source import TaskChoice
from onnxport.errors import OnnxportError
from onnxport.processing import Tensors
from onnxport.program.ports import Interface
from onnxport.tasks import FALLBACK, all_tasks, find_task
from onnxport.tasks.parts import Metric, Task

Grades = dict[str, Any]
_NO_SKILL = 0.02


@dataclass(frozen=True)
class GroundTruth:
    """The labels of the samples, with the task that turns outputs into answers and the metric that scores those."""

    task: Task
    metric: Metric[Any, Any, Any]
    labels: Mapping[str, Any]

    def grades(self, sample: Sample, values: Tensors, run: Run, interface: Interface) -> Grades:
        """That of one sample, under its name. Empty if it has no label."""
        if sample.name not in self.labels or sample.generated:
            return {}
        result = self.task.predict(sample.name, run, values, self.metric.for_scoring(interface))
        return {sample.name: self.metric.grade(self.labels[sample.name], result)}

    def score(self, grades: Grades) -> Score:
        if not grades:
            raise OnnxportError("Every sample with a label was used for calibration.", "Give more labelled samples.")
        return self.metric.score(grades)

    def groups(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """The samples in sets that a selection must not divide."""
        groups: dict[str | int, list[Sample]] = {}
        for index, sample in enumerate(samples):
            group = self.metric.group(self.labels[sample.name]) if sample.name in self.labels else None
            groups.setdefault(index if group is None else group, []).append(sample)
        return list(groups.values())

    def skill(self, score: Score, less: float = 0.0) -> float:
        """0 at chance, and 1 for a perfect score. `less` is accuracy to take off first."""
        room = self.metric.perfect - score.metrics.chance
        return (score.value - score.metrics.chance) / room - less / abs(room) if room else 1.0

    def is_near_chance(self, score: Score) -> bool:
        return self.skill(score) < self.metric.near_chance

    def is_at_chance(self, score: Score) -> bool:
        """Whether it is near chance, and no further above it than guessing can get on so few samples."""
        chance, room = score.metrics.chance, abs(self.metric.perfect - score.metrics.chance)
        luck = 2 * math.sqrt(max(chance * (1 - chance), 0) / max(score.samples, 1))
        return self.is_near_chance(score) and self.skill(score) * room <= max(_NO_SKILL * room, luck)

    def drop(self, source: Score, build: Score) -> float:
        return abs(self.metric.perfect - build.value) - abs(self.metric.perfect - source.value)


def read_ground_truth(
    path: Path, choice: TaskChoice, interface: Interface, samples: Sequence[Sample], job: Job
) -> GroundTruth:
    task = find_task(choice.name).for_interface(interface)
    port = task.head.answer(interface)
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
        guess = f" The task, {task.name}, is a guess: name it with --task when you export." * choice.assumed
        raise OnnxportError(error.message, error.hint + guess) from None


def remembering(run: Run, values: Tensors, outputs: Tensors) -> Run:
    """`run`, which has just given these outputs for these values, and is not asked for them again."""
    return lambda given: outputs if all(given[key] is values.get(key) for key in given) else run(given)


def judge_chance(truth: GroundTruth, source: Score | None, build: Score) -> tuple[Verdict, str] | None:
    """Both sides share the decoder, the preparation and the labels, so a mistake there agrees with itself."""
    for side, score in (("source", source), ("build", build)):
        if score and truth.is_at_chance(score):
            return "inconclusive", (
                f"The {side}'s {truth.metric.title} is {score.value:.4g} and chance is {score.metrics.chance:.4g}, "
                f"so its answers have nothing to do with the labels. {_what_to_check(truth)}"
            )
    return None


def _what_to_check(truth: GroundTruth) -> str:
    decoder = "--decoder, " if "decoder" in truth.task.options.keywords() else ""
    if truth.metric.interface.inputs[0].kind == "audio":
        return "Check that the labels belong to these recordings, and are in the model's language."
    return (
        f"Check {decoder}how the inputs are prepared (--mean, --std, --channel-order, --resize), "
        "and that the labels' classes are the model's, in the same order (--classes)."
    )


def judge_drop(truth: GroundTruth, source: Score, build: Score, max_drop: float) -> tuple[Verdict, str]:
    title, drop = truth.metric.title, truth.drop(source, build)
    if drop > max_drop + 1e-9:
        return "failed", (
            f"The {title} goes from {source.value:.4g} to {build.value:.4g}, "
            f"and --max-drop allows a loss of {max_drop:g}."
        )
    if truth.is_near_chance(source) or truth.skill(source, less=max_drop) <= 0:
        return "inconclusive", (
            f"The source's {title} is {source.value:.4g} and chance is {source.metrics.chance:.4g}, so a broken build "
            f"could meet --max-drop too. {_what_to_check(truth)}"
        )
    return "passed", ""
