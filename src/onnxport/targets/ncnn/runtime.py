"""A .param and its .bin in ncnn, with the tensors as ncnn names and shapes them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.running import Candidate
from onnxport.core.target import Runtime
from onnxport.precision import Precision
from onnxport.program.ports import Interface
from onnxport.targets.ncnn.environment import VERSIONS, installed_versions, ncnn_python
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
    printed = [line for line in before if re.search("not exists|failed|error|too old", line)]
    return printed[0] if printed and not text.startswith("pnnx") else text


NCNN = Vendor("ncnn", "ncnn.log", _cause, ncnn_python)


def weights_file(param: str) -> str:
    return f"{param.removesuffix('.param')}.bin"


def network_settings(interface: Interface, batch_axes: dict[str, int | None], precision: Precision) -> dict[str, Any]:
    ports = [port for port in (*interface.inputs, *interface.outputs) if port.shape is not None]
    shapes = {port.name: port.shape for port in ports if all(isinstance(size, int) for size in port.shape or ())}
    return {"shapes": shapes, "batch_axes": batch_axes, "half": precision is Precision.FP16}


def in_python(interface: Interface, details: Details, precision: Precision) -> Runtime:
    settings = network_settings(interface, {name: mat.batch_axis for name, mat in details.mats.items()}, precision)
    return Runtime(Path(__file__).with_name("ncnn_network.py"), f"ncnn {VERSIONS[0]} or newer", "ncnn", settings)


def ncnn_candidate(param: Path, interface: Interface, details: Details, precision: Precision, job: Job) -> Candidate:
    runtime, title = in_python(interface, details, precision), f"ncnn {installed_versions()['ncnn']}"
    note = "On x86, ncnn reads fp16 weights and computes in fp32." if precision is Precision.FP16 else ""
    return replace(NCNN.candidate(param, runtime, title, interface, precision, job), note=note)
