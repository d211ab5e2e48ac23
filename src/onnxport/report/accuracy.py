"""Accuracy against labels, as the sentences and tables that the terminal and the HTML report share."""

from string import ascii_uppercase

import numpy as np

from onnxport.core.manifest import VerificationResult
from onnxport.core.messages import counted, in_brackets
from onnxport.core.panels import Cell, Panel, Span, Table
from onnxport.core.records import AcceptRates, Confusion, Metrics
from onnxport.precision import Precision
from onnxport.tasks import task_with_metric

_MAX_ROWS = 10
_LONGEST_TEXT = 200
_ROOM_FOR_HEADINGS = 30
SIDES = ("the source", "the export")


def metric_title(metric: str) -> str:
    """Return the title of the metric with this name, such as "top-1 accuracy" for "top1"."""
    task = task_with_metric(metric)
    return task.metric.title if task and task.metric else metric


def accuracy_text(result: VerificationResult, sides: tuple[str, str] = SIDES) -> str:
    """Return the accuracy of both sides and the loss, for a result that has an accuracy."""
    accuracy = result.accuracy
    assert accuracy
    source = "" if accuracy.source is None else f"{accuracy.source:.4f} for {sides[0]} and "
    samples = counted(accuracy.samples, "labelled sample")
    export = f"{accuracy.bundle:.4f} for {sides[1]}{in_brackets(accuracy.bundle_interval)}"
    text = f"On {samples}, the {metric_title(accuracy.metric)} is {source}{export}."
    if accuracy.drop is not None and accuracy.drop_interval:
        is_fp32 = all(check.precision is Precision.FP32 for check in result.checks)
        if round(accuracy.drop, 4) > 0:
            text += f" The loss is {accuracy.drop:.4f}{in_brackets(accuracy.drop_interval)}."
        else:
            text += " There is no loss on these samples."
            # In fp32 the tensors decide, and the interval only says how few the samples are.
            if not is_fp32 and (highest := round(accuracy.drop_interval[1], 3)) > 0:
                text += f" On other data, the loss could be up to {highest:g} (95% interval)."
    if accuracy.previous is not None:
        text += f" The earlier bundle in this folder had {accuracy.previous:.4f} on the same samples."
    return text


def accept_rate_lines(rates: AcceptRates | None) -> list[str]:
    """Return what each false accept rate gives, for a model that tells identities apart."""
    if rates is None:
        return []
    lines = [
        f"At a false accept rate of {100 * each.far:g}%, the true accept rate is {each.tar:.2%}, "
        f"with a cosine threshold of {each.threshold:.9g}."
        for each in rates.points
    ]
    pairs = f"{counted(rates.genuine_pairs, 'genuine pair')} and {counted(rates.impostor_pairs, 'impostor pair')}"
    too_few = " That is too few to measure a false accept rate of 0.1%." if len(lines) < 2 else ""
    return [*lines, f"The samples give {pairs}.{too_few}"]


def further_metrics_text(metrics: Metrics) -> str:
    """Return the further metrics and the score of chance, in one line."""
    values = {**(metrics.model_extra or {}), "random guessing": metrics.chance}
    return ", ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in values.items())


def accuracy_tables(metrics: Metrics) -> list[Panel]:
    """Return the tables of the worst classes, of the confusions and of the worst samples, where there are any."""
    panels = []
    if classes := metrics.classes[:_MAX_ROWS]:
        rows = [[Cell.of(each.name), Cell.of(f"{each.value:.3f}"), Cell.of(f"{each.samples:,}")] for each in classes]
        title = "The worst classes" if len(metrics.classes) > _MAX_ROWS else "The classes, worst first"
        panels.append(Panel(title, Table(["Class", "Accuracy", "Samples"], rows)))
    if metrics.confusion and len(metrics.confusion.classes) > 1:
        panels.append(_confusion(metrics.confusion))
    if worst := metrics.worst_samples:
        columns = {
            "Sample": [each.sample for each in worst],
            "Score": [f"{each.value:.3f}" for each in worst] if any(each.value for each in worst) else [],
            "Label": [each.expected for each in worst],
            "Answer": [each.predicted for each in worst],
        }
        shown = {heading: texts for heading, texts in columns.items() if texts}
        rows = [[Cell.of(text[:_LONGEST_TEXT]) for text in row] for row in zip(*shown.values(), strict=True)]
        panels.append(Panel("The worst samples", Table(list(shown), rows)))
    return panels


def _confusion(confusion: Confusion) -> Panel:
    """Return the confusion table. Of many classes, it shows those that are confused most."""
    counts = np.array(confusion.counts)
    errors = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    shown = sorted(np.argsort(-errors, kind="stable")[:_MAX_ROWS].tolist())
    names = [confusion.classes[at] for at in shown]
    # Long names head the rows, and letters stand for them above the columns.
    headings = names if sum(map(len, names)) <= _ROOM_FOR_HEADINGS else list(ascii_uppercase[: len(names)])
    rows = [
        [
            Cell([Span(name)] if heading == name else [Span(heading, "soft"), Span(name)]),
            *(Cell.of(f"{counts[row, at]:,}", float(counts[row, at] / max(counts[row].sum(), 1))) for at in shown),
        ]
        for heading, name, row in zip(headings, names, shown, strict=True)
    ]
    note = f"The {len(shown)} of {len(counts):,} classes that are confused most." if len(shown) < len(counts) else ""
    return Panel("Confusion matrix", Table(["Label ↓ Answer →", *headings], rows), note)
