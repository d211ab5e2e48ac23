"""What the measures of all detectors share, whether those find boxes or lines of text."""

from collections.abc import Iterable

import numpy as np

from onnxport.processing import Array
from onnxport.tasks.parts import Agreement, OutputPair

_MIN_WEIGHT = 0.02


def weights(scores: Array, threshold: float) -> Array:
    """Return each detection's weight, which grows from near 0 at the score `threshold` to 1 halfway to a score of 1.

    Detections near the threshold come and go in any correct build.
    """
    return np.asarray(np.clip(2 * (scores - threshold) / (1 - threshold), _MIN_WEIGHT, 1), np.float64)


def worst_first(scored: Iterable[tuple[Agreement, OutputPair]]) -> list[tuple[Agreement, OutputPair]]:
    """Return the samples that have detections, sorted by how much weighted agreement they lose."""
    return sorted((each for each in scored if each[0].weight), key=lambda each: (each[0].value - 1) * each[0].weight)
