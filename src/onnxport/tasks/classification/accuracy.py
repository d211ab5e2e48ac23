"""Top-1 accuracy, with the confusion table behind it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxport.core.arrays import finite
from onnxport.core.messages import Warn
from onnxport.core.records import ClassScore, Confusion, Metrics, SampleScore, Score
from onnxport.core.running import Sample
from onnxport.labels.classes import class_name, class_numbers
from onnxport.labels.tables import read_word_labels
from onnxport.processing import Array
from onnxport.tasks.class_scores import as_rows, ranking, score_count
from onnxport.tasks.graphs import is_float
from onnxport.tasks.parts import MAX_WORST_SAMPLES, Metric, weighted_mean
from onnxport.tasks.results import Result

_NO_REGION = -1


@dataclass(frozen=True)
class Ranked:
    """The grade of one sample: its true class, and the model's five best."""

    label: int
    top: list[int]
    lead: float
    """How far the best score is above that of the true class."""


class Top1(Metric[int, Ranked, Result]):
    name = "top1"
    title = "top-1 accuracy"
    counts_samples = True

    def read_labels(self, path: Path, samples: Sequence[Sample], warn: Warn) -> dict[str, int]:
        entries = read_word_labels(path, samples, warn, classes=self.port.classes or ())
        numbers = class_numbers(entries.values(), self.port, score_count(self.port), warn)
        return {name: numbers[entry.value] for name, entry in entries.items()}

    def grade(self, label: int, result: Result) -> Ranked:
        output = result.outputs[self.port.key]
        scores = finite(as_rows(output)[0])
        return Ranked(label, ranking(output), float(scores.max() - scores[label]) if label < len(scores) else 0.0)

    def grade_missed(self, label: int) -> Ranked:
        return Ranked(label, [_NO_REGION], 0.0)

    def score(self, grades: Mapping[str, Ranked]) -> Score:
        pairs = np.array([(grade.label, grade.top[0]) for grade in grades.values()])
        labels, places = np.unique(pairs, return_inverse=True)
        counts = np.zeros((len(labels), len(labels)), np.int64)
        np.add.at(counts, tuple(places.reshape(-1, 2).T), 1)
        names = [self._name(int(label)) for label in labels]
        true = counts.sum(1)
        right = counts.diagonal()
        classes = [ClassScore(name=names[at], value=right[at] / true[at], samples=true[at]) for at in true.nonzero()[0]]
        wrong = sorted(
            ((name, grade) for name, grade in grades.items() if grade.top[0] != grade.label),
            key=lambda each: -each[1].lead,
        )
        # With one true class, always answering it is right, and no sign of a model that ignores its input.
        by_marginals = true @ counts.sum(0) / len(pairs) ** 2
        top5 = {}
        if self._has_top5:
            top5["top5"] = np.mean([each.label in each.top for each in grades.values()])
        metrics = Metrics.of(
            chance=by_marginals if len(classes) > 1 else 1 / (score_count(self.port) or 2),
            balanced_accuracy=np.mean([each.value for each in classes]),
            **top5,
            classes=sorted(classes, key=lambda each: (each.value, -each.samples)),
            worst_samples=[self._miss(name, grade) for name, grade in wrong[:MAX_WORST_SAMPLES]],
            confusion=Confusion(classes=names, counts=counts.tolist()),
        )
        return Score(metric=self.name, value=right.sum() / len(pairs), samples=len(pairs), metrics=metrics)

    def resampling(self, grades: Mapping[str, Ranked]) -> Callable[[Array], Array]:
        return weighted_mean(np.array([each.top[0] == each.label for each in grades.values()]), np.ones(len(grades)))

    @property
    def _has_top5(self) -> bool:
        return is_float(self.port) and (score_count(self.port) or 0) > 5

    def _name(self, label: int) -> str:
        return "no region" if label == _NO_REGION else class_name(label, self.port)

    def _miss(self, name: str, grade: Ranked) -> SampleScore:
        expected, predicted = (self._name(label) for label in (grade.label, grade.top[0]))
        return SampleScore(sample=name, value=0, expected=expected, predicted=predicted)
