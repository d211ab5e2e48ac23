"""The outline of a labelled object, and the pixels that it covers by COCO's rules."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.processing import Array
from onnxport.processing.instance_masks import spans_in


@dataclass(frozen=True)
class Outline:
    polygons: Sequence[Array] = ()
    """Each is [points, 2] as x and y."""
    runs: Array | None = None
    """In place of polygons, COCO's RLE: pixels outside and inside the object in turn, counted down the columns."""

    def spans(self, size: tuple[int, int]) -> Array:
        """Return its pixels as `spans_in` does, for a picture of this height and width."""
        runs = self.runs
        if runs is None:
            from faster_coco_eval.core import mask

            parts = mask.frPyObjects([each.ravel().tolist() for each in self.polygons], *size)
            runs = runs_in(mask.merge(parts)["counts"].decode())
        # Only the columns that the object touches are filled in.
        height = size[0]
        edges = np.cumsum(runs)[: len(runs) // 2 * 2]
        if not len(edges):
            return np.zeros((0, 3), int)
        left, right = edges[0] // height, -(-edges[-1] // height)
        lengths = np.diff(edges, prepend=left * height, append=right * height)
        columns = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(-1, height)
        return spans_in(columns.T, 0, left)


def runs_in(text: str) -> Array:
    """Decode COCO's compressed RLE. Each letter has five bits of a number, and one that says more follow."""
    runs = list[int]()
    number = bits = 0
    for letter in text:
        code = ord(letter) - ord("0")
        number |= (code & 31) << bits
        bits += 5
        if not code & 32 or bits >= 40:
            number -= (1 << bits) if code & 16 else 0
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = bits = 0
    return np.array(runs, np.int64)
