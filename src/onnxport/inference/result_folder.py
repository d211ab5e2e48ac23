"""The folder of `run -o`. A file in it is replaced only if an earlier run wrote it, and it has not changed since."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxport.errors import OnnxportError
from onnxport.formats.files import record_file
from onnxport.formats.npy import write_npy
from onnxport.tasks.results import Result, ResultFile

RECORD = ".onnxport-run"
"""A line for each file that a run wrote: its SHA-256 and its name."""


class ResultFolder:
    """Names each file after its input and its output. No two get one name, and none gets that of an input."""

    def __init__(self, folder: Path, inputs: Sequence[Path]) -> None:
        self._folder, self._record = folder, folder / RECORD
        self._taken = {str(path.resolve()).casefold() for path in inputs}
        self._written = set(self._record.read_bytes().splitlines()) if self._record.exists() else set()

    def write(self, result: Result, files: list[ResultFile]) -> list[str]:
        """Write the result's outputs and `files`, and return their paths. If one name is not ours, write nothing."""
        stem = re.sub(r"\.\w+(?=\[\d+]$|$)", "", result.name.rpartition("/")[2])
        arrays = {key: value.astype(str) if value.dtype == object else value for key, value in result.outputs.items()}
        outputs = [ResultFile(str(key), ".npy", partial(write_npy, array=value)) for key, value in arrays.items()]
        by_path = {self._free_path(stem, file): file for file in [*outputs, *files]}
        for path in by_path:
            self._require_ours(path)
        for path, file in by_path.items():
            self._write_whole(path, file)
        return [os.fspath(path) for path in by_path]

    def _free_path(self, stem: str, file: ResultFile) -> Path:
        name, number = ".".join(re.sub(r"[^\w.+-]+", "_", text).strip("._")[:100] for text in (stem, file.part)), 1
        folder = self._folder / file.folder
        path = folder / f"{name}{file.suffix}"
        while (key := str(path.resolve()).casefold()) in self._taken:
            path = folder / f"{name}.{(number := number + 1)}{file.suffix}"
        self._taken.add(key)
        return path

    def _require_ours(self, path: Path) -> None:
        if not os.path.lexists(path):
            return
        if path.is_symlink() or not path.is_file() or self._line(path, path) not in self._written:
            raise OnnxportError(
                f"{path} exists, and `onnxport run` did not write it or it has changed since. It was not replaced.",
                "Give -o another folder, or move the file away.",
            )

    def _write_whole(self, path: Path, file: ResultFile) -> None:
        """Recorded before it takes its name, so that a run that is cut short leaves nothing that the next refuses."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".onnxport-", dir=path.parent) as work:
            file.write(draft := Path(work, path.name))
            if (line := self._line(path, draft)) not in self._written:
                with self._record.open("ab") as record:
                    record.write(b"\n" + line)  # A full disk may have cut the last line short.
                self._written.add(line)
            draft.replace(path)

    def _line(self, path: Path, content: Path) -> bytes:
        return os.fsencode(f"{record_file(content).sha256}  {path.relative_to(self._folder).as_posix()}")
