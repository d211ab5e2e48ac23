"""Tencent's ncnn: converting a graph with pnnx, and running the .param and .bin that it writes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.board import Library
from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.messages import log, some_of
from onnxport.core.model import MAIN, Model
from onnxport.core.names import source_names
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, QuantizationPlan, Runtime, RuntimesByLanguage, Scheme, Symbol
from onnxport.errors import RunError
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.editor import Editor
from onnxport.passes.inputs import FLOAT_INPUTS, WIDEN
from onnxport.precision import Precision
from onnxport.processing import Cast
from onnxport.processing.base import optional
from onnxport.program import Program
from onnxport.program.ports import Input, Interface, Port
from onnxport.quantization.layers import layers_of
from onnxport.quantization.stage import Quantized, Stage
from onnxport.targets.ncnn.arm import fp16_on_arm, int8_on_arm
from onnxport.targets.ncnn.environment import TOOLCHAIN, VERSIONS, installed_versions, missing_toolchain, ncnn_python
from onnxport.targets.ncnn.int8 import (
    RULES,
    Int8Layer,
    require_mostly_int8,
    split_qdq,
    with_float_layers_marked,
    write_int8,
)
from onnxport.targets.ncnn.options import NcnnOptions
from onnxport.targets.ncnn.rewriting import QUIRKS
from onnxport.targets.shared.converting import REFUSE_QUANTIZED, ConverterTarget, converted, counted_cost, scratch_file
from onnxport.targets.shared.vendor import Vendor

_FP16_OFF = (
    "Before load_param, set use_fp16_packed, use_fp16_storage and use_fp16_arithmetic in net.opt to false. "
    "Otherwise ncnn computes in fp16 on ARM, which was not checked."
)
_INT8_OPTIONS = (
    "Keep the defaults in net.opt, with use_int8_inference on and use_vulkan_compute off. "
    "ncnn must be built with NCNN_INT8, as it is by default."
)
_MAKEFILE = """
# A release of ncnn with its shared library, or the prefix where it is installed.
# For the static one, also give: NCNN_LIBS="-lstdc++ -fopenmp"
NCNN ?= /usr/local
RUNTIME_FLAGS += -isystem $(NCNN)/include/ncnn
RUNTIME_LIBS += -L$(NCNN)/lib -Wl,-rpath,$(abspath $(NCNN))/lib -lncnn $(NCNN_LIBS)
"""
_LIBRARY = Library("ncnn", ("c_api.h",), "NCNN")
_CMAKE = """
# NCNN is a release of ncnn, or the prefix where it is installed. Your project may also build the target `ncnn` itself.
if(NOT TARGET ncnn)
  enable_language(CXX)
  find_package(ncnn CONFIG REQUIRED HINTS "${NCNN}" CMAKE_FIND_ROOT_PATH_BOTH)
endif()
target_link_libraries(${LIBRARY} PRIVATE ncnn)
"""


class Mat(BaseModel):
    shape: list[int]
    """From the outermost axis: w, or h and w, or c, h and w, or c, d, h and w."""
    batch_axis: int | None
    """The axis of the port's shape that the Mat does not have."""


class Details(BaseModel):
    mats: dict[str, Mat]
    float_layers: list[str] | None = optional()
    """In int8: the convolutions and matrix products that the files hold in float, by their names in ONNX."""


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
    return {"shapes": shapes, "batch_axes": batch_axes, "half": precision is not Precision.FP32}


def _runtime(interface: Interface, details: Details, precision: Precision) -> Runtime:
    settings = _network_settings(interface, {name: mat.batch_axis for name, mat in details.mats.items()}, precision)
    return Runtime(
        Path(__file__).with_name("ncnn_network.py"), f"ncnn {VERSIONS[0]} or newer", "ncnn", settings, module="ncnn"
    )


def _candidate(param: Path, interface: Interface, details: Details, precision: Precision, job: Job) -> Candidate:
    runtime, title = _runtime(interface, details, precision), f"ncnn {installed_versions()['ncnn']}"
    note = "On x86, ncnn reads fp16 weights and computes in fp32." if precision is Precision.FP16 else ""
    return replace(NCNN.candidate(param, runtime, title, interface, precision, job), note=note)


def _in_python(manifest: Manifest, file: str) -> Runtime:
    return _runtime(manifest.program.interface, manifest.target.details(Details), manifest.target.precision)


def _in_c(manifest: Manifest, file: str) -> Runtime:
    interface, mats = manifest.program.interface, manifest.target.details(Details).mats

    def batch_axes(ports: Sequence[Port]) -> Symbol:
        axes = [mats[port.name].batch_axis for port in ports]
        return Symbol(f"{{{', '.join('NO_BATCH' if axis is None else str(axis) for axis in axes)}}}")

    runtime = _in_python(manifest, file)
    settings = {
        "allows_fp16": runtime.settings["half"],
        "input_batch_axes": batch_axes(interface.inputs),
        "output_batch_axes": batch_axes(interface.outputs),
    }
    return replace(
        runtime,
        source=runtime.source.with_suffix(".c"),
        needs=_MAKEFILE,
        cmake=_CMAKE,
        library=_LIBRARY,
        settings=settings,
    )


_CODE: RuntimesByLanguage = {"python": _in_python, "c": _in_c}


