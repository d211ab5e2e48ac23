"""The orders in which versions of spconv store a convolution's weight."""

from collections.abc import Sequence

LAYOUTS = {
    "spconv 2.2 (out, k, k, k, in)": (0, 1, 2, 3, 4),
    "spconv 1.x (k, k, k, in, out)": (4, 0, 1, 2, 3),
    "spconv 2.1 (k, k, k, out, in)": (3, 0, 1, 2, 4),
}
"""How versions of spconv store a weight, each with its transposition to (out, k, k, k, in). A checkpoint has one."""


def shape_under(layout: str, stored: Sequence[int]) -> tuple[int, ...]:
    """Return a weight's shape as (out, k, k, k, in) if it was stored in `layout`, or () if it does not have five axes."""
    return tuple(stored[axis] for axis in LAYOUTS[layout]) if len(stored) == 5 else ()
