"""Progress goes through `logging`: INFO says what is being done, DEBUG passes on vendor output."""

import logging
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
log = logging.getLogger("onnxport")


def with_progress(doing: str, items: Sequence[T]) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        log.info("%s", doing, extra={"count": f"{number}/{len(items)}"})
        yield item
