"""A bundle that is loaded in its runtime, with its task and the reader for its inputs."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from onnxport.bundles import end_to_end, warn_of_state
from onnxport.core.job import temporary_job
from onnxport.core.manifest import Manifest
from onnxport.core.progress import with_progress
from onnxport.core.running import Sample
from onnxport.data.kinds import reader_for
from onnxport.data.reader import require_within_bounds
from onnxport.data.tensor import require_normalization
from onnxport.errors import OnnxportError
from onnxport.inference.normalization import with_normalization
from onnxport.options.commands import RunOptions
from onnxport.options.general import DataOptions
from onnxport.tasks import find_task
from onnxport.tasks.choice import task_of_bundle
from onnxport.tasks.results import Result


class Session:
    def __init__(self, folder: Path, manifest: Manifest, options: RunOptions | None = None) -> None:
        options = options or RunOptions.model_construct()
        with ExitStack() as stack:
            self.job = stack.enter_context(temporary_job(options.select(DataOptions)))
            self.job.doubts = self.job.warnings  # There is no verdict, and any later input can raise a doubt.
            warn_of_state(folder, manifest, self.job)
            self.candidate = with_normalization(end_to_end(folder, manifest, self.job), manifest, options, self.job)
            self._run = stack.enter_context(self.candidate.runner.open())
            self.close = weakref.finalize(self, stack.pop_all().close)
        self._folder, self.interface = folder, self.candidate.interface
        self.choice = task_of_bundle(manifest, self.interface)
        self.task = find_task(self.choice.name).for_interface(self.interface)
        if self.job.data.point_columns and self.interface.inputs[0].kind != "points":
            self.close()
            raise OnnxportError(f"--point-columns does not apply to {folder}, which takes no clouds.", "Leave it out.")
        self.reader = reader_for(self.interface.inputs, self.job)

    def samples(self, paths: Sequence[Path]) -> Iterator[Sample]:
        """One at a time, as a folder can be larger than memory."""
        for entry in with_progress(
            f"Running {self.candidate.file} in {self.candidate.runner.runtime}", self.reader.entries(paths)
        ):
            yield from self.reader.read(entry)

    def result(self, sample: Sample) -> Result:
        if not self.close.alive:
            raise OnnxportError(f"The bundle {self._folder} is closed.", "Load it again.")
        return self.task.result.of_sample(sample, self._whole, self.interface)

    def _whole(self, sample: Sample) -> Result:
        values = sample.values
        require_normalization(replace(sample, content=values), self.reader.ports, "be run")
        require_within_bounds(sample, self.interface.inputs)
        result = self.task.predict(sample.name, self._run, values, self.interface)
        return replace(result, picture=result.draw(values, self.interface))
