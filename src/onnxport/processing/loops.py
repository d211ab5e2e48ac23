"""What a for-each does beside its body: it starts and carries the state, and stacks the results."""

import numpy as np

from onnxport.processing.base import Array


def zeros(shape: list[int], dtype: str) -> Array:
    return np.zeros(shape, dtype)


def copy_of(value: Array) -> Array:
    """A runtime may write its next outputs into the same memory."""
    return np.array(value)


def carry_state(state: Array, output: Array) -> Array:
    """Return the state for the next pass. In C, it takes the memory of `state`."""
    return np.array(output, state.dtype)


def stack_rows(rows: list[Array], shape: list[int], dtype: str) -> Array:
    """`shape` and `dtype` are those of a row, for a for-each that had no pass."""
    return np.stack(rows) if len(rows) else np.zeros([0, *shape], dtype)


def join_rows(rows: list[Array], columns: int) -> Array:
    """Put the tables of all passes into one, as float32. Each row starts with the number of its pass."""
    tables = [np.column_stack([np.full(len(table), index), table]) for index, table in enumerate(rows)]
    return np.concatenate([np.zeros((0, 1 + columns)), *tables]).astype(np.float32)


def rows_of_pass(joined: Array, index: int) -> Array:
    """Return the table that one pass has given to `join_rows`."""
    return np.asarray(joined[joined[:, 0] == index, 1:])
