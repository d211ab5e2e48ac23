"""A graph through pnnx, and once through ncnn: pnnx reports success for files that ncnn cannot load."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.running import Candidate
from onnxport.core.target import Artifacts
from onnxport.errors import RunError
from onnxport.passes.precision.as_written import as_written_runner
from onnxport.passes.precision.half import to_half
from onnxport.precision import Precision
from onnxport.processing import Cast
from onnxport.program import Program
from onnxport.program.ports import Input, Interface
from onnxport.targets.ncnn.environment import installed_versions
from onnxport.targets.ncnn.runtime import NCNN, Details, Mat, ncnn_candidate, network_settings, weights_file
from onnxport.targets.shared.converting import converted, counted_cost, scratch_file

_ON_ARM = "ncnn computes in fp16 on ARM, and this check stands in for that. If only it fails, use --precision fp32."
_FP16_OFF = (
    "Before load_param, set use_fp16_packed, use_fp16_storage and use_fp16_arithmetic in net.opt to false. "
    "Otherwise ncnn computes in fp16 on ARM, which was not checked."
)


def build_bundle(model: Model, job: Job, param: Path, precision: Precision) -> Artifacts:
    """Write the file `param`, and its weights beside it."""
    folder, half = param.parent, precision is Precision.FP16
    log.info("Converting with pnnx")
    details, complaints = converted(
        model, job, folder, partial(_convert, file=param.name, precision=precision, job=job)
    )
    for complaint in complaints:
        job.doubt(
            f'pnnx could not convert something, and went on: "{complaint}". Other inputs may show the difference. '
            "Replace that operator in the model, or end the graph before it with --outputs."
        )
    interface, weights = _ncnn_interface(model), weights_file(param.name)
    candidates = [ncnn_candidate(param, interface, details, precision, job)]
    return Artifacts(
        Program.chain({param.name: interface}),
        param.name,
        [param.name, weights],
        [*candidates, _half_arithmetic(model, job)] if half else candidates,
        details=details,
        versions=installed_versions(),
        advice=[_mats_text(details), *([] if half else [_FP16_OFF])],
        cost=counted_cost(model, [param, folder / weights], "ncnn"),
    )


def _convert(onnx: ir.Model, folder: Path, file: str, precision: Precision, job: Job) -> tuple[Details, list[str]]:
    param, interface = str((folder / file).absolute()), _ncnn_interface(Model.of(onnx))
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
        settings = network_settings(interface, axes, precision)
        zeros = {port.name: np.zeros(settings["shapes"][port.name], port.dtype) for port in interface.inputs}
        mats = call("mat_shapes", "run what pnnx wrote", param=param, feeds=zeros, outputs=outputs, settings=settings)
    details = Details(mats={name: Mat(shape=shape, batch_axis=axes[name]) for name, shape in mats.items()})
    return details, result["complaints"]


def _half_arithmetic(model: Model, job: Job) -> Candidate:
    """On a PC, ncnn cannot show an overflow."""

    def halved() -> ir.Model:
        onnx = model.onnx.clone()
        to_half(onnx, ranges={})
        return onnx

    interface = model.interface()
    runner = as_written_runner(halved, job.scratch).through(interface)
    return Candidate("the graph in fp16", runner, Precision.FP16, interface=interface, note=_ON_ARM)


def _ncnn_interface(model: Model) -> Interface:
    """pnnx names the tensors by their position in the graph, and a Mat holds float32 or int32."""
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
