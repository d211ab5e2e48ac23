"""What every kind of data has in common: listing, loading and checking samples."""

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
from onnxport.program.statements import feed_for


@dataclass(frozen=True)
class Entry:
    """The files of one sample, or of one stack of samples."""

    name: str
    files: tuple[Path, ...]


@dataclass(frozen=True)
class VideoEntry(Entry):
    """A video whose frames are the samples."""

    max_frames: int
    """The limit for the samples of all the videos that were named together."""
    share: float
    """This video's part of that limit."""


class Reader:
    """Turns files and arrays into the values that the processing steps of these inputs start from."""

    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, ports: Sequence[Input], job: Job) -> None:
        self.ports, self.job = ports, job.for_user_data()

    def read(self, entry: Entry) -> Iterator[Sample]:
        """Yield the samples that the files of one entry hold."""
        raise NotImplementedError

    def read_all(self, entry: Entry) -> Iterator[Sample]:
        """Yield what `read` does, but every frame of a video."""
        return self.read(entry)

    def from_arrays(self, given: Any) -> Tensors:
        """Convert what a Python caller passed to `run` into the values of one sample."""
        raise NotImplementedError

    def samples(self) -> list[Sample]:
        """Return the samples of --samples, and as many generated ones as a comparison needs."""
        return self.given()

    def group(self, lines: list[tuple[Path, ...]]) -> list[tuple[Path, ...]]:
        """Regroup the files that were named together, such as on one line of a list, into the files of each entry."""
        return [(file,) for line in lines for file in line]

    def files(self, paths: Sequence[Path]) -> list[tuple[Path, ...]]:
        """List the files of each entry in these files, folders and lists."""
        return self.group(sample_files(paths, self.suffixes, self.job))

    def entries(self, paths: Sequence[Path]) -> list[Entry]:
        """List what these files, folders and lists hold, or a data.yaml's `val`.

        Different files get different names.
        """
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
        """List the entries of --samples, without the part that a data set trains on."""
        return self.not_trained_on(self.entries(without_training_folders(self.job.data.samples)))

    def not_trained_on(self, entries: list[Entry]) -> list[Entry]:
        """Leave out the entries in the `train` of a data.yaml that --labels names, unless none would be left."""
        labels = self.job.data.labels
        if labels is None or not is_data_yaml(labels):
            return entries
        in_train = DataYaml.read(labels).in_train([entry.files[0] for entry in entries])
        kept = [entry for entry in entries if entry.files[0] not in in_train]
        if kept and in_train:
            self.job.warn(f"{len(in_train):,} of the samples are in the `train` of {labels.name}, and are left out.")
        return kept or entries

    def given(self, *, reread: bool = False) -> list[Sample]:
        """Load the samples of `test_entries`, and record their files in the job."""
        entries = self.test_entries()
        self.job.sample_files += [file for entry in entries for file in entry.files]
        return self.load(entries, reread=reread)

    def load(self, entries: Sequence[Entry], *, reread: bool = False) -> list[Sample]:
        """Read the entries as samples, few of which are in memory at any time.

        `reread` says that each is needed many times, so that a decoded picture is worth keeping on disk.
        """
        cache = TensorCache(self.job.scratch)
        samples = []
        for entry in with_progress("Reading the samples", entries):
            for sample in self.read(entry):
                content = sample.content
                if not callable(content):
                    content = cache.keep(content).load
                elif reread:
                    content = cache.memoize(content)
                samples.append(replace(sample, content=content))
        return samples

    def pieces(self, sample: Sample) -> list[Sample]:
        """Split a sample into parts that a network can take at once."""
        return [sample]

    def _test_pictures(self, data_yaml: Path) -> list[Path]:
        if kinds := {port.kind for port in self.ports} - {"image", "tensor"}:
            raise OnnxportError(
                f"{data_yaml} describes a data set of pictures, but this model takes {min(kinds)}.",
                f"Give {', '.join(self.suffixes)} files, or their folder.",
            )
        pictures, in_train = DataYaml.read(data_yaml).test_pictures()
        if in_train:
            names = some_of([picture.name for picture in in_train])
            self.job.warn(f"These pictures of `val` are also in `train`, and are left out of the test: {names}.")
        return pictures


def required_array(given: Any, what: str, *, ndim: int, kinds: str = "fiu", columns: int = 1) -> Array:
    """Return `given` as an array, or raise an error that asks for `what`.

    It must have `ndim` axes, one of NumPy's type `kinds`, and at least `columns` values along its last axis.
    """
    array = np.asarray(given)
    if array.ndim != ndim or array.dtype.kind not in kinds or not array.size or array.shape[-1] < columns:
        raise OnnxportError(f"The input is {array.dtype} {shape_text(array.shape)}.", f"Give a path, or {what}.")
    return array


def out_of_bounds(sample: Sample, ports: Sequence[Input]) -> str | None:
    """Describe the first dynamic dimension of the sample that is outside its bounds, or return None."""
    bounded = [port for port in ports if port.bounds]
    fed = feed_for(bounded, sample.values) if bounded else {}
    for port in bounded:
        for name, size in zip(port.shape or [], fed[port.name].shape, strict=False):
            if (bound := port.bounds.get(str(name))) and not bound.admits(size):
                return f"{name} is {size}, and the model is right only when that is {bound}"
    return None


def require_within_bounds(sample: Sample, ports: Sequence[Input]) -> None:
    """Raise an error if a size of the sample is out of bounds. A runtime takes any size, but answers wrongly."""
    if problem := out_of_bounds(sample, ports):
        raise OnnxportError(
            f"In {sample.name}, {problem}.",
            "Resize the input, or export the model again with an example of this size.",
        )
