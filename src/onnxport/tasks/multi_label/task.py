"""Multi-label classification: a logit for each class, and every class whose sigmoid is above 0.5 is in the answer."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport.core.arrays import finite
from onnxport.core.job import Job
from onnxport.core.messages import counted
from onnxport.core.model import Model
from onnxport.core.panels import Cell, Panel, Span, Table
from onnxport.errors import OnnxportError
from onnxport.labels.classes import class_name
from onnxport.options import Options
from onnxport.passes.graph import is_op
from onnxport.processing import Array
from onnxport.processing.tensor import logistic
from onnxport.program.ports import Interface, Output
from onnxport.tasks.class_scores import as_rows, ranking, score_count
from onnxport.tasks.graphs import KEEPS_MEANING, has_a_row_each, is_float, last_operation, row_length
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

_MAX_ROWS, _MAX_LABELS = 8, 12
_PROBABILITIES = ("Sigmoid", "HardSigmoid", "Softmax", "LogSoftmax")
_KEEPS_RANGE = (*KEEPS_MEANING, "Concat", "Gather", "Slice", "Transpose", "Clip", "QuantizeLinear", "DequantizeLinear")


class LabelSetAgreement(Measure):
    key = "label-set"
    title = "label set agreement"
    default_threshold = 0.96
    # Most samples may have no label at all. Their agreement shows little, so the logits keep their limit too.
    answers_decide = False
    min_axes = 1

    def agreement(self, expected: Array, actual: Array, limit: float) -> Agreement:
        """Return the labels that both give, as a share of those that either gives. Two empty sets agree fully."""
        logits = finite(as_rows(expected))
        in_source, in_export = as_rows(expected) > 0, as_rows(actual) > 0
        both, either = (in_source & in_export).sum(-1), (in_source | in_export).sum(-1)
        shares = np.divide(both, either, out=np.ones(either.shape), where=either > 0)
        tie = 10 * limit * np.maximum(np.sqrt(np.square(logits).mean(-1, keepdims=True)), 1)
        beyond_rounding = bool(np.any((in_source != in_export) & (np.abs(logits) > tie)))
        return Agreement(float(shares.mean()), beyond_rounding, answer_weight=1 / shares.size)

    def accumulator(self) -> Accumulator:
        return _KeptLabels()

    def panel(self, comparison: Comparison) -> Panel | None:
        pairs = comparison.pairs[:_MAX_ROWS]
        port = comparison.port
        if not pairs or any(as_rows(pair.expected).ndim != 2 or pair.expected.dtype.kind != "f" for pair in pairs):
            return None
        rows = [
            [
                Cell.of(pair.sample.name),
                _cell(pair.expected, pair.actual, port),
                _cell(pair.actual, pair.expected, port),
            ]
            for pair in pairs
        ]
        table = Table(["Sample", "Source", "Export"], rows)
        return Panel(f"Labels from {comparison.metrics.output}", table, "The classes whose sigmoid is above 0.5.")


class Logits(Head[Options]):
    takes = "an output with one row of logits for each input"

    def fits(self, port: Output, interface: Interface) -> bool:
        return is_float(port) and row_length(port) != 0 and has_a_row_each(port, interface)

    def adopt(self, model: Model, port: Output, options: Options, job: Job) -> None:
        if node := next(_activations(last_operation(model, port)), None):
            before = node.inputs[0].name if node.inputs[0] else None
            raise OnnxportError(
                f"--task {TASK.name} takes logits, and output {port.key!r} comes from a {node.op_type}.",
                f"End the model before that, with --outputs {before}",
            )
        port.task = self.measure.key

    def class_count(self, port: Output, interface: Interface) -> int | None:
        return score_count(port)


class MultiLabelRecognizer(Recognizer):
    def recognises(self, interface: Interface) -> bool:
        return any(map(self.head.owns, interface.outputs))


class LabelSet(Result):
    def summary(self) -> Summary | None:
        if self.port is None or not self.outputs[self.port.key].size:
            return None
        logits = self.outputs[self.port.key]
        found = _scored(_labels(logits), logits, self.port)
        return Summary(found.json, f"classes: {found.text or 'none above 0.5'}")

    @staticmethod
    def summarize_output(value: Array, port: Output, first: Array) -> Summary | None:
        if value.dtype.kind != "f" or as_rows(value).ndim != 2 or not value.size:
            return None
        top = _scored(ranking(value), value, port)
        return Summary({"top": top.json["classes"]}, f"highest after the sigmoid: {top.text}")


def present_classes(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    answer = results[0]
    logits = (answer[0] if answer.ndim > 1 else answer).ravel().astype(np.float64)
    present = [label for label in np.argsort(-logits, kind="stable") if logits[label] > 0]
    lines = [f"{class_title(label, classes)} ({1 / (1 + np.exp(-logits[label])):.4g})" for label in present]
    return lines or ["no class above 0.5"]


class _KeptLabels(Accumulator):
    """Counts the source's labels that the build keeps. It can lose all rare labels while most samples agree."""

    def __init__(self) -> None:
        self._given = 0
        self._kept = 0

    def add(self, expected: Array, actual: Array) -> None:
        self._given += int(np.count_nonzero(expected > 0))
        self._kept += int(np.count_nonzero((expected > 0) & (actual > 0)))

    def metrics(self) -> dict[str, float]:
        return {"share of the labels kept": self._kept / self._given} if self._given else {}

    def problem(self, threshold: float) -> str | None:
        if self._kept >= self._given * threshold / 2:
            return None
        return f"it keeps only {self._kept:,} of the {counted(self._given, 'label')} that the source gives"


def _activations(last: ir.Node | None) -> Iterator[ir.Node]:
    """Yield the nodes that have made probabilities of the values that `last` gives."""
    waiting = [last]
    seen = set[ir.Node]()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if is_op(node, *_PROBABILITIES):
            yield node
        elif is_op(node, *_KEEPS_RANGE):
            waiting += [value.producer() for value in node.inputs if value]


def _labels(logits: Array) -> list[int]:
    """Return the classes of the first row whose sigmoid is above 0.5, best first."""
    row = as_rows(logits)[0]
    return [int(label) for label in np.argsort(-row, kind="stable") if row[label] > 0]


def _scores(logits: Array) -> Array:
    return logistic(as_rows(logits)[0].astype(np.float64))


def _scored(labels: list[int], logits: Array, port: Output) -> Summary:
    scores = _scores(logits)
    entries = [class_entry(label, port) | {"score": json_number(scores[label])} for label in labels]
    named = [f"{class_name(label, port)} ({number_text(json_number(scores[label]))})" for label in labels]
    return Summary({"classes": entries}, ", ".join(named))


def _cell(logits: Array, other: Array, port: Output) -> Cell:
    """Return a cell with one side's labels. Those that the other side lacks come first, and are marked."""
    scores = _scores(logits)
    shared = set(_labels(other))
    labels = sorted(_labels(logits), key=lambda label: label in shared)
    spans = []
    for label in labels[:_MAX_LABELS]:
        spans.append(Span(class_name(label, port), "strong" if label in shared else "marked"))
        spans.append(Span(f"{scores[label]:.4g}", "soft"))
    if len(labels) > _MAX_LABELS:
        spans.append(Span(f"and {len(labels) - _MAX_LABELS:,} more", "soft"))
    return Cell(spans or [Span("none", "soft")])


_HEAD = Logits(LabelSetAgreement())
TASK: Task = Task(
    "multi-label-classification",
    _HEAD,
    MultiLabelRecognizer(_HEAD),
    LabelSet,
    printer=Printer(present_classes, Path(__file__).with_name("answer.c")),
)
