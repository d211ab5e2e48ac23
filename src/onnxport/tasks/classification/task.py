"""Classification: a score for each class, of which the highest is the answer."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxport.core.arrays import finite
from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.panels import Cell, Panel, Span, Table
from onnxport.labels.classes import class_name, stated_classes
from onnxport.options import Options
from onnxport.passes.graph import is_op
from onnxport.processing import Array
from onnxport.program.ports import Dimension, Interface, Output
from onnxport.tasks.class_scores import as_rows, probabilities, ranking, score_count, top_importance
from onnxport.tasks.classification.accuracy import Top1
from onnxport.tasks.graphs import has_a_row_each, is_float, last_operation, outputs_of, row_length, stated_head
from onnxport.tasks.parts import (
    Accumulator,
    Agreement,
    Comparison,
    Head,
    Measure,
    Printer,
    Recognizer,
    Task,
    class_title,
)
from onnxport.tasks.results import Result, Summary, class_entry, json_number, number_text

_MAX_ROWS = 8
_CLEAR_LEAD, _MIN_WEIGHT = 0.25, 1e-12
_MIN_ROWS_OF_A_CLASS, _MIN_SHARE_OF_A_CLASS, _MIN_RECALL = 20, 0.02, 0.75
SAME_TOP1 = "same top-1"


class Top1Agreement(Measure):
    """The share of the rows in which both sides have the same best class.

    Any correct build flips between two classes that are nearly equal. So a row's weight grows with the source's lead in
    probability: over the build's class if that differs, and else over its own second.
    """

    key = "classes"
    title = "top-1 agreement"
    default_threshold = 0.96
    answers_decide = True
    min_axes = 1

    def agreement(self, expected: Array, actual: Array, limit: float) -> Agreement:
        scores = finite(as_rows(expected))
        chosen = finite(as_rows(actual)).argmax(-1)[..., None]
        behind = scores.max(-1) - np.take_along_axis(scores, chosen, -1)[..., 0]
        # Measured against the spread, as an offset that all scores share would hide a changed winner.
        tie = np.maximum(10 * limit * scores.std(-1), limit / 10 * np.abs(scores).max(-1))
        likely = probabilities(scores)
        second = np.partition(likely, -2, -1)[..., -2] if likely.shape[-1] > 1 else 0
        rival = np.where(behind == 0, second, np.take_along_axis(likely, chosen, -1)[..., 0])
        leads = np.clip((likely.max(-1) - rival) / _CLEAR_LEAD, _MIN_WEIGHT, 1)
        value = float(np.average(behind == 0, weights=leads))
        return Agreement(value, bool(np.any(behind > tie)), float(leads.mean()), float(leads.max() / leads.size))

    def accumulator(self) -> Accumulator:
        return _SameClass()

    def importance(self, output: Array, port: Output) -> Array:
        return top_importance(as_rows(output), 5).reshape(output.shape)

    def panel(self, comparison: Comparison) -> Panel | None:
        pairs = comparison.pairs[:_MAX_ROWS]
        port = comparison.port
        if not pairs or any(as_rows(pair.expected).ndim != 2 for pair in pairs) or comparison.source.kind == "points":
            return None
        rows = []
        for pair in pairs:
            expected, actual = (as_rows(scores)[0].astype(np.float64) for scores in (pair.expected, pair.actual))
            rows.append(
                [Cell.of(pair.sample.name), _highest(expected, expected, port), _highest(actual, expected, port)]
            )
        return Panel(f"Highest values of {comparison.metrics.output}", Table(["Sample", "Source", "Export"], rows))


class _SameClass(Accumulator):
    """Counts the rows that keep their class, without weights. Those hide flips that all go one way."""

    def __init__(self) -> None:
        self._rows, self._kept = Counter[int](), Counter[int]()

    def add(self, expected: Array, actual: Array) -> None:
        source, build = (np.ravel(finite(as_rows(scores)).argmax(-1)) for scores in (expected, actual))
        self._rows.update(source.tolist())
        self._kept.update(source[source == build].tolist())

    def metrics(self) -> dict[str, float]:
        return {SAME_TOP1: self._kept.total() / self._rows.total()} if self._rows else {}

    def problem(self, threshold: float) -> str | None:
        for label, count in self._rows.items():
            is_common = count >= max(_MIN_ROWS_OF_A_CLASS, _MIN_SHARE_OF_A_CLASS * self._rows.total())
            # Two standard errors of a share are at most 1 / sqrt(count).
            if is_common and self._kept[label] / count + count**-0.5 < _MIN_RECALL * threshold:
                return f"class {label} keeps only {self._kept[label]:,} of its {count:,} answers"
        return None

    def too_little(self) -> str | None:
        return "the source gives the same class for every sample" if len(self._rows) == 1 else None


class ClassScores(Head[Options]):
    takes = "an output with one row of class scores for each input"

    def fits(self, port: Output, interface: Interface) -> bool:
        if not is_float(port):  # The graph has taken the argmax.
            return port.task is not None and port.shape is not None and port.shape[1:] in ([], [1])
        return row_length(port) not in (0, 1) and has_a_row_each(port, interface)

    def adopt(self, model: Model, port: Output, options: Options, job: Job) -> None:
        port.task = self.measure.key if is_float(port) else port.task

    def class_count(self, port: Output, interface: Interface) -> int | None:
        return score_count(port)


class ClassifierRecognizer(Recognizer):
    def mark(self, model: Model, job: Job, *, is_cut: bool) -> None:
        head = stated_head(model)
        names = stated_classes(model.onnx.metadata_props)
        for own, port in outputs_of(model):
            is_stated = head is not None and head.task == "classification" and len(model.outputs) == 1
            has_names = names is not None and len(names) == row_length(port)
            if is_cut and not has_names:  # The features before the head are not classes.
                is_stated = False
            if len(port.shape or ()) == 2 and (
                is_stated or is_op(last_operation(model, port), "Softmax", "LogSoftmax")
            ):
                own.task = own.task or self.head.measure.key
            if is_stated and has_names:
                own.classes = names

    def recognises(self, interface: Interface) -> bool:
        answer = self.head.answer(interface)
        only_rows = all(row_length(port) != 0 and has_a_row_each(port, interface) for port in interface.outputs)
        return answer is not None and self.head.owns(answer) and only_rows

    def likelihood(self, shape: Sequence[Dimension], dtype: str) -> int:
        return 2 if len(shape) == 2 and "float" in dtype and isinstance(shape[1], int) and shape[1] > 1 else 0


class Classified(Result):
    def summary(self) -> Summary | None:
        port = self.port
        if port is None or not self.outputs[port.key].size or not (port.classes or _HEAD.owns(port)):
            return None
        label = ranking(self.outputs[port.key])[0]
        return Summary({"class": class_entry(label, port)}, f"class: {class_name(label, port)}")

    @staticmethod
    def summarize_output(value: Array, port: Output, first: Array) -> Summary | None:
        if value.dtype.kind != "f" or as_rows(value).ndim != 2 or not value.size:
            return None
        scores = as_rows(value)[0]
        scored = [(label, json_number(scores[label])) for label in ranking(value)]
        top = [class_entry(label, port) | {"score": score} for label, score in scored]
        named = [f"{class_name(label, port)} ({number_text(score)})" for label, score in scored]
        return Summary({"top": top}, f"highest: {', '.join(named)}")


def best_classes(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    answer = results[0]
    if answer.dtype.kind != "f":  # The graph has taken the argmax.
        return [class_title(answer.flat[0], classes)]
    scores = (answer[0] if answer.ndim > 1 else answer).ravel()
    best = np.argsort(-scores, kind="stable")[:5]
    return [f"{class_title(label, classes)} ({scores[label]:.4g})" for label in best]


def _highest(scores: Array, source: Array, port: Output) -> Cell:
    """Return a cell with the three highest scores, marked where the source has another class in that place."""
    spans = []
    best, source_best = (np.argsort(-row, kind="stable")[:3] for row in (scores, source))
    for label, source_label in zip(best, source_best, strict=True):
        spans.append(Span(class_name(int(label), port), "strong" if label == source_label else "marked"))
        spans.append(Span(f"{scores[label]:.4g}", "soft"))
    return Cell(spans)


_HEAD = ClassScores(Top1Agreement())
TASK = Task(
    "classification",
    _HEAD,
    ClassifierRecognizer(_HEAD),
    Classified,
    Top1,
    Printer(best_classes, Path(__file__).with_name("answer.c")),
)
