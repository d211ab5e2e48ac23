"""Task measures: how far two outputs give the same answer, from 0 to 1."""

import difflib
from dataclasses import dataclass

import numpy as np

from onnxport.core.interface import Task
from onnxport.core.steps import Array
from onnxport.verifier.channels import finite

MEASURE_NAMES: dict[Task, str] = {
    "embedding": "embedding similarity",
    "classes": "top-1 agreement",
    "labels": "label agreement",
    "transcript": "word agreement",
}


@dataclass(frozen=True)
class Agreement:
    value: float
    beyond_rounding: bool
    """Whether the answers differ by more than rounding within the limit explains."""


def task_for(output: Array, declared: Task | None) -> Task | None:
    """Rows of numbers are compared as class scores unless they are known to be something else."""
    if declared is None and output.ndim == 2 and output.dtype.kind == "f" and output.shape[1] > 1:
        return "classes"
    return declared


def agreement(task: Task, expected: Array, actual: Array, limit: float) -> Agreement:
    if task == "transcript":
        value = _word_agreement(str(expected.item()), str(actual.item()))
        return Agreement(value, value < 1)
    if task == "labels":
        wrong = int(np.count_nonzero(expected != actual))
        ties = min(3, expected.size // 1000)  # Among thousands of labels, rounding decides a few.
        return Agreement(1 - wrong / expected.size, wrong > limit * expected.size + ties)
    if task == "embedding":
        return Agreement(_similarity(finite(expected), finite(actual)), False)
    scores = finite(expected)
    chosen = np.take_along_axis(scores, finite(actual).argmax(-1)[..., None], -1)[..., 0]
    behind = scores.max(-1) - chosen
    # Measured against the spread, as an offset that all scores share would hide a changed winner.
    tie = np.maximum(10 * limit * scores.std(-1), limit / 10 * np.abs(scores).max(-1))
    return Agreement(float(np.mean(behind == 0)), bool(np.any(behind > tie)))


def _similarity(expected: Array, actual: Array) -> float:
    """The lowest cosine of any row."""
    first, second = (rows.reshape(len(rows) if rows.ndim > 1 else 1, -1) for rows in (expected, actual))
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    both_zero = ~first.any(1) & ~second.any(1)
    cosines = np.divide((first * second).sum(1), lengths, out=both_zero.astype(float), where=lengths > 0)
    return min(1.0, float(cosines.min()))


def _word_agreement(expected: str, actual: str) -> float:
    return difflib.SequenceMatcher(None, expected.split(), actual.split(), autojunk=False).ratio()
