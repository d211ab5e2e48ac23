"""Tasks: what a model's answers are, and how they are compared, scored against labels, printed and drawn."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from onnxport.errors import OnnxportError, did_you_mean
from onnxport.options.parts import load_part

if TYPE_CHECKING:
    from onnxport.tasks.parts import Task

TASKS = {
    "classification": "onnxport.tasks.classification",
    "multi-label-classification": "onnxport.tasks.multi_label",
    "embedding": "onnxport.tasks.embedding",
    "segmentation": "onnxport.tasks.segmentation",
    "detection": "onnxport.tasks.detection",
    "pose": "onnxport.tasks.detection.pose",
    "instance-segmentation": "onnxport.tasks.detection.instances",
    "oriented-detection": "onnxport.tasks.detection.oriented",
    "text-detection": "onnxport.tasks.text_detection",
    "text-recognition": "onnxport.tasks.text_recognition",
    "speech": "onnxport.tasks.speech",
    "voice-activity": "onnxport.tasks.voice_activity",
    "tensors": "onnxport.tasks.tensors",
}
"""What --task takes, and the package or module that defines its `TASK`."""
FALLBACK = "tensors"
_IN_ULTRALYTICS = {"segment": "instance-segmentation", "obb": "oriented-detection"}


def require_task(name: str) -> None:
    if name in _IN_ULTRALYTICS:
        raise OnnxportError(
            f"There is no task {name!r}.", f"For Ultralytics' {name}, give --task {_IN_ULTRALYTICS[name]}"
        )
    if name not in TASKS:
        raise OnnxportError(
            f"There is no task {name!r}.", did_you_mean(name, TASKS, f"The tasks are: {', '.join(TASKS)}")
        )


def find_task(name: str) -> Task:
    """Return the task with this name, importing it on first use. Raise if there is none."""
    require_task(name)
    return _task_in(TASKS[name])


@cache
def _task_in(module: str) -> Task:
    task: Task = load_part(module, "task")
    return task


def all_tasks() -> list[Task]:
    return [find_task(name) for name in TASKS]


def task_with_measure(measure: str | None) -> Task | None:
    """Return the task whose measure has this key, as `--measure` takes it, or this title, as a check records it."""
    return next((task for task in all_tasks() if measure in (task.measure.key, task.measure.title)), None)


def task_with_metric(metric: str) -> Task | None:
    """Return the task whose metric has this name."""
    return next((task for task in all_tasks() if task.metric and task.metric.name == metric), None)


def likely_tasks(shape: Sequence[int | str | None] | None, dtype: str | None) -> list[Task]:
    """Return the tasks that an output could belong to by its shape and type alone, the likeliest first."""
    if shape is None:
        return []
    likelihoods = {task: task.recognizer.likelihood(shape, dtype or "") for task in all_tasks() if task.recognizer}
    return sorted((task for task in likelihoods if likelihoods[task]), key=lambda task: -likelihoods[task])
