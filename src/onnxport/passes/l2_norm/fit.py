"""Deciding from inputs and outputs alone whether a function is an L2 norm, and if not, what it is."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxport.passes.l2_norm.tail import Trial
from onnxport.processing import Array, L2Normalize
from onnxport.processing.tensor import USUAL_EPSILON, Guard

_MAX_EPSILON = 1e-4
_SHORTEST_THAT_MUST_FIT = 1e-3


def fit(trials: Sequence[Trial], constants: Sequence[float]) -> L2Normalize | str | None:
    """Return the step that does what the trials show, or why a look-alike is no L2 norm, or None if it is neither.

    `constants` are the numbers that could be its epsilon.
    """
    if not trials:
        return None
    shape = trials[0].after.shape
    for axis in _embedding_axes(shape):
        best: tuple[int, float, L2Normalize] | None = None
        for constant, guard, epsilon in _guards(constants):
            step = _scaled(L2Normalize(axis=axis, epsilon=epsilon, guard=guard), trials)
            misses = [trial.length for trial in trials if not _close(step.apply(trial.before), trial)]
            if max(misses, default=0) < _SHORTEST_THAT_MUST_FIT:
                cost = len(misses) + len(trials) * (0.0 in misses)
                if best is None or cost < best[0]:
                    best = cost, constant, step
        if best is not None:
            _, constant, step = best
            if constant > _MAX_EPSILON:
                return f"its epsilon or lower clip, {constant:g}, is too large to be a mere guard against zero"
            return step
    return _look_alike([trial for trial in trials if trial.length >= 7])


def _embedding_axes(shape: tuple[int, ...]) -> list[int]:
    """The channel axis, first or last, or the only axis of an embedding that has any length."""
    long = [axis for axis, size in enumerate(shape) if size > 1 and (axis or len(shape) == 1)]
    return long if len(long) == 1 else [axis for axis in long if axis in (1, len(shape) - 1)]


def _guards(constants: Sequence[float]) -> Iterator[tuple[float, Guard, float]]:
    """Yield each way to guard against zero: the graph's constant, how it is used, and the step's epsilon."""
    yield USUAL_EPSILON, "max", USUAL_EPSILON
    yield 0.0, "max", 0.0
    for constant in constants:
        yield constant, "max", constant
        yield constant, "max", float(f"{math.sqrt(constant):.7g}")  # Clipped before the root.
        yield constant, "add", constant
        yield constant, "add_to_square", constant


def _scaled(step: L2Normalize, trials: Sequence[Trial]) -> L2Normalize:
    """The step with the scale that fits best, in as few digits as the measurement supports."""
    unit, after = step.apply(trials[0].before).astype(np.float64), trials[0].after.astype(np.float64)
    with np.errstate(all="ignore"):
        scale = float(np.sum(unit * after) / np.sum(unit * unit))
    if not math.isfinite(scale) or scale == 0:
        return step
    rounded = (float(f"{scale:.{digits}g}") for digits in range(1, 9))
    precise = _tolerance(trials[0]) / 10
    return step.model_copy(update={"scale": next(s for s in rounded if abs(s - scale) <= precise * abs(scale))})


def _tolerance(trial: Trial) -> float:
    return 4e-3 if min(trial.before.itemsize, trial.after.itemsize) < 4 else 1e-5


def _close(expected: Array, trial: Trial) -> bool:
    with np.errstate(all="ignore"):
        margin = _tolerance(trial) * np.abs(np.nan_to_num(expected)).max() + np.finfo(trial.after.dtype).tiny
        return bool(np.allclose(trial.after, expected, rtol=0, atol=margin, equal_nan=True))


def _look_alike(trials: Sequence[Trial]) -> str | None:
    """Name the operation that the trials show, if it is one that people mistake for an L2 norm."""
    if not trials:
        return None
    # The trials are stacked along a new first axis, so every axis below is one further on.
    x = np.stack([trial.before for trial in trials]).astype(np.float64)
    y = np.stack([trial.after for trial in trials]).astype(np.float64)
    if x.ndim < 2 or _proportional(x, y):
        return None
    guesses: list[tuple[str, Array]] = []
    every = tuple(range(1, x.ndim))
    right = [axis + 1 for axis in _embedding_axes(x.shape[1:])]
    with np.errstate(all="ignore"):
        for axis in right:
            norm = np.linalg.norm(x, axis=axis, keepdims=True)
            centred = x - x.mean(axis, keepdims=True)
            guesses += {
                "it is an L1 normalisation": x / np.abs(x).sum(axis, keepdims=True),
                "the operands are swapped: it divides the norm by the tensor": norm / x,
                "it multiplies by the norm": x * norm,
                "it divides by the squared norm": x / norm**2,
                "it subtracts the mean first, as LayerNorm does": centred / centred.std(axis, keepdims=True),
            }.items()
        single_axes = [(axis,) for axis in every]
        for axes in (*single_axes, every[2:], every[1:], every):
            long = [axis for axis in axes if x.shape[axis] > 1]
            if not axes or (len(long) == 1 and long[0] in right):
                continue
            which = "the batch axis" if 1 in axes else "axis " + " and ".join(str(axis - 1) for axis in axes)
            norm = np.sqrt(np.sum(x * x, axis=axes, keepdims=True))
            guesses.append((f"it normalises over {which}, not along the embedding", x / norm))
    return next((reason for reason, guess in guesses if _proportional(guess, y)), None)


def _proportional(guess: Array, actual: Array) -> bool:
    with np.errstate(all="ignore"):
        scale = np.sum(guess * actual) / np.sum(guess * guess)
        return bool(np.linalg.norm(scale * guess - actual) <= 2e-3 * np.linalg.norm(actual))
