"""Outputs that hold a score for each class, as classification and multi-label classification have them."""

import numpy as np

from onnxport.processing import Array
from onnxport.program import Output
from onnxport.tasks.graphs import is_float, row_length


def as_rows(scores: Array) -> Array:
    """Put the classes along the last axis: [C] and [N, C, 1, 1] become [N, C]."""
    if scores.size and scores.shape[2:] == (1,) * (scores.ndim - 2):
        return scores.reshape(len(scores) if scores.ndim > 1 else 1, -1)
    return scores


def probabilities(scores: Array) -> Array:
    """Return the softmax of the scores along the last axis, unless they are probabilities already."""
    if _are_probabilities(scores):
        return scores
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def _are_probabilities(scores: Array) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(-1), 1, atol=0.05))


def top_importance(scores: Array, count: int) -> Array:
    """Return how much each score matters to the best class: the `count` highest do. Classes are along the last axis."""
    count = min(count, scores.shape[-1])
    is_high = scores >= np.partition(scores, -count, -1)[..., -count, None]
    rows = scores.size // scores.shape[-1]
    if _are_probabilities(scores):  # A probability moves with its own size.
        return np.asarray(is_high / (scores + 0.02) / rows)
    return np.asarray(is_high / (count * rows * (float(scores.var(-1).mean()) or 1)))


def ranking(output: Array) -> list[int]:
    """Return the five best classes of the first row. An integer output is the best class itself."""
    if output.dtype.kind != "f":
        return [int(output.flat[0])]
    return [int(label) for label in np.argsort(-as_rows(output)[0], kind="stable")[:5]]


def score_count(port: Output) -> int | None:
    """Return how many classes the output has, or None if it does not say."""
    if not is_float(port):
        return len(port.classes) if port.classes else None
    count = row_length(port)
    return count if isinstance(count, int) else None
