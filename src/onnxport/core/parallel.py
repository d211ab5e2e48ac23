"""Working through many samples: on all cores, with the results in their order, and with the memory kept level."""

import ctypes
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MIN_ITEMS = 16
_MAX_THREADS = 8
_QUICK_SECONDS = 0.5
"""A slower sample fills the cores through its runtime's own threads, and several at once could fill the memory."""

_ITEMS_BETWEEN_TRIMS = 16


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    concurrent: bool = True,
    quick_seconds: float = _QUICK_SECONDS,
) -> Generator[Result, None, None]:
    """Apply `function` to each item on several threads, and yield the results in order.

    Without `concurrent`, it stays on the caller's thread. Close the generator before closing whatever `function` uses:
    a few items may be running ahead of the caller. Items that take `quick_seconds` or longer run one at a time.
    """
    threads = min(usable_cores(), _MAX_THREADS)
    if not concurrent or threads == 1 or len(items) < _MIN_ITEMS:
        yield from map(function, items)
        return

    def timed(item: Item) -> tuple[Result, float]:
        start = time.monotonic()
        return function(item), time.monotonic() - start

    waiting = iter(items)
    running = deque[Future[tuple[Result, float]]]()
    seconds = quick_seconds
    pool = ThreadPoolExecutor(threads)
    try:
        for _ in items:
            ahead = 2 * threads if seconds < quick_seconds else 1
            running.extend(pool.submit(timed, item) for item in islice(waiting, max(ahead - len(running), 0)))
            result, seconds = running.popleft().result()
            yield result
            del result  # It would stay in memory through the next run.
    finally:
        pool.shutdown(cancel_futures=True)


def trimming_heap(items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items, and give freed memory back to the system every few of them.

    glibc cannot reuse onnxruntime's aligned buffers once a small result lies among them: a megabyte a picture.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    for count, item in enumerate(items, 1):
        if trim and count % _ITEMS_BETWEEN_TRIMS == 0:
            trim(0)
        yield item
