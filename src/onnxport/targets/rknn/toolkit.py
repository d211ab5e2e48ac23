"""rknn-toolkit2 from our side of the worker, with its many ways of failing turned into one."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.errors import OnnxportError, RunError
from onnxport.core.interface import Interface
from onnxport.core.route import Job
from onnxport.core.running import Run, Runner, Tensors
from onnxport.core.steps import Array
from onnxport.runtimes.worker import Worker, WorkerRaised
from onnxport.targets.rknn.build_log import Layer, cause_of, last_error, layers
from onnxport.targets.rknn.environment import PYTHON_VARIABLE, toolkit_python

LOG_NAME = "rknn.log"


class Toolkit:
    def __init__(self, job: Job) -> None:
        python = toolkit_python()
        script = Path(__file__).with_name("toolkit_script.py")
        self.worker = Worker("rknn-toolkit2", script, job.scratch / "rknn", LOG_NAME, python)
        job.resources.enter_context(self.worker)
        self._log_start = 0
        try:
            self.version: str = self.worker.call("toolkit_version")
        except RunError as error:
            raise OnnxportError(
                f"rknn-toolkit2 does not start in {python}: {cause_of(error.message)}",
                f"Run `onnxport setup rknn --force`, and check {PYTHON_VARIABLE} if it is set.",
            ) from None

    def build(
        self,
        onnx: Path,
        out: Path,
        config: dict[str, Any],
        dataset: list[list[Array]] | None = None,
        method: str = "plain",
    ) -> list[Layer]:
        """With a `dataset` to calibrate on, the model is quantised. `method` is plain, proposal or auto."""
        # Short relative names: the log is kept, and should not hold this machine's folders.
        source, target = (os.path.relpath(path, self.worker.folder) for path in (onnx, out))
        self._log_start = len(self.worker.output())
        self._call("build", "build the model", onnx=source, out=target, config=config, dataset=dataset, method=method)
        return layers(self.last_log)

    @property
    def last_log(self) -> str:
        return self.worker.output()[self._log_start :]

    def simulator(self, interface: Interface) -> Runner:
        @contextmanager
        def start() -> Iterator[Run]:
            self._call("start_simulator", "start its simulator")
            yield simulate

        def simulate(values: Tensors) -> Tensors:
            arrays = [values[port.name] for port in interface.inputs]
            # It refuses float64, and takes any other float as float32.
            inputs = [np.asarray(x, np.float32 if x.dtype.kind == "f" else None, order="C") for x in arrays]
            outputs = self._call("simulate", "simulate the model", inputs=inputs)
            if len(outputs) != len(interface.outputs):
                message = f"The simulator gave {len(outputs)} outputs instead of {len(interface.outputs)}."
                raise RunError(message, log=self.worker.log)
            return {port.name: output for port, output in zip(interface.outputs, outputs, strict=True)}

        return Runner(f"the RKNN simulator {self.version}", start).through(interface)

    def _call(self, function: str, doing: str, **arguments: Any) -> Any:
        try:
            return self.worker.call(function, **arguments)
        except WorkerRaised as error:
            cause = cause_of(error.text) or error.kind
            if error.kind in ("Refused", "SystemExit"):
                cause = last_error(self.last_log) or f"it stopped without a reason ({error.message})"
            raise RunError(
                f"rknn-toolkit2 cannot {doing}: {cause}",
                "If an operator near the end is in the way, cut it off with --outputs.",
                log=self.worker.log,
            ) from None


def tensor_names(path: Path) -> tuple[list[str], list[str]] | None:
    """The inputs and outputs of a saved .rknn, in order, from the JSON at its end."""
    with path.open("rb") as file:
        if file.read(4) != b"RKNN":
            raise RunError(f"rknn-toolkit2 wrote {path.name}, but that is not an RKNN file.")
        file.seek(max(0, path.stat().st_size - (1 << 20)))
        tail = file.read().decode(errors="replace")
    starts = [match.start() for match in re.finditer(r'\{\s*"connection"', tail)]
    try:
        summary = json.JSONDecoder().raw_decode(tail, starts[-1])[0]
        names = [tensor["url"] for tensor in summary["norm_tensor"]]
        return names[: summary["input_num"]], names[summary["input_num"] :]
    except (IndexError, KeyError, ValueError):
        return None