class Ncnn(ConverterTarget[NcnnOptions]):
    name = "ncnn"
    options = NcnnOptions
    newest_opset = 19
    static_shapes = True
    lacking_operators = frozenset(
        {"TopK", "NonMaxSuppression", "NonZero", "ArgMax", "Gather", "GatherElements", "GatherND"}
    )
    toolchain = TOOLCHAIN
    checked_in = "ncnn, on the CPU"
    caveats = ("Other processors, and Vulkan. The files ran only on this PC's CPU.",)
    code = _CODE
    libraries = (_LIBRARY.name,)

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
        if precision is Precision.INT8:
            artifacts = _Int8(model, options.name, job).scheme.build(folder, calibration)
            assert artifacts is not None
            return artifacts
        artifacts = _build(model, options.name, job, folder, precision)
        if precision is Precision.FP16:
            artifacts.candidates.append(fp16_on_arm(model, job))
        else:
            artifacts.advice.append(_FP16_OFF)
        return artifacts

    def quantization_plan(self, model: Model, options: NcnnOptions, job: Job) -> QuantizationPlan:
        int8 = _Int8(model, options.name, job)
        return QuantizationPlan([int8.scheme, int8.mixed_schemes, self.scheme(model, options, job, Precision.FP16)])

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        target, interface = manifest.target, manifest.program.interface
        return [_candidate(folder / str(target.file), interface, target.details(Details), target.precision, job)]

    def side_files(self, manifest: Manifest) -> list[str]:
        return [_weights_file(str(manifest.target.file))]


TARGET = Ncnn()


class _Int8:
    """The int8 schemes of one model."""

    def __init__(self, model: Model, stem: str, job: Job) -> None:
        self._model, self._stem, self._job = with_float_layers_marked(model), stem, job
        self._stage = Stage(self._model, RULES, job)
        self.scheme = Scheme("int8", Precision.INT8, self._build)
        self.mixed_schemes = self._stage.mixed_schemes(self._compile)

    def _build(self, folder: Path, samples: Sequence[Sample]) -> Artifacts | None:
        require_mostly_int8(self._model.onnx, self._model.kept_in_float)  # Before the calibration, which takes long.
        return self._stage.scheme(self._compile).build(folder, samples)

    def _compile(self, quantized: Quantized, folder: Path) -> Artifacts:
        onnx, layers = split_qdq(quantized.onnx)
        for rule in QUIRKS:  # The quantiser may have raised the opset.
            rule.apply(Editor(onnx))
        model = replace(self._model, graphs={MAIN: onnx})
        artifacts = _build(model, self._stem, self._job, folder, Precision.INT8, layers)
        assert isinstance(artifacts.details, Details)
        in_float = artifacts.details.float_layers or []
        require_mostly_int8(onnx, set(in_float) - set(quantized.record.wide_layers))
        if in_float:
            artifacts.details.float_layers = source_names(in_float, onnx.graph)
            artifacts.advice.append(f"These layers stay in float: {some_of(artifacts.details.float_layers)}.")
        artifacts.advice.append(_INT8_OPTIONS)
        artifacts.candidates.append(int8_on_arm(quantized.onnx, model.interface(), self._job))
        return artifacts


def _build(
    model: Model,
    stem: str,
    job: Job,
    folder: Path,
    precision: Precision,
    int8_layers: Mapping[bytes, Int8Layer] | None = None,
) -> Artifacts:
    """Write `stem`.param and its weights into `folder`. `int8_layers` comes from `split_qdq`."""
    param = folder / f"{stem}.param"
    weights = _weights_file(param.name)
    log.info("Converting with pnnx")
    convert = partial(_convert, file=param.name, precision=precision, int8_layers=int8_layers, job=job)
    details, complaints = converted(model, job, folder, convert)
    for complaint in complaints:
        job.doubt(
            f'pnnx could not convert something, and went on: "{complaint}". Other inputs may show the difference. '
            "Replace that operator in the model, or end the graph before it with --outputs."
        )
    interface = _ncnn_interface(model)
    return Artifacts(
        Program.chain({param.name: interface}),
        param.name,
        [param.name, weights],
        [_candidate(param, interface, details, precision, job)],
        details=details,
        versions=installed_versions(),
        advice=[_mats_text(details)],
        cost=counted_cost(model, [param, folder / weights], "ncnn"),
    )


def _convert(
    onnx: ir.Model,
    folder: Path,
    file: str,
    precision: Precision,
    int8_layers: Mapping[bytes, Int8Layer] | None,
    job: Job,
) -> tuple[Details, list[str]]:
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
        float_layers = None
        if int8_layers is not None:
            in_int8 = write_int8(Path(param), call("layer_sizes", "load what pnnx wrote", param=param), int8_layers)
            float_layers = [layer.name for layer in layers_of(onnx.graph) if layer.name not in in_int8]
        settings = _network_settings(interface, axes, precision)
        zeros = {port.name: np.zeros(settings["shapes"][port.name], port.dtype) for port in interface.inputs}
        shapes = call("mat_shapes", "run what pnnx wrote", param=param, feeds=zeros, outputs=outputs, settings=settings)
    mats = {name: Mat(shape=shape, batch_axis=axes[name]) for name, shape in shapes.items()}
    return Details(mats=mats, float_layers=float_layers), result["complaints"]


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
