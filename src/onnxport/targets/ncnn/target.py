"""Tencent's ncnn: converting a graph with pnnx, and running the .param and .bin that it writes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, QuantizationPlan, Runtime, RuntimesByLanguage
from onnxport.errors import RunError
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.inputs import FLOAT_INPUTS
from onnxport.passes.precision.as_written import as_written_runner
from onnxport.passes.precision.half import to_half
from onnxport.precision import Precision
from onnxport.processing import Cast
from onnxport.program import Program
from onnxport.program.ports import Input, Interface
from onnxport.targets.ncnn.environment import TOOLCHAIN, VERSIONS, installed_versions, missing_toolchain, ncnn_python
from onnxport.targets.ncnn.options import NcnnOptions
from onnxport.targets.ncnn.rewriting import QUIRKS, WIDEN
from onnxport.targets.shared.converting import REFUSE_QUANTIZED, ConverterTarget, converted, counted_cost, scratch_file
from onnxport.targets.shared.vendor import Vendor

_ON_ARM = "ncnn computes in fp16 on ARM, and this check stands in for that. If only it fails, use --precision fp32."
_FP16_OFF = (
    "Before load_param, set use_fp16_packed, use_fp16_storage and use_fp16_arithmetic in net.opt to false. "
    "Otherwise ncnn computes in fp16 on ARM, which was not checked."
)


class Mat(BaseModel):
    shape: list[int]
    """From the outermost axis: w, or h and w, or c, h and w, or c, d, h and w."""
    batch_axis: int | None
    """The axis of the port's shape that the Mat does not have."""


class Details(BaseModel):
    mats: dict[str, Mat]


def _cause(text: str, log: str) -> str:
    """Find the cause of a failure in the worker's log. ncnn returns a number, and prints why."""
    before = log.rpartition("Traceback (most recent call last)")[0].strip().splitlines()[-3:]
    printed = [line for line in before if re.search("not exists|failed|error|too old", line)]
    return printed[0] if printed and not text.startswith("pnnx") else text


NCNN = Vendor("ncnn", "ncnn.log", _cause, ncnn_python)


def _weights_file(param: str) -> str:
    return f"{param.removesuffix('.param')}.bin"


def _network_settings(interface: Interface, batch_axes: dict[str, int | None], precision: Precision) -> dict[str, Any]:
    """Return the keyword arguments of `Network` in ncnn_network.py."""
    ports = [port for port in (*interface.inputs, *interface.outputs) if port.shape is not None]
    shapes = {port.name: port.shape for port in ports if all(isinstance(size, int) for size in port.shape or ())}
    return {"shapes": shapes, "batch_axes": batch_axes, "half": precision is Precision.FP16}


def _runtime(interface: Interface, details: Details, precision: Precision) -> Runtime:
    settings = _network_settings(interface, {name: mat.batch_axis for name, mat in details.mats.items()}, precision)
    return Runtime(Path(__file__).with_name("ncnn_network.py"), f"ncnn {VERSIONS[0]} or newer", "ncnn", settings)


def _candidate(param: Path, interface: Interface, details: Details, precision: Precision, job: Job) -> Candidate:
    runtime, title = _runtime(interface, details, precision), f"ncnn {installed_versions()['ncnn']}"
    note = "On x86, ncnn reads fp16 weights and computes in fp32." if precision is Precision.FP16 else ""
    return replace(NCNN.candidate(param, runtime, title, interface, precision, job), note=note)


def _in_python(manifest: Manifest, file: str) -> Runtime:
    return _runtime(manifest.program.interface, manifest.target.details(Details), manifest.target.precision)


_CODE: RuntimesByLanguage = {"python": _in_python}


