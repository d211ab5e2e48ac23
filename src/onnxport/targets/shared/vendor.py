"""A vendor's converter and runtime, behind a worker script, with their many ways of failing turned into one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from onnxport.core.job import Job
from onnxport.core.running import Candidate, Run, Runner
from onnxport.core.target import Runtime
from onnxport.errors import RunError
from onnxport.precision import Precision
from onnxport.processing import Tensors
from onnxport.program.ports import Interface
from onnxport.runners.worker import Worker, WorkerRaised

_LONGEST_QUOTE = 400


@dataclass(frozen=True)
class Vendor:
    """A vendor's tools. `python` gives the interpreter that has them, or None for our own."""

    title: str
    log_name: str
    cause: Callable[[str, str], str]
    """Takes the text of an exception and the worker's log, and returns the words that are worth quoting."""
    python: Callable[[], Path | None] = lambda: None

    @contextmanager
    def start(self, script: Path, job: Job) -> Iterator[Callable[..., Any]]:
        """Run `script` as a worker, and give `call(function, doing, **arguments)`.

        `doing` completes "It cannot ...".
        """
        folder = Path(mkdtemp(prefix=job.constraints.target, dir=job.scratch))
        with Worker(self.title, script, folder, self.log_name, self.python()) as worker:

            def call(function: str, doing: str, /, **arguments: Any) -> Any:
                try:
                    return worker.call(function, **arguments)
                except WorkerRaised as error:
                    cause = " ".join((self.cause(error.text, worker.output()) or error.message).split())
                    quote = cause[:_LONGEST_QUOTE].rstrip(". ")
                    raise RunError(f'{self.title} cannot {doing}: "{quote}".', log=worker.log) from None

            yield call

    def candidate(
        self, path: Path, runtime: Runtime, title: str, interface: Interface, precision: Precision, job: Job
    ) -> Candidate:
        """The written file, run by the code that `onnxport code` would write for it."""
        inputs, outputs = ([port.name for port in ports] for ports in (interface.inputs, interface.outputs))
        network = {"source": str(runtime.source), "inputs": inputs, "outputs": outputs, "settings": runtime.settings}

        @contextmanager
        def open_file() -> Iterator[Run]:
            with self.start(Path(__file__).with_name("network_script.py"), job) as call:
                call("load", f"load {path.name}", path=str(path.absolute()), **network)

                def run(values: Tensors) -> Tensors:
                    arrays = call("run", f"run {path.name}", feeds=_contiguous(values))
                    return dict(zip(outputs, arrays, strict=True))

                yield run

        return Candidate(path.name, Runner(title, open_file).through(interface), precision, interface=interface)


def _contiguous(values: Tensors) -> Tensors:
    return {name: np.asarray(value, order="C") for name, value in values.items()}
