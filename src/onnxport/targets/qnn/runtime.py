"""A context file in Qualcomm's NPU back end, which emulates the chip on x86."""

import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.running import Candidate
from onnxport.core.target import Runtime
from onnxport.precision import Precision
from onnxport.program import Program
from onnxport.program.ports import Interface
from onnxport.targets.onnx_file import onnx_candidate
from onnxport.targets.qnn.chips import SOC_MODELS
from onnxport.targets.shared.vendor import Vendor

PACKAGE = "onnxruntime-qnn"
CONTEXT_SUFFIX = "_ctx.onnx"


class Details(BaseModel):
    chip: str
    context_binary: str
    provider_options: dict[str, str]
    """For onnxruntime's QNN provider, beside the path of its back end."""


def provider_options(chip: str) -> dict[str, str]:
    """Without a chip, the emulator computes in fp32. The second keeps the first and last step on the NPU too."""
    return {"soc_model": str(SOC_MODELS[chip]), "offload_graph_io_quantization": "0"}


def _cause(text: str, log: str) -> str:
    """The exception says only that something would run on the CPU. The log says what."""
    refused = re.findall(r"Unsupported nodes in QNN EP: .*", log)
    return refused[0].rstrip(", ") if refused else re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+/", "", text)


QNN = Vendor("QNN", "qnn.log", _cause)


def graph_file(context: str) -> str:
    """The ONNX file that it was compiled from."""
    return f"{context.removesuffix(CONTEXT_SUFFIX)}.onnx"


def graph_candidate(context: Path, interface: Interface, precision: Precision) -> Candidate:
    file = graph_file(context.name)
    in_onnx = Precision.FP32 if precision is Precision.FP16 else precision
    return onnx_candidate(context.parent, Program.chain({file: interface}), file, in_onnx)


def in_python(chip: str) -> Runtime:
    source, settings = Path(__file__).with_name("qnn_network.py"), {"provider_options": provider_options(chip)}
    note = "This program has run in the emulator on a PC, and not on a device."
    return Runtime(source, f"{PACKAGE} 2.7 or newer", PACKAGE, settings, note)


def context_candidate(context: Path, interface: Interface, chip: str, precision: Precision, job: Job) -> Candidate:
    title = f"the NPU emulator of {PACKAGE} {version(PACKAGE)}"
    return replace(QNN.candidate(context, in_python(chip), title, interface, precision, job), is_compiled=True)
