"""Accuracy against labels, as the sentences and tables that the terminal and the HTML report share."""

import numpy as np

from onnxport.core.accuracy import Accuracy, Confusion, Metrics
from onnxport.core.panels import Cell, Panel, Span, Table
from onnxport.core.text import counted
from onnxport.tasks import task_with_metric

_MOST_ROWS, _LONGEST_TEXT = 10, 200


def metric_title(metric: str) -> str:
    task = task_with_metric(metric)
    return task.metric.title if task and task.metric else metric


def accuracy_text(accuracy: Accuracy) -> str:
    source = "" if accuracy.source is None else f", and {accuracy.source:.4f} in {accuracy.reference}"
    samples = counted(accuracy.samples, "labelled sample")
    return f"On {samples}, the {metric_title(accuracy.metric)} is {accuracy.bundle:.4f} in {accuracy.runtime}{source}."


def further_figures(metrics: Metrics) -> str:
    figures = {**(metrics.model_extra or {}), "chance": metrics.chance}
    return ", ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in figures.items())


def accuracy_tables(metrics: Metrics) -> list[Panel]:
    panels = []
    if classes := metrics.classes[:_MOST_ROWS]:
        rows = [[Cell.of(each.name), Cell.of(f"{each.value:.3f}"), Cell.of(f"{each.samples:,}")] for each in classes]
        title = "The worst classes" if metrics.classes[_MOST_ROWS:] else "The classes, worst first"
        panels.append(Panel(title, Table(["Class", "Score", "Samples"], rows)))
    if metrics.confusion and metrics.confusion.classes[1:]:
        panels.append(_confusion(metrics.confusion))
    if metrics.worst_samples:
        rows = [
            [
                Cell.of(text[:_LONGEST_TEXT])
                for text in (each.sample, f"{each.value:.3f}", each.expected, each.predicted)
            ]
            for each in metrics.worst_samples
        ]
        panels.append(Panel("The worst samples", Table(["Sample", "Score", "Label", "Answer"], rows)))
    return panels


def _confusion(confusion: Confusion) -> Panel:
    """Of many classes, those that are confused most."""
    counts = np.array(confusion.counts)
    errors = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    shown = sorted(np.argsort(-errors, kind="stable")[:_MOST_ROWS].tolist())
    rows = [
        [
            Cell([Span(str(number), "soft"), Span(confusion.classes[row])]),
            *(Cell.of(f"{counts[row, at]:,}", float(counts[row, at] / max(counts[row].sum(), 1))) for at in shown),
        ]
        for number, row in enumerate(shown, 1)
    ]
    note = f"The {len(shown)} of {len(counts):,} classes that are confused most." if len(shown) < len(counts) else ""
    return Panel("Confusion table", Table(["Label ↓ Answer →", *map(str, range(1, len(shown) + 1))], rows), note)
