"""What holds for any file: telling a broken download from a model, hashing, and replacing atomically."""

import hashlib
import io
import json
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from onnxport.core.manifest import FileRecord
from onnxport.errors import OnnxportError

_CHUNK = 1 << 20


def head(path: Path, size: int = 512) -> bytes:
    """Return the first `size` bytes of a file."""
    with path.open("rb") as file:
        return file.read(size)


def require_content(path: Path, expected: str = "a model") -> None:
    """Refuse what a failed download leaves in place of a file. `expected` names what the file should be."""
    if path.is_symlink() and not path.exists():
        raise OnnxportError(f"{path} is a link to {os.readlink(path)}, which does not exist.", "Fetch it again.")
    if not path.exists():
        raise OnnxportError(f"{path} does not exist.", "Check the path.")
    if not path.is_file():
        raise OnnxportError(f"{path} is not a file, so it is not {expected}.", "Name the file itself.")
    start = head(path)
    if not start:
        raise OnnxportError(f"{path} is empty (0 bytes), not {expected}.", "Download or export it again.")
    if start.startswith(b"version https://git-lfs"):
        raise OnnxportError(
            f"{path} is a Git LFS pointer ({path.stat().st_size} bytes), not {expected}.",
            "Fetch the file with: git lfs pull",
        )
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise OnnxportError(
            f"{path} is an HTML page, not {expected}.",
            "Download the file again from its direct (raw) link, and sign in first if the site needs it.",
        )


def read_text(path: Path) -> str:
    """Read a file that a person typed or saved: UTF-8 or UTF-16, with any line ends."""
    raw = path.read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeError:
        raise OnnxportError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None


def copy_range(source: Path, offset: int, length: int, out: BinaryIO) -> None:
    """Copy `length` bytes of `source`, from `offset` on, to `out`."""
    with source.open("rb") as file:
        file.seek(offset)
        while length:
            chunk = file.read(min(length, _CHUNK))
            if not chunk:
                raise OnnxportError(f"{source} became shorter while it was being read.", "Try again.")
            out.write(chunk)
            length -= len(chunk)


def short_names(paths: Iterable[Path]) -> dict[Path, str]:
    """Map each absolute path to the file's name, with as much of the folder as it takes to tell the files apart."""
    unique = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))
    if len({path.name for path in unique}) == len(unique):
        return {path: path.name for path in unique}
    shared = os.path.commonpath(unique)
    return {path: path.relative_to(shared).as_posix() for path in unique}


def record_files(paths: Iterable[Path]) -> dict[str, FileRecord]:
    """Return the size and the hash of each file, by its short name."""
    names = short_names(paths)
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names.values(), pool.map(record_file, names), strict=True))


def record_named(folder: Path, names: Iterable[str]) -> dict[str, FileRecord]:
    """Return the size and the hash of the files with these paths in `folder`, by those paths."""
    paths = {name: folder / name for name in names}
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(paths, pool.map(record_file, paths.values()), strict=True))


def paths_in(folder: Path) -> list[str]:
    """Return the paths of all files in and below a folder, relative to it."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


@contextmanager
def exclusive(folder: Path, busy: str) -> Iterator[None]:
    """Lock a hidden working folder. What a killed owner left in it is still there on entry.

    `busy` names what is being written, for the message if another process holds the lock.
    """
    folder.mkdir(exist_ok=True)
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
    except (Timeout, FileNotFoundError):
        raise OnnxportError(f"Another onnxport is writing to {busy}.", "Wait for it to end.") from None
    try:
        yield
    finally:
        # Unlinked while held, so that nobody can come to hold a lock on a file that is about to go.
        with suppress(OSError):
            (folder / "lock").unlink()
        lock.release()
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` only once it is complete."""
    work = path.with_name(f".{path.name}.onnxport")
    with exclusive(work, str(path)):
        draft = work / "draft"
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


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
