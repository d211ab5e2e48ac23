"""rknn-toolkit2 from our side of the worker, with its many ways of failing turned into one."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.running import Candidate, Runner, program_runner
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.npy import write_npy
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.program import Program
from onnxport.program.ports import Interface
from onnxport.runners.worker import Worker, WorkerRaised
from onnxport.targets.rknn.build_log import cause_of, failed_rule, last_error
from onnxport.targets.rknn.details import Quantizer
from onnxport.targets.rknn.environment import PYTHON_VARIABLE, toolkit_python

LOG_NAME = "rknn.log"
_NO_BOARD = "The simulator cannot load a saved file, so it ran the same build from memory. Nothing ran on a board."


class Toolkit:
    """One rknn-toolkit2 process, which holds its last build for the simulator."""

    def __init__(self, job: Job, version: str | None = None) -> None:
        """Start the toolkit, in `version` if that is installed."""
        self._job, self._python = job, toolkit_python(version)
        self._start()

    def _start(self) -> None:
        job, python = self._job, self._python
        script = Path(__file__).with_name("toolkit_script.py")
        self.worker = Worker("rknn-toolkit2", script, Path(mkdtemp(prefix="rknn", dir=job.scratch)), LOG_NAME, python)
        job.resources.enter_context(self.worker)
        self._log_start, self._simulating = 0, False
        try:
            self.version: str = self.worker.call("toolkit_version")
        except RunError as error:
            raise OnnxportError(
                f'rknn-toolkit2 does not start in {python}: "{cause_of(error.message)}".',
                f"Run `onnxport setup rknn --force`, and check {PYTHON_VARIABLE} if it is set.",
            ) from None

    def require_settings(self, chip: str, settings: dict[str, Any]) -> None:
        """Raise if the toolkit refuses a setting. That is the user's slip, and no fault of the model."""
        try:
            if settings:
                self.worker.call("try_config", config={"target_platform": chip, **settings})
        except WorkerRaised as error:
            cause, hint = cause_of(error.text), "See `config` in Rockchip's API reference for the names and values."
            if slip := re.search(r"'(\w+)' is not support!(?: Maybe you mean '(\w+)')?", error.text):
                message = f"--toolkit-option {slip[1]}: rknn-toolkit2 {self.version} has no such setting."
                raise OnnxportError(message, f"Did you mean {slip[2]}? {hint}" if slip[2] else hint) from None
            raise OnnxportError(f'rknn-toolkit2 refuses a --toolkit-option: "{cause}".', hint) from None

    def build(
        self,
        onnx: Path,
        out: Path,
        config: dict[str, Any],
        dataset: Iterable[Sequence[Array]] | None = None,
        quantizer: Quantizer | None = None,
    ) -> list[str]:
        """Build the file `onnx` into `out`. Returns the toolkit's rules that raised an error, and were then left out.

        With a `dataset` to calibrate on, the model is quantised. It holds each sample's inputs for the device.
        """
        if not self.worker.is_alive():
            self._start()
        # Short relative names: the log is kept, and should not hold this machine's folders.
        source, target = (os.path.relpath(os.path.realpath(path), self.worker.folder.resolve()) for path in (onnx, out))
        listing = None if dataset is None else self._write_dataset(dataset)
        quantizer = quantizer or Quantizer()
        config = {**config, **quantizer.settings}
        disabled: list[str] = []
        while True:
            self._log_start, self._simulating = len(self.worker.output()), False
            try:
                settings = {"config": config, "dataset": listing, "method": quantizer.method}
                self._call("build", "build the model", onnx=source, out=target, **settings)
                return disabled
            except RunError:
                rule, already = failed_rule(self.last_log), config.get("disable_rules") or []
                if rule is None or rule in already or not self.worker.is_alive():
                    raise
                log.info("Building again without the toolkit's rule %s", rule)
                disabled.append(rule)
                config["disable_rules"] = [*already, rule]

    def _write_dataset(self, dataset: Iterable[Sequence[Array]]) -> str:
        """Write the calibration samples for the toolkit, and return the name of their list.

        The toolkit reads a list with one line a sample and one file an input, in NCHW where inference wants NHWC.
        """
        lines = []
        for row, arrays in enumerate(dataset):
            names = [f"calibration-{row}-{column}.npy" for column in range(len(arrays))]
            for name, array in zip(names, arrays, strict=True):
                write_npy(
                    self.worker.folder / name,
                    np.asarray(array.transpose(0, 3, 1, 2) if array.ndim == 4 else array, order="C"),
                )
            lines.append(" ".join(names))
        (self.worker.folder / "calibration.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
        return "calibration.txt"

    @property
    def last_log(self) -> str:
        return self.worker.output()[self._log_start :]

    def simulate(self, inputs: Sequence[Array]) -> list[Array]:
        """Run the last build in the simulator, on inputs as the device takes them."""
        if not self._simulating:
            self._call("start_simulator", "start its simulator")
            self._simulating = True
        # It refuses float64, and takes any other float as float32.
        arrays = [np.asarray(x, np.float32 if x.dtype.kind == "f" else None, order="C") for x in inputs]
        return list(self._call("simulate", "simulate the model", inputs=arrays))

    def simulator(self, interface: Interface) -> Runner:
        """Return a runner for the last build, without the processing steps."""

        def simulate(values: Tensors) -> Tensors:
            outputs = self.simulate([values[port.name] for port in interface.inputs])
            if len(outputs) != len(interface.outputs):
                message = f"The simulator gave {len(outputs)} outputs instead of {len(interface.outputs)}."
                raise RunError(message, log=self.worker.log)
            return {port.name: output for port, output in zip(interface.outputs, outputs, strict=True)}

        return Runner(simulator_name(self.version), lambda: nullcontext(simulate))

    def _call(self, function: str, doing: str, **arguments: Any) -> Any:
        """Call a function of the worker. `doing` completes the sentence "It cannot ..."."""
        try:
            return self.worker.call(function, **arguments)
        except WorkerRaised as error:
            cause = cause_of(error.text) or error.kind
            if error.kind in ("Refused", "SystemExit"):
                cause = last_error(self.last_log) or f"it stopped without a reason ({error.message})"
            raise RunError(f'rknn-toolkit2 cannot {doing}: "{cause}".', log=self.worker.log) from None


def simulator_name(version: str) -> str:
    return f"the RKNN simulator {version}"


def simulated(program: Program, toolkits: Mapping[str, Toolkit], main_file: str, is_int8: bool) -> Candidate:
    """Return the program in the simulator. For each .rknn file, `toolkits` has the one whose last build that is."""
    runners = {file: toolkit.simulator(program.networks[file]) for file, toolkit in toolkits.items()}
    return in_simulator(program, runners, main_file, is_int8)


def in_simulator(program: Program, runners: Mapping[str, Runner], main_file: str, is_int8: bool) -> Candidate:
    """Return the program in the simulator, given a runner for each .rknn file."""
    precision = Precision.INT8 if is_int8 else Precision.FP16
    return Candidate(
        main_file, program_runner(program, runners), precision, interface=program.interface, note=_NO_BOARD
    )


def tensor_names(path: Path) -> tuple[list[str], list[str]] | None:
    """Read the inputs and outputs of a saved .rknn, in order, from the JSON at its end. None if that is unreadable."""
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
