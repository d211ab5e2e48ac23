"""The values of an output that rounding decides, because the source sits on a tie before an ArgMax or a Floor."""

from collections.abc import Sequence

import numpy as np

from onnxport.core.arrays import distance, finite, rms
from onnxport.processing import Array

_FEW = 0.05
"""So small a share of an output can be left out, since a fault does not keep to the places where the source ties."""


def decided_by_ties(expected: Array, actual: Array, answers: Sequence[Array], limit: float) -> Array:
    """A mask. `answers` are the source's own, and then those with its ties decided the other way."""
    answers = [answer for answer in answers if answer.shape == expected.shape]
    reach = limit * rms(finite(expected)) if expected.dtype.kind == "f" else 0

    def same(one: Array, other: Array) -> Array:
        result: Array = (distance(one, other) <= reach) & (np.isfinite(one) == np.isfinite(other))
        return result

    tied = np.zeros(expected.shape, bool)
    for answer in answers[1:]:
        tied |= ~same(answers[0], answer)
    if np.count_nonzero(tied) > _FEW * tied.size:  # Then both sides must give one of the source's answers.
        for side in (expected, actual):
            tied &= np.any([same(side, answer) for answer in answers], axis=0)
    tied &= ~same(expected, actual)
    return tied
