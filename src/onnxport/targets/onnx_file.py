"""A bundle's ONNX file as a candidate, for the targets that write one."""

from pathlib import Path

from onnxport.core.interface import Interface
from onnxport.core.manifest import Manifest
from onnxport.core.options import Precision
from onnxport.core.route import Job
from onnxport.core.running import Candidate, tasks_of
from onnxport.runtimes.ort import ort_runner


def onnx_candidate(
    path: Path, interface: Interface, precision: Precision = "fp32", *, optimize: bool = False
) -> Candidate:
    # Only the optimiser turns a quantised graph into the integer kernels that applications run.
    runner = ort_runner(path, optimize=optimize or precision == "int8")
    return Candidate(path.name, runner.through(interface), precision, tasks=tasks_of(interface))


def reopen_onnx(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    file = str(manifest.target.file)
    return [onnx_candidate(folder / file, manifest.interface_of(file), manifest.target.precision)]
