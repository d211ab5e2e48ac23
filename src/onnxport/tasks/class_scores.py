"""Outputs that hold a score for each class, as classification and multi-label classification have them."""

import numpy as np

from onnxport.processing import Array
from onnxport.program import Output
from onnxport.tasks.graphs import is_float, row_length


def as_rows(scores: Array) -> Array:
    """With the classes along the last axis: [C] and [N, C, 1, 1] become [N, C]."""
    if scores.size and scores.shape[2:] == (1,) * (scores.ndim - 2):
        return scores.reshape(len(scores) if scores.ndim > 1 else 1, -1)
    return scores


def ranking(output: Array) -> list[int]:
    """The five best classes of the first row. An integer output is the best one itself."""
    if output.dtype.kind != "f":
        return [int(output.flat[0])]
    return [int(label) for label in np.argsort(-as_rows(output)[0], kind="stable")[:5]]


def score_count(port: Output) -> int | None:
    """How many classes the output has, if it says so."""
    count = row_length(port) if is_float(port) else len(port.classes or ()) or None
    return count if isinstance(count, int) else None
