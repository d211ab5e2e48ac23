"""Keeping a process's memory level over many samples."""

import ctypes
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_ITEMS_BETWEEN_TRIMS = 16


def trimming_heap(items: Iterable[T]) -> Iterator[T]:
    """glibc cannot reuse onnxruntime's aligned buffers once a small result lies among them: a megabyte a picture."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    for count, item in enumerate(items, 1):
        if trim and count % _ITEMS_BETWEEN_TRIMS == 0:
            trim(0)
        yield item