class Ncnn(ConverterTarget[NcnnOptions]):
    name = "ncnn"
    options = NcnnOptions
    newest_opset = 19
    static_shapes = True
    calibrates = False
    lacking_operators = frozenset(
        {"TopK", "NonMaxSuppression", "NonZero", "ArgMax", "Gather", "GatherElements", "GatherND"}
    )
    toolchain = TOOLCHAIN
    checked_in = "ncnn, on the CPU"
    caveats = ("Other processors, and Vulkan. The files ran only on this PC's CPU.",)
    code = _CODE

    def missing(self) -> list[Missing]:
        return missing_toolchain()

    def require_toolchain(self, options: NcnnOptions) -> None:
        installed_versions()

    def first_passes(self, options: NcnnOptions) -> Iterable[Pass]:
        return (REFUSE_QUANTIZED, WIDEN, FLOAT_INPUTS, EXPAND_CONTRIB)

    def last_passes(self, options: NcnnOptions) -> Iterable[Pass]:
        return [rule.as_pass() for rule in QUIRKS]

    def convert(
        self,
        model: Model,
        options: NcnnOptions,
        job: Job,
        folder: Path,
        precision: Precision,
        calibration: Sequence[Sample] = (),
    ) -> Artifacts:
        param = folder / f"{options.name}.param"
        weights = _weights_file(param.name)
        log.info("Converting with pnnx")
        details, complaints = converted(
            model, job, folder, partial(_convert, file=param.name, precision=precision, job=job)
        )
        for complaint in complaints:
            job.doubt(
                f'pnnx could not convert something, and went on: "{complaint}". Other inputs may show the difference. '
                "Replace that operator in the model, or end the graph before it with --outputs."
            )
        interface = _ncnn_interface(model)
        candidates = [_candidate(param, interface, details, precision, job)]
        advice = [_mats_text(details)]
        if precision is Precision.FP16:
            candidates.append(_half_arithmetic(model, job))
        else:
            advice.append(_FP16_OFF)
        return Artifacts(
            Program.chain({param.name: interface}),
            param.name,
            [param.name, weights],
            candidates,
            details=details,
            versions=installed_versions(),
            advice=advice,
            cost=counted_cost(model, [param, folder / weights], "ncnn"),
        )

    def quantization_plan(self, model: Model, options: NcnnOptions, job: Job) -> QuantizationPlan:
        """Offer only fp16. No package has ncnn2table and ncnn2int8, so there is no int8."""
        return QuantizationPlan([self.scheme(model, options, job, Precision.FP16)])

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        target, interface = manifest.target, manifest.program.interface
        return [_candidate(folder / str(target.file), interface, target.details(Details), target.precision, job)]

    def side_files(self, manifest: Manifest) -> list[str]:
        return [_weights_file(str(manifest.target.file))]


TARGET = Ncnn()


def _convert(onnx: ir.Model, folder: Path, file: str, precision: Precision, job: Job) -> tuple[Details, list[str]]:
    """Write `file` and its weights into `folder`. Returns the Mats, and what pnnx said that it left out.

    The result runs once in ncnn, because pnnx reports success for files that ncnn cannot load.
    """
    param = str((folder / file).absolute())
    interface = _ncnn_interface(Model.of(onnx))
    outputs = [port.name for port in interface.outputs]
    with NCNN.start(Path(__file__).with_name("ncnn_script.py"), job) as call:
        source = scratch_file(onnx, job)
        result = call("convert", "convert the model", onnx=source, param=param, half=precision is Precision.FP16)
        axes = result["batch_axes"]
        if axes.keys() != {port.name for port in (*interface.inputs, *interface.outputs)}:
            raise RunError(
                f"pnnx gave the tensors {', '.join(axes) or 'no names'}, and the model has "
                f"{len(interface.inputs)} inputs and {len(outputs)} outputs."
            )
        settings = _network_settings(interface, axes, precision)
        zeros = {port.name: np.zeros(settings["shapes"][port.name], port.dtype) for port in interface.inputs}
        mats = call("mat_shapes", "run what pnnx wrote", param=param, feeds=zeros, outputs=outputs, settings=settings)
    details = Details(mats={name: Mat(shape=shape, batch_axis=axes[name]) for name, shape in mats.items()})
    return details, result["complaints"]


def _half_arithmetic(model: Model, job: Job) -> Candidate:
    """Return a candidate that rounds every tensor to fp16. On a PC, ncnn cannot show an overflow."""

    def halved() -> ir.Model:
        onnx = model.onnx.clone()
        to_half(onnx, ranges={})
        return onnx

    interface = model.interface()
    runner = as_written_runner(halved, job.scratch).through(interface)
    return Candidate("the graph in fp16", runner, Precision.FP16, interface=interface, note=_ON_ARM)


def _ncnn_interface(model: Model) -> Interface:
    """Return the model's ports as ncnn has them.

    pnnx names the tensors by their position in the graph, and a Mat holds float32 or int32.
    """
    interface, graph = model.interface(), model.onnx.graph
    inputs = {value.name: f"in{index}" for index, value in enumerate(graph.inputs)}
    outputs = {value.name: f"out{index}" for index, value in enumerate(graph.outputs)}
    for port in interface.inputs:
        port.name, port.source_name = inputs[port.name], port.key
        _feed_as_32_bits(port)
    for output in interface.outputs:
        output.name, output.source_name, output.dtype = outputs[output.name], output.key, "float32"
    return interface


def _feed_as_32_bits(port: Input) -> None:
    dtype = "int32" if "int" in str(port.dtype) else "float32"
    if port.dtype != dtype:
        port.dtype, port.preprocess = dtype, [*port.preprocess, Cast(dtype=dtype)]


def _mats_text(details: Details) -> str:
    def sizes(mat: Mat) -> str:
        axes = ("w", "hw", "chw", "cdhw")[len(mat.shape) - 1]
        return " ".join(f"{axis}={size}" for axis, size in reversed([*zip(axes, mat.shape, strict=True)]))

    mats = "; ".join(f"{name} is {sizes(mat)}" for name, mat in details.mats.items())
    return f"An ncnn::Mat does not count the batch among its axes: {mats}."
