"""The SHA-256 of a file: taken on another core while we write it, or else by reading it."""

import hashlib
import io
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from onnxport.core.manifest import FileRecord

_MOST_WAITING_BYTES = 1 << 24
_written: dict[tuple[int, ...], str] = {}
"""By what tells one state of a file from any other, and survives a move."""


def _state(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


def record_file(path: Path) -> FileRecord:
    if (digest := _written.pop(_state(path), None)) is None:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    return FileRecord(size=path.stat().st_size, sha256=digest)


class _HashingWriter(io.BufferedWriter):
    def __init__(self, path: Path, hasher: ThreadPoolExecutor) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.digest, self._hasher = hashlib.sha256(), hasher
        self._waiting, self._waiting_bytes = deque[tuple[Future[None], int]](), 0

    def write(self, data: Any) -> int:
        data = bytes(data)  # The caller may reuse a buffer.
        self._waiting.append((self._hasher.submit(self.digest.update, data), len(data)))
        self._waiting_bytes += len(data)
        written = super().write(data)
        while self._waiting_bytes > _MOST_WAITING_BYTES:
            oldest, size = self._waiting.popleft()
            oldest.result()
            self._waiting_bytes -= size
        return written

    def fileno(self) -> int:
        raise io.UnsupportedOperation("Bytes that go straight to the descriptor would not be hashed.")


@contextmanager
def hashed_writing(path: Path) -> Iterator[BinaryIO]:
    """For a file that is written once, from its start to its end. `record_file` then need not read it."""
    with ThreadPoolExecutor(1) as hasher, _HashingWriter(path, hasher) as file:
        yield file
    _written[_state(path)] = file.digest.hexdigest()
