"""A bundle's ONNX file as a candidate, for the targets that write one."""

from pathlib import Path

from onnxport.core.interface import Interface
from onnxport.core.running import Candidate, tasks_of
from onnxport.runtimes.ort import ort_runner


def onnx_candidate(path: Path, interface: Interface) -> Candidate:
    return Candidate(path.name, ort_runner(path).through(interface), tasks=tasks_of(interface))
