"""What every kind of data has in common."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnxport.core.job import Job
from onnxport.core.messages import some_of, with_progress
from onnxport.core.running import Sample
from onnxport.data.cache import TensorCache
from onnxport.data.datasets import DataYaml, is_data_yaml, without_training_folders
from onnxport.data.listing import sample_files
from onnxport.errors import OnnxportError
from onnxport.formats.files import short_names
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Input, shape_text


@dataclass(frozen=True)
class Entry:
    """The files of one sample, or of one stack of samples."""

    name: str
    files: tuple[Path, ...]


class Reader:
    """Turns files and arrays into the values that the processing steps of these inputs start from."""

    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, ports: Sequence[Input], job: Job) -> None:
        self.ports, self.job = ports, job.for_user_data()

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
        """What these files, folders and lists hold, or a data.yaml's `val`. Different files get different names."""
        named: list[Path] = []
        for path in paths:
            named += self._test_pictures(path) if is_data_yaml(path) else [path]
        groups = self.files(named)
        names = short_names(file for files in groups for file in files)
        entries = []
        for files in groups:
            own_names = [names[Path(os.path.abspath(file))] for file in files]
            entries.append(Entry(" ".join(own_names), files))
            self.job.private.add_sample(entries[-1].name, [*own_names, *(file.name for file in files)])
        return entries

    def test_entries(self) -> list[Entry]:
        """Those of --samples, without the part that a data set trains on."""
        return self.not_trained_on(self.entries(without_training_folders(self.job.data.samples)))

    def not_trained_on(self, entries: list[Entry]) -> list[Entry]:
        """Without the `train` of a data.yaml that --labels names, unless the user chose nothing else."""
        labels = self.job.data.labels
        if labels is None or not is_data_yaml(labels):
            return entries
        in_train = DataYaml.read(labels).in_train([entry.files[0] for entry in entries])
        kept = [entry for entry in entries if entry.files[0] not in in_train]
        if kept and in_train:
            self.job.warn(f"{len(in_train):,} of the samples are in the `train` of {labels.name}, and are left out.")
        return kept or entries

    def given(self, *, reread: bool = False) -> list[Sample]:
        """The samples of `test_entries`, whose files the job records."""
        entries = self.test_entries()
        self.job.sample_files += [file for entry in entries for file in entry.files]
        return self.load(entries, reread=reread)

    def load(self, entries: Sequence[Entry], *, reread: bool = False) -> list[Sample]:
        """Few of the samples are in memory at any time. `reread` says that each is needed many times."""
        cache, samples = TensorCache(self.job.scratch), []
        for entry in with_progress("Reading the samples", entries):
            for sample in self.read(entry):
                if not callable(content := sample.content):
                    content = cache.keep(content).load
                elif reread:
                    content = cache.remembering(content)
                samples.append(replace(sample, content=content))
        return samples

    def pieces(self, sample: Sample) -> list[Sample]:
        """The sample in parts that a network can take at once."""
        return [sample]

    def _test_pictures(self, data_yaml: Path) -> list[Path]:
        if kinds := {port.kind for port in self.ports} - {"image", "tensor"}:
            raise OnnxportError(
                f"{data_yaml} would be a data set of pictures, and this model takes {min(kinds)}.",
                f"Give {', '.join(self.suffixes)} files, or their folder.",
            )
        pictures, in_train = DataYaml.read(data_yaml).test_pictures()
        if in_train:
            names = some_of([picture.name for picture in in_train])
            self.job.warn(f"These pictures of `val` are also in `train`, and are left out of the test: {names}.")
        return pictures


def required_array(given: Any, what: str, *, ndim: int, kinds: str = "fiu", columns: int = 1) -> Array:
    array = np.asarray(given)
    if array.ndim != ndim or array.dtype.kind not in kinds or not array.size or array.shape[-1] < columns:
        raise OnnxportError(f"The input is {array.dtype} {shape_text(array.shape)}.", f"Give a path, or {what}.")
    return array
