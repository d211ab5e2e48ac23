"""Cutting audio into the chunks that a streaming model takes. Each has `hop` new samples, after some earlier ones."""

import numpy as np

from onnxport.processing.base import Array


def next_chunks(waiting: Array, audio: Array, hop: int, shape: list[int]) -> tuple[Array, Array]:
    """Return the whole chunks in `waiting` and then `audio`, as [count, *shape], and the samples that wait for more."""
    if np.ndim(audio) != 1 or np.asarray(audio).dtype.kind != "f":
        raise ValueError("Audio must be floats with one axis, where full scale is 1.")
    if not np.isfinite(audio).all():  # It would stay in the state for ever.
        raise ValueError("The audio holds samples that are not finite.")
    samples = np.concatenate([waiting, audio]).astype(np.float32, copy=False)
    width = int(np.prod(shape))
    if len(samples) < width:
        return np.zeros([0, *shape], np.float32), samples
    chunks = np.lib.stride_tricks.sliding_window_view(samples, width)[::hop]
    return chunks.reshape(len(chunks), *shape), samples[len(chunks) * hop :].copy()


def all_chunks(audio: Array, hop: int, shape: list[int]) -> Array:
    """Return the chunks of a whole recording. Silence comes before the first, and fills up the last."""
    filled = np.pad(audio, (0, -len(audio) % hop))
    return next_chunks(np.zeros(int(np.prod(shape)) - hop, np.float32), filled, hop, shape)[0]
