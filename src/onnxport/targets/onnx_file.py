"""A bundle's ONNX file as a candidate, for the targets that write one."""

from pathlib import Path

from onnxport.core.interface import Interface
from onnxport.core.manifest import Manifest
from onnxport.core.route import Job
from onnxport.core.running import Candidate, tasks_of
from onnxport.runtimes.ort import ort_runner


def onnx_candidate(path: Path, interface: Interface) -> Candidate:
    return Candidate(path.name, ort_runner(path).through(interface), tasks=tasks_of(interface))


def reopen_onnx(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    file = str(manifest.target.file)
    return [onnx_candidate(folder / file, manifest.interface_of(file))]
