"""The folder of `run -o`: the names of its files, and which of them may be replaced."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxport.errors import OnnxportError
from onnxport.formats.files import record_file
from onnxport.tasks.results import ResultFile

_RECORD = ".onnxport-run"
"""A line for each file that a run wrote: its SHA-256 and its name."""


class ResultFolder:
    """A file is replaced only if an earlier run wrote it, and it has not changed since.

    Each file is named after its input and its output. No two get one name, and none gets that of an input.
    """

    def __init__(self, folder: Path, inputs: Iterable[Path]) -> None:
        self._folder = folder
        self._record = folder / _RECORD
        self._taken = set(map(_key, inputs))
        self._written_earlier = set(self._record.read_bytes().splitlines()) if self._record.exists() else set()

    def write(self, name: str, files: list[ResultFile]) -> list[str]:
        """Write the files of the input `name`, and return their paths. If one name is not ours, write nothing."""
        return self._write_all({self.reserve(name, file.part, file.suffix, file.folder): file for file in files})

    def write_frame(self, folder: Path, number: int, files: list[ResultFile]) -> list[str]:
        """Write the files of one frame into its video's `folder`, as `write` does."""
        by_path = {
            self._free_path(folder / file.folder, f"{number:06}", file.part, file.suffix): file for file in files
        }
        self._taken -= set(map(_key, by_path))  # No later frame has this number, and a video can have millions.
        return self._write_all(by_path)

    def reserve(self, name: str, part: str, suffix: str, subfolder: str = "") -> Path:
        """Return the path for a file of the input `name`."""
        stem = re.sub(r"\.\w+(?=\[\d+]$|$)", "", name.rpartition("/")[2])
        return self._free_path(self._folder / subfolder, stem, part, suffix)

    @contextmanager
    def drafting(self, path: Path) -> Iterator[Path]:
        """Give a draft to write, which takes the name `path` only if the block ends without an error.

        It is recorded first, so that the next run accepts what a cut one leaves.
        """
        self._require_ours(path)
        before = _modified(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".onnxport-", dir=path.parent) as work:
            draft = Path(work, path.name)
            yield draft
            if _modified(path) != before:  # A video can take hours.
                self._require_ours(path)
            line = self._line(path, draft)
            if line not in self._written_earlier:
                with self._record.open("ab") as record:
                    record.write(b"\n" + line)  # A full disk may have cut the last line short.
            draft.replace(path)

    def _write_all(self, by_path: dict[Path, ResultFile]) -> list[str]:
        for path in by_path:
            self._require_ours(path)
        for path, file in by_path.items():
            with self.drafting(path) as draft:
                file.write(draft)
        return [os.fspath(path) for path in by_path]

    def _free_path(self, folder: Path, stem: str, part: str, suffix: str) -> Path:
        name = ".".join(re.sub(r"[^\w.+-]+", "_", text).strip("._")[:100] for text in (stem, part))
        number = 1
        path = folder / f"{name}{suffix}"
        while (key := _key(path)) in self._taken:
            number += 1
            path = folder / f"{name}.{number}{suffix}"
        self._taken.add(key)
        return path

    def _require_ours(self, path: Path) -> None:
        if not os.path.lexists(path):
            return
        if path.is_symlink() or not path.is_file() or self._line(path, path) not in self._written_earlier:
            raise OnnxportError(
                f"{path} exists, and `onnxport run` did not write it or it has changed since. It was not replaced.",
                "Give -o another folder, or move the file away.",
            )

    def _line(self, path: Path, content: Path) -> bytes:
        return os.fsencode(f"{record_file(content).sha256}  {path.relative_to(self._folder).as_posix()}")


def _key(path: Path) -> str:
    return str(path.resolve()).casefold()


def _modified(path: Path) -> int | None:
    return path.lstat().st_mtime_ns if os.path.lexists(path) else None
