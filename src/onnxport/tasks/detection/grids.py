"""The grids of cells over which a dense head gives its boxes."""

from functools import cache
from itertools import combinations

import numpy as np

from onnxport.core.arrays import correlation
from onnxport.processing import Array
from onnxport.processing.decoders import Size, grid_cells

_STRIDES = (2, 4, 8, 16, 32, 64, 128)
_MOST_ANCHORS = 9


@cache
def strides_for(cells: int, size: Size) -> list[int] | None:
    """The levels that have so many cells between them. Of several, the fewest."""
    counts = {stride: -(-size[0] // stride) * -(-size[1] // stride) for stride in _STRIDES}
    subsets = (each for count in range(1, 7) for each in combinations(_STRIDES, count))
    return next((list(each) for each in subsets if sum(counts[stride] for stride in each) == cells), None)


def cell_centers(size: Size, stride: int) -> Array:
    return np.asarray((grid_cells(size, [stride])[0] + 0.5) * stride)


def anchors_on_a_grid(centers: Array, size: Size) -> int | None:
    """How many of these x and y each cell has, if they run through the levels row by row."""
    for anchors in range(1, _MOST_ANCHORS + 1):
        strides = strides_for(len(centers) // anchors, size) if len(centers) % anchors == 0 else None
        if strides is None:
            continue
        levels = [cell_centers(size, stride) for stride in strides]
        by_anchor = np.concatenate([np.tile(level, (anchors, 1)) for level in levels])
        by_cell = np.concatenate(levels).repeat(anchors, 0)
        for grid in (by_anchor, by_cell):
            if all(correlation(centers[:, axis], grid[:, axis]) > 0.8 for axis in (0, 1)):
                return anchors
    return None
