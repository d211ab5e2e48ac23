"""Sparse convolution in NumPy: sites are sorted keys, and the work is split into blocks that fit the cache."""

import math
from concurrent.futures import Executor as Pool

import numpy as np

from onnxport.formats.sparse import Rulebook, Sites
from onnxport.formats.sparse.geometry import NOWHERE
from onnxport.processing import Array

_BLOCK = 2048
_OFF_GRID = -(1 << 60)
"""Stays negative when the other two axes are added."""
Line = tuple[int, Array | None, Array]
"""A line of taps: its number, the block's rows that have an input under it (None for all), and those inputs."""


def _key_parts(cells: Array, sites: Sites, axis: int) -> Array:
    return np.where(cells == NOWHERE, _OFF_GRID, cells * math.prod(sites.grid[axis + 1 :]))


def reached_keys(sites: Sites, parent_keys: Array) -> Array:
    """Return the sorted keys of the sites that a strided convolution makes from those of its input."""
    assert sites.parent
    cells = np.unravel_index(parent_keys, sites.parent.grid)
    a, b, c = (_key_parts(sites.candidates(axis), sites, axis).T[:, cells[axis]] for axis in range(3))
    keys = (a[:, None, None] + b[:, None] + c).ravel()
    keys = np.sort(keys[keys >= 0])
    result: Array = keys[np.diff(keys, prepend=-1) > 0]
    return result


class Neighbours:
    """For each block of output rows, the input rows under each line of taps. Row `len(source)` means none."""

    def __init__(self, rulebook: Rulebook, source: Array, target: Array, pool: Pool) -> None:
        self._rulebook = rulebook
        self._pool = pool
        self._count = len(target)
        self._source = np.append(source, np.iinfo(np.int64).max)
        self._parts = [_key_parts(rulebook.taps(axis), rulebook.source, axis).T for axis in range(3)]
        self._blocks = list(pool.map(self._search, (target[at : at + _BLOCK] for at in range(0, len(target), _BLOCK))))

    def _search(self, keys: Array) -> list[Line]:
        cells = np.unravel_index(keys, self._rulebook.target.grid)
        height, across, along = (self._parts[axis][:, cells[axis]] for axis in self._rulebook.axes)
        wanted = (height[:, None, None] + across[:, None] + along).reshape(-1, len(along), len(keys))
        found = np.searchsorted(self._source, wanted)
        none = len(self._source) - 1
        present = self._source.take(found) == wanted
        found = np.where(present, found, none)
        lines: list[Line] = []
        for number, has_input in enumerate(present.any(1)):
            rows = np.flatnonzero(has_input)
            if len(rows) > 0.9 * len(keys):  # Multiplying a few zeros costs less than scattering the rest.
                lines.append((number, None, found[number].T.copy()))
            elif len(rows):
                lines.append((number, rows, found[number].T[rows]))
        return lines

    def convolve(self, features: Array, weight: Array, bias: Array) -> Array:
        padded = np.concatenate([features, np.zeros((1, features.shape[1]), np.float32)])
        matrices = self._rulebook.line_matrices(weight)
        result = np.empty((self._count, len(weight)), np.float32)
        whole_row = np.dtype((np.void, 4 * len(weight)))  # `put` copies these much faster than indexing copies rows.

        def run_block(index: int) -> None:
            block = result[index * _BLOCK : (index + 1) * _BLOCK]
            block[:] = bias
            with np.errstate(all="ignore"):
                for number, rows, inputs in self._blocks[index]:
                    product = padded.take(inputs, 0).reshape(len(inputs), -1) @ matrices[number]
                    if rows is None:
                        block += product
                    else:
                        product += block.take(rows, 0)
                        block.view(whole_row).put(rows, product.view(whole_row))

        list(self._pool.map(run_block, range(len(self._blocks))))
        return result
