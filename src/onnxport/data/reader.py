"""What every kind of data has in common."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnxport.core.errors import OnnxportError
from onnxport.core.interface import Input, shape_text
from onnxport.core.job import Job
from onnxport.core.progress import with_progress
from onnxport.core.running import Sample, Tensors
from onnxport.data.cache import TensorCache
from onnxport.data.listing import sample_files
from onnxport.formats.files import short_names
from onnxport.processing import Array


@dataclass(frozen=True)
class Entry:
    """The files of one sample, or of one stack of samples."""

    name: str
    files: tuple[Path, ...]


class Reader:
    """Turns files and arrays into the values that the host steps of these inputs start from."""

    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, ports: Sequence[Input], job: Job) -> None:
        self.ports, self.job = ports, job

    def read(self, entry: Entry) -> Iterator[Sample]:
        raise NotImplementedError

    def from_arrays(self, given: Any) -> Tensors:
        """What a Python caller passed to `run`."""
        raise NotImplementedError

    def samples(self) -> list[Sample]:
        """Those of --samples, and as many generated ones as a comparison needs."""
        return self.given()

    def group(self, lines: list[tuple[Path, ...]]) -> list[tuple[Path, ...]]:
        """The files of each entry, from those that were named together."""
        return [(file,) for line in lines for file in line]

    def files(self, paths: Sequence[Path]) -> list[tuple[Path, ...]]:
        return self.group(sample_files(paths, self.suffixes, self.job))

    def entries(self, paths: Sequence[Path]) -> list[Entry]:
        """What these files, folders and list files hold. Different files get different names."""
        groups = self.files(paths)
        names = short_names(file for files in groups for file in files)
        return [Entry(" ".join(names[Path(os.path.abspath(file))] for file in files), files) for files in groups]

    def given(self, *, reread: bool = False) -> list[Sample]:
        """Those of --samples. Few of them are in memory at any time. `reread` says that each is needed many times."""
        cache, samples = TensorCache(self.job.scratch), []
        for entry in with_progress("Reading the samples", self.entries(self.job.options.samples)):
            self.job.sample_files += entry.files
            for sample in self.read(entry):
                if not callable(content := sample.content):
                    content = cache.keep(content).load
                elif reread:
                    content = cache.remembering(content)
                samples.append(replace(sample, content=content))
        return samples


def required_array(given: Any, what: str, *, ndim: int, kinds: str = "fiu", columns: int = 1) -> Array:
    array = np.asarray(given)
    if array.ndim != ndim or array.dtype.kind not in kinds or not array.size or array.shape[-1] < columns:
        raise OnnxportError(f"The input is {array.dtype} {shape_text(array.shape)}.", f"Give a path, or {what}.")
    return array
