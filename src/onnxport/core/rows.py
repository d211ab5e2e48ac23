"""The rows that a ranked output can have for one sample, when rounding decides its ties."""

from dataclasses import dataclass

from onnxport.processing import Array, Key

Layout = tuple[int, int]
"""How many leading axes of an output count separate lists, as a batch does, and which axis holds the rows of a list."""


@dataclass(frozen=True)
class RowPool:
    layouts: dict[Key, Layout]
    rows: Array
    """[P, 1 + C]: the number of the row's list, and then its values in all the outputs of `layouts`."""
    identities: Array
    """[P]. Variants of one row have the same."""
    orders: Array
    """[runs, most rows]: the identities that each run gave, in order, and then -1. The first run has no noise."""
    others: dict[Key, Array]
    """Each run's value of the outputs that follow the ranking and have no rows, such as a count."""
    is_complete: bool
    """False if so many rows tie that the last runs still brought new ones."""
