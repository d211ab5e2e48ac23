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

_MAX_WAITING_BYTES = 1 << 24
_written_digests: dict[tuple[int, ...], str] = {}
"""The hashes that were taken during writing, by `_file_state`."""


def _file_state(path: Path) -> tuple[int, ...]:
    """Return what tells one state of a file from any other, and survives a move."""
    found = path.stat()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


def record_file(path: Path) -> FileRecord:
    """Return the size and the SHA-256 of a file."""
    if (digest := _written_digests.pop(_file_state(path), None)) is None:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    return FileRecord(size=path.stat().st_size, sha256=digest)


class _HashingWriter(io.BufferedWriter):
    def __init__(self, path: Path, hasher: ThreadPoolExecutor) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.digest = hashlib.sha256()
        self._hasher = hasher
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._waiting_bytes = 0

    def write(self, data: Any) -> int:
        data = bytes(data)  # The caller may reuse a buffer.
        self._waiting.append((self._hasher.submit(self.digest.update, data), len(data)))
        self._waiting_bytes += len(data)
        written = super().write(data)
        while self._waiting_bytes > _MAX_WAITING_BYTES:
            oldest, size = self._waiting.popleft()
            oldest.result()
            self._waiting_bytes -= size
        return written

    def fileno(self) -> int:
        raise io.UnsupportedOperation("Bytes that go straight to the descriptor would not be hashed.")


@contextmanager
def hashed_writing(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing, and hash it on another core meanwhile, so that `record_file` need not read it.

    The file must be written once, from its start to its end.
    """
    with ThreadPoolExecutor(1) as hasher, _HashingWriter(path, hasher) as file:
        yield file
    _written_digests[_file_state(path)] = file.digest.hexdigest()
