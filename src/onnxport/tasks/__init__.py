"""Tasks: what a model's answers are, and how they are compared, scored against labels, printed and drawn."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from onnxport.errors import OnnxportError, did_you_mean

if TYPE_CHECKING:
    from onnxport.tasks.base import Task

TASKS = {
    "classification": "onnxport.tasks.classification",
    "multi-label-classification": "onnxport.tasks.classification.multi_label",
    "embedding": "onnxport.tasks.embedding",
    "segmentation": "onnxport.tasks.segmentation",
    "detection": "onnxport.tasks.detection",
    "speech": "onnxport.tasks.speech",
    "tensors": "onnxport.tasks.tensors",
}
"""What --task takes, and the module that defines its `TASK`."""
FALLBACK = "tensors"


def find_task(name: str) -> Task:
    if name not in TASKS:
        raise OnnxportError(
            f"There is no task {name!r}.",
            did_you_mean(name, TASKS, f"The tasks are: {', '.join(TASKS)}"),
        )
    task: Task = import_module(TASKS[name]).TASK
    return task


def all_tasks() -> list[Task]:
    return [find_task(name) for name in TASKS]


def task_with_measure(measure: str | None) -> Task | None:
    """By the measure's key, as `--measure` takes it, or by its name, as a check records it."""
    return next((task for task in all_tasks() if measure in (task.measure, task.measure_name)), None)


def task_with_metric(metric: str) -> Task | None:
    return next((task for task in all_tasks() if task.metric and task.metric.name == metric), None)


def likely_tasks(shape: Sequence[int | str | None] | None, dtype: str | None) -> list[Task]:
    """The tasks that an output could belong to, for all that its shape says. The first is the guess."""
    likely = [task for task in all_tasks() if shape is not None and task.likelihood(shape, dtype or "")]
    return sorted(likely, key=lambda task: -task.likelihood(shape or (), dtype or ""))
