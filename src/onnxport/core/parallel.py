"""Working through many samples on all cores, with the results in their order."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_FEWEST_ITEMS, _MOST_THREADS = 16, 8
_QUICK_SECONDS = 0.5
"""A slower sample fills the cores through its runtime's own threads, and several at once could fill the memory."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_order(
    function: Callable[[Item], Result], items: Sequence[Item], *, concurrent: bool = True
) -> Generator[Result, None, None]:
    """As `map`. Close it before whatever `function` uses: a few items may be ahead of the caller."""
    threads = min(usable_cores(), _MOST_THREADS)
    if not concurrent or threads == 1 or len(items) < _FEWEST_ITEMS:
        yield from map(function, items)
        return

    def timed(item: Item) -> tuple[Result, float]:
        start = time.monotonic()
        return function(item), time.monotonic() - start

    waiting, running, seconds = iter(items), deque[Future[tuple[Result, float]]](), _QUICK_SECONDS
    pool = ThreadPoolExecutor(threads)
    try:
        for _ in items:
            ahead = 2 * threads if seconds < _QUICK_SECONDS else 1
            running.extend(pool.submit(timed, item) for item in islice(waiting, max(ahead - len(running), 0)))
            result, seconds = running.popleft().result()
            yield result
            del result  # It would stay in memory through the next run.
    finally:
        pool.shutdown(cancel_futures=True)
