"""Answers with which agreeing proves nothing."""

import math
from collections.abc import Sequence

import numpy as np

from onnxport.core.arrays import distance, finite, peak, rms
from onnxport.processing import Array

CONSTANT = "it is the same for every input"
ALL_ZERO = "it is all zero for every input"
BELOW_THE_ERROR = "it varies less from input to input than it differs between the two models"
_LAST_DIGITS = 2.0**-21


def is_text(output: Array) -> bool:
    """Whether the output is one text, as a speech recogniser gives it."""
    return output.dtype.kind == "U" and not output.ndim


def why_uninformative(answers: Sequence[Array], errors: Sequence[float], *, faint: bool = False) -> str | None:
    """Return why agreeing with the reference's `answers` proves nothing, or None if it does prove something.

    `errors` holds the candidate's root mean square error for each answer. `faint` answers are lost in rounding.
    """
    if is_text(answers[0]):
        return None if any(answer.item() for answer in answers) else "no words are recognised in any recording"
    if not any(answer.size for answer in answers):
        return "it is empty for every input"
    if answers[0].dtype.kind not in "fiub":
        return CONSTANT if len({str(answer.tolist()) for answer in answers}) < 2 else None
    if not any(np.isfinite(answer).any() for answer in answers):
        return "it is never finite"
    if not any(finite(answer).any() for answer in answers):
        return ALL_ZERO
    if not (variation := _variation(answers)):
        return CONSTANT if len(answers) > 1 else "one input cannot show that it varies"
    if faint:
        largest = max(peak(finite(answer)) for answer in answers)
        return f"it never exceeds {largest:.2g}, which is too close to the rounding of a probability"
    if answers[0].dtype == np.float32 and _varies_by_rounding_alone(answers):
        return "it varies from input to input only in its last digits"
    if errors and variation < 2 * float(np.median(errors)):
        return BELOW_THE_ERROR
    return None


def _varies_by_rounding_alone(answers: Sequence[Array]) -> bool:
    """Whether the answers differ only in their last digits, as a probability does that is stuck at 1."""
    first = answers[0]
    return all(
        answer.shape == first.shape and np.allclose(answer, first, rtol=_LAST_DIGITS, atol=0, equal_nan=True)
        for answer in answers
    )


def _variation(answers: Sequence[Array]) -> float:
    """Return the largest difference from the first answer. Answers of other shapes are compared where they overlap."""
    filled = (answer for answer in answers if answer.size)
    first = next(filled)
    largest = 0.0
    for answer in filled:
        if answer.ndim == first.ndim:
            overlap = tuple(slice(min(sizes)) for sizes in zip(answer.shape, first.shape, strict=True))
            one, other = np.asarray(answer[overlap]), np.asarray(first[overlap])
            if both := np.count_nonzero(np.isfinite(one) & np.isfinite(other)):
                largest = max(largest, rms(distance(one, other)) * math.sqrt(one.size / both))
    return largest
