"""A .param and its .bin in ncnn, with the tensors as ncnn names and shapes them."""

import re
from pathlib import Path

from pydantic import BaseModel

from onnxport.core.interface import Interface
from onnxport.core.job import Job
from onnxport.core.options import Precision
from onnxport.core.running import Candidate
from onnxport.targets.ncnn.environment import installed_versions, ncnn_python
from onnxport.targets.shared.vendor import Vendor


class Mat(BaseModel):
    shape: list[int]
    """From the outermost axis: w, or h and w, or c, h and w, or c, d, h and w."""
    batch_axis: int | None
    """The axis of the port's shape that the Mat does not have."""


class Details(BaseModel):
    mats: dict[str, Mat]


def _cause(text: str, log: str) -> str:
    """ncnn returns a number, and prints why."""
    before = log.rpartition("Traceback (most recent call last)")[0].strip().splitlines()[-3:]
    return text or next((line for line in before if re.search("not exists|failed|error|too old", line)), "")


NCNN = Vendor("ncnn", Path(__file__).with_name("ncnn_script.py"), "ncnn.log", _cause, ncnn_python)


def weights_file(param: str) -> str:
    return f"{param.removesuffix('.param')}.bin"


def fixed_shapes(interface: Interface) -> dict[str, list[int]]:
    ports = [port for port in (*interface.inputs, *interface.outputs) if port.shape is not None]
    sizes = {port.name: [size for size in port.shape or () if isinstance(size, int)] for port in ports}
    return {port.name: sizes[port.name] for port in ports if sizes[port.name] == port.shape}


def ncnn_candidate(param: Path, interface: Interface, details: Details, precision: Precision, job: Job) -> Candidate:
    axes, half = {name: mat.batch_axis for name, mat in details.mats.items()}, precision == "fp16"
    runtime = f"ncnn {installed_versions()['ncnn']}"
    runner = NCNN.runner(runtime, param, interface, job, batch_axes=axes, shapes=fixed_shapes(interface), half=half)
    note = "On x86, ncnn reads fp16 weights and computes in fp32." * half
    return Candidate(param.name, runner, precision, interface=interface, note=note)
