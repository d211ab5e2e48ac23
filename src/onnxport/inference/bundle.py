"""A bundle that is loaded in its runtime: what `onnxport.load` returns, and what `run` works with."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from onnxport.bundles import compiles_first, end_to_end_candidate, open_manifest, warn_if_unverified
from onnxport.core.job import Job, temporary_job
from onnxport.core.manifest import Manifest
from onnxport.core.messages import with_progress
from onnxport.core.parallel import trimming_heap
from onnxport.core.running import Candidate, Run, Runner, Sample
from onnxport.data.kinds import reader_for
from onnxport.data.reader import Entry, VideoEntry, require_within_bounds
from onnxport.data.tensor import require_normalization, source_input
from onnxport.errors import OnnxportError
from onnxport.inference.feeding import Feeder
from onnxport.inference.gallery import Gallery, threshold_for
from onnxport.options.commands import RunOptions
from onnxport.options.dense import DenseOptions, NormalizationOptions
from onnxport.options.general import DataOptions
from onnxport.processing import Array, ChannelOrder, Normalize, Tensors
from onnxport.processing.image import order_channels
from onnxport.program.images import as_image, fitting, lacks_normalization
from onnxport.program.ports import Input
from onnxport.program.statements import feed_for
from onnxport.sources.dense import check_image_options, is_raw
from onnxport.tasks.choice import task_of_bundle
from onnxport.tasks.regions.application import task_for
from onnxport.tasks.results import Result

_EXPORT_AGAIN = "Export the model again with {}."


class Bundle:
    """A bundle in the runtime of this machine. It stays loaded until it is closed or dropped."""

    def __init__(self, folder: Path, options: RunOptions | None = None) -> None:
        self.path = folder
        self.manifest = open_manifest(folder)
        self._session = Session(folder, self.manifest, options)
        self.file = self._session.candidate.file
        self.runtime = self._session.candidate.runner.runtime
        self.warnings = self._session.job.warnings

    def run(self, given: Any) -> Result:
        """Return the result for one input: a file, an array, or a dict with an array for each of the model's inputs."""
        if not isinstance(given, str | os.PathLike):
            return self._session.result(Sample("the array", self._session.reader.from_arrays(given)))
        first, *others = islice(self._session.samples([Path(given)]), 2)
        if others:
            raise OnnxportError(f"{given} holds several inputs.", "Use run_all, which gives each result.")
        return self._session.result(first)

    def run_all(self, *paths: str | os.PathLike[str]) -> Iterator[Result]:
        """Yield the result for each input in these files, folders and list files, and each frame of a video."""
        yield from map(self._session.result, self._session.samples([Path(path) for path in paths]))

    def feed(self, given: Any) -> dict[str, Array]:
        """For a model with state: take the next piece of a live stream, as an array of any length.

        Return each output by its name, with a row for each step that the piece completes. `run` has its own state.
        """
        feeder = self._session.feeder()
        outputs = feeder.feed(self._session.reader.from_arrays(given))
        return {str(key): value for key, value in outputs.items()}

    def reset(self) -> None:
        """Start a new stream for `feed`."""
        self._session.feeder().reset()

    def close(self) -> None:
        """Free the runtime and its temporary files."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Session:
    """A bundle that is loaded in its runtime, with its task and the reader for its inputs."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        options: RunOptions | None = None,
        choose: Callable[[Path, Manifest, Job], Candidate] = end_to_end_candidate,
    ) -> None:
        """Load the candidate that `choose` returns. One that must be compiled waits for its first good input."""
        options = options or RunOptions.model_construct()
        self._run: Run | None = None
        self._feeder: Feeder | None = None
        self._stream = manifest.program.stream
        with ExitStack() as stack:
            self.job = stack.enter_context(temporary_job(options.select(DataOptions)))
            self.job.doubts = self.job.warnings  # There is no verdict, and any later input can raise a doubt.
            warn_if_unverified(folder, manifest, self.job)
            self.candidate = with_normalization(choose(folder, manifest, self.job), manifest, options, self.job)
            if not compiles_first(self.candidate, manifest):
                self._opened()
            self.close = weakref.finalize(self, stack.pop_all().close)
        self._folder = folder
        self.interface = self.candidate.interface
        self.choice = task_of_bundle(manifest, self.interface)
        self.task = task_for(manifest, self.interface)
        if self.job.data.point_columns and self.interface.inputs[0].kind != "points":
            self.close()
            raise OnnxportError(f"--point-columns does not apply to {folder}, which takes no clouds.", "Leave it out.")
        self.reader = reader_for(self.interface.inputs, self.job)
        self.gallery: Gallery | None = None
        try:
            self.gallery = self._read_gallery(manifest, options)
        except BaseException:
            self.close()
            raise

    def entries(self, paths: Sequence[Path]) -> list[Entry]:
        """List the inputs in these paths. Where a build must be compiled first, they are also checked."""
        entries = self.reader.entries(paths)
        if self._run is None:
            self._check_all(entries)
        return entries

    def with_progress(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        return with_progress(f"Running {self.candidate.file} in {self.candidate.runner.runtime}", entries)

    def read_all(self, entry: Entry) -> Iterator[Sample]:
        """Yield the samples of an entry one at a time, with every frame of a video."""
        return trimming_heap(self.reader.read_all(entry))

    def samples(self, paths: Sequence[Path]) -> Iterator[Sample]:
        """Yield the samples in these paths one at a time, as a folder or a video can be larger than memory."""
        for entry in self.with_progress(self.entries(paths)):
            yield from self.read_all(entry)

    def result(self, sample: Sample) -> Result:
        self._require_open()
        return replace(self.task.result.of_sample(sample, self._whole, self.interface), seconds=sample.seconds)

    def feeder(self) -> Feeder:
        self._require_open()
        step = self.candidate.step
        if step is None or self._stream is None:
            raise OnnxportError(
                f"{self._folder} keeps no state.", "Use run, or export the model with recordings or --state."
            )
        if self._feeder is None:
            self._feeder = Feeder(self.job.resources.enter_context(step.runner.open()), step.interface, self._stream)
        return self._feeder

    def _require_open(self) -> None:
        if not self.close.alive:
            raise OnnxportError(f"The bundle {self._folder} is closed.", "Load it again.")

    def _read_gallery(self, manifest: Manifest, options: RunOptions) -> Gallery | None:
        path = options.gallery
        if path is None:
            if options.match_threshold is not None:
                raise OnnxportError("--match-threshold has no effect without --gallery.", "Leave it out.")
            return None
        if not self.task.gives_embeddings:
            raise OnnxportError(
                f"--gallery needs embeddings, and the task of {self._folder} is {self.task.name}.", "Leave it out."
            )
        if not path.exists():
            raise OnnxportError(f"--gallery {path} does not exist.", "Check the path.")
        threshold = threshold_for(manifest, options.match_threshold)
        if path.is_dir():
            entries = self.with_progress(self.entries([path]))
            samples = ((entry.files[0], sample) for entry in entries for sample in self.reader.read(entry))
            return Gallery.of_samples(path, samples, self.result, threshold)
        return Gallery.read(path, manifest, threshold)

    def _opened(self) -> Run:
        if self._run is None:
            self._run = self.job.resources.enter_context(self.candidate.runner.open())
        return self._run

    def _check_all(self, entries: Sequence[Entry]) -> None:
        for entry in with_progress("Reading the inputs", entries):
            for sample in self.reader.read(replace(entry, max_frames=1) if isinstance(entry, VideoEntry) else entry):
                for piece in self.reader.pieces(sample):
                    self._checked_values(piece)

    def _checked_values(self, sample: Sample) -> Tensors:
        sample = replace(sample, content=sample.values)
        require_normalization(sample, self.interface, "run the model")
        require_within_bounds(sample, self.interface.inputs)
        return sample.values

    def _whole(self, sample: Sample) -> Result:
        values = self._checked_values(sample)
        result = self.task.predict(sample.name, self._opened(), values, self.interface)
        if self.gallery:
            result = self.gallery.identify(result)
        return replace(result, picture=result.draw(values, self.interface))


def with_normalization(candidate: Candidate, manifest: Manifest, options: NormalizationOptions, job: Job) -> Candidate:
    """Return the candidate with the preprocessing of --mean and --std, for a bundle that was exported without them.

    Without such options, it is returned as it is.
    """
    inputs = candidate.interface.inputs
    given = list(options.select(NormalizationOptions).given())
    if not given:
        return candidate
    ports = {port.key: source_input(port) for port in inputs}
    ports = {key: port for key, port in ports.items() if lacks_normalization(port)}
    if not ports:
        raise OnnxportError(
            f"{options.flag(given[0])} does not apply: this bundle has its own preprocessing.",
            "Leave it out, or export the model again with it.",
        )
    if not (options.mean or options.std):
        return candidate
    for port in ports.values():
        check_image_options(port, options.select(DenseOptions), job)
        if port.kind == "image":
            _require_changeable(port, manifest, options)
    prepared = {key: _prepared(port, options) for key, port in ports.items()}

    def fed(values: Tensors) -> Tensors:
        return values | {key: _feed(values[key], ports[key], prepared[key]) for key in ports}

    @contextmanager
    def open_normalized() -> Iterator[Run]:
        with candidate.runner.open() as run:
            yield lambda values: run(fed(values))

    runner = Runner(candidate.runner.runtime, open_normalized, candidate.runner.concurrent)
    interface = candidate.interface.model_copy(update={"inputs": [prepared.get(port.key, port) for port in inputs]})
    return replace(candidate, runner=runner, interface=interface)


def _require_changeable(port: Input, manifest: Manifest, options: NormalizationOptions) -> None:
    """Raise for options that an input cannot take which has its own steps, and only lacks the mean and std."""
    if options.resize:
        raise OnnxportError("This bundle resizes its pictures itself.", _EXPORT_AGAIN.format("--resize"))
    if options.channel_order and ChannelOrder(order=options.channel_order) not in port.preprocess:
        raise OnnxportError("This bundle orders the channels itself.", _EXPORT_AGAIN.format("--channel-order"))
    if not is_raw(options) and any(each.dtype == "uint8" for each in manifest.inputs):
        raise OnnxportError(
            f"{manifest.target.file} takes uint8 pixels, so its mean and std must be inside it.",
            _EXPORT_AGAIN.format("--mean and --std"),
        )


def _prepared(port: Input, options: NormalizationOptions) -> Input:
    if port.kind != "image":
        return as_image(port, options.mean, options.std, options.channel_order or "rgb", options.resize)
    steps = [step for step in port.preprocess if step is fitting(port) or isinstance(step, ChannelOrder)]
    scale = Normalize(mean=options.mean or [0], std=options.std or [1])
    return port.model_copy(update={"preprocess": [*steps, scale], "needs_normalization": False})


def _feed(pixels: Array, port: Input, prepared: Input) -> Array:
    """Return what the bundle's own `port` must be given. If that takes pixels, its steps leave these values alone."""
    if port.kind != "image":
        return feed_for([prepared], {port.key: pixels})[prepared.name]
    values = pixels
    for step in prepared.preprocess:
        values = step.apply(values)
    if values.shape[-1] == 1:
        return np.repeat(values, 3, axis=-1)
    return order_channels(values, "bgr" if ChannelOrder(order="bgr") in port.preprocess else "rgb")
