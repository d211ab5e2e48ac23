"""The orders in which versions of spconv store a convolution's weight."""

from collections.abc import Sequence

LAYOUTS = {
    "spconv 2.2 (out, k, k, k, in)": (0, 1, 2, 3, 4),
    "spconv 1.x (k, k, k, in, out)": (4, 0, 1, 2, 3),
    "spconv 2.1 (k, k, k, out, in)": (3, 0, 1, 2, 4),
}
"""The transposition that brings each to (out, k, k, k, in). One checkpoint has one layout."""


def shape_under(layout: str, stored: Sequence[int]) -> tuple[int, ...]:
    return tuple(stored[axis] for axis in LAYOUTS[layout]) if len(stored) == 5 else ()
