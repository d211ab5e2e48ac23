"""Task measures: how far two outputs give the same answer, from 0 to 1."""

import difflib
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from onnxport.core.errors import OnnxportError
from onnxport.core.interface import Task, shape_text
from onnxport.core.steps import Array
from onnxport.verifier.arrays import finite

Measure = Task | Literal["numbers"]
MEASURE_NAMES: dict[Measure, str] = {
    "embedding": "embedding similarity",
    "classes": "top-1 agreement",
    "labels": "label agreement",
    "transcript": "word agreement",
    "numbers": "1 - relative L2",
}


@dataclass(frozen=True)
class Agreement:
    value: float
    beyond_rounding: bool
    """Whether the answers differ by more than rounding within the limit explains."""
    weight: float = 1.0


def measure_for(output: Array, declared: Task | None, chosen: str | None) -> Measure:
    """Without a word from the user or the graph, rows are embeddings if their length is a multiple of 64."""
    if chosen:
        fewest_axes = {"labels": 2, "classes": 1, "embedding": 1}.get(chosen, 0)
        if output.ndim < fewest_axes:
            raise OnnxportError(
                f"--measure {chosen} does not fit an output of shape {shape_text(output.shape)}.", "Choose another."
            )
        return cast("Measure", chosen)
    if declared is None and output.ndim == 2 and output.dtype.kind == "f" and output.shape[1] > 1:
        return "classes" if output.shape[1] % 64 else "embedding"
    return declared or "numbers"


def agreement(task: Task, expected: Array, actual: Array, limit: float) -> Agreement:
    if task == "transcript":
        said, heard = str(expected.item()).split(), str(actual.item()).split()
        value = difflib.SequenceMatcher(None, said, heard, autojunk=False).ratio()
        return Agreement(value, value < 1, weight=len(said) + len(heard) or 1e-9)
    if task == "labels":
        if expected.dtype.kind == "f":  # Scores, with the classes along axis 1.
            expected, actual = expected.argmax(1), actual.argmax(1)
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
    """The mean cosine of the rows."""
    first, second = (rows.reshape(len(rows) if rows.ndim > 1 else 1, -1) for rows in (expected, actual))
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    both_zero = ~first.any(1) & ~second.any(1)
    cosines = np.divide((first * second).sum(1), lengths, out=both_zero.astype(float), where=lengths > 0)
    return min(1.0, float(cosines.mean()))
