"""What a for-each does beside its body: it starts and carries the state, and stacks the results."""

import numpy as np

from onnxport.processing.base import Array


def zeros(shape: list[int], dtype: str) -> Array:
    return np.zeros(shape, dtype)


def copy_of(value: Array) -> Array:
    """A runtime may write its next outputs into the same memory."""
    return np.array(value)


def stack_rows(rows: list[Array], shape: list[int], dtype: str) -> Array:
    """`shape` and `dtype` are those of a row, for a for-each that had no pass."""
    return np.stack(rows) if len(rows) else np.zeros([0, *shape], dtype)
