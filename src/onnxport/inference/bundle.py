"""What `onnxport.load` returns."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from onnxport.bundles import open_manifest
from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.inference.session import Session
from onnxport.options.commands import RunOptions
from onnxport.tasks.results import Result


class Bundle:
    """A bundle in the runtime of this machine. It stays loaded until it is closed or dropped."""

    def __init__(self, folder: Path, options: RunOptions | None = None) -> None:
        self.path, self.manifest = folder, open_manifest(folder)
        self._session = Session(folder, self.manifest, options)
        self.file, self.runtime = self._session.candidate.file, self._session.candidate.runner.runtime
        self.warnings = self._session.job.warnings

    def run(self, given: Any) -> Result:
        """One input: a file, an array, or a dict with an array for each of the model's inputs."""
        if not isinstance(given, str | os.PathLike):
            return self._session.result(Sample("the array", self._session.reader.from_arrays(given)))
        first, *others = self._session.samples([Path(given)])
        if others:
            raise OnnxportError(f"{given} holds {1 + len(others)} inputs.", "Use run_all, which gives each result.")
        return self._session.result(first)

    def run_all(self, *paths: str | os.PathLike[str]) -> Iterator[Result]:
        """Each input in these files, folders and list files."""
        yield from map(self._session.result, self._session.samples([Path(path) for path in paths]))

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
