"""Writing an OpenVINO IR, in each of its number formats, and running it in the CPU plugin."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, QuantizationPlan, Runtime, Scheme
from onnxport.passes.graph import is_op
from onnxport.passes.precision.formats import quantized_operators
from onnxport.passes.precision.ranges import feeds_of, measure_ranges
from onnxport.precision import Precision
from onnxport.program import Program
from onnxport.program.ports import Interface
from onnxport.targets.shared.converting import converted, counted_cost, scratch_file
from onnxport.targets.shared.vendor import Vendor, stored_feeds

_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
"""Without these, the CPU plugin computes in bf16 or quantises activations, wherever the processor can."""
_SOURCE_SCALES = "source-scales"
_NNCF_SCHEMES = ("int8-transformer", "int8", "int8-weights")
_LARGEST_HALF = 65504
IN_PYTHON = Runtime(
    Path(__file__).with_name("openvino_network.py"),
    "OpenVINO 2026.5 or newer",
    "openvino",
    {"device": "CPU", "config": _CONFIG},
)


class Details(BaseModel):
    config: dict[str, str]
    """For `compile_model`."""
    layer_formats: dict[str, int]
    """How many convolutions and matrix products the CPU plugin computed in each type."""


def _cause(text: str, log: str) -> str:
    """Without the places in OpenVINO's source through which the error was passed on."""
    text = re.sub(r"Exception from \S+:\d+:|Check '.*?' failed at \S+:\d+:|FrontEnd API failed with \w+:", "", text)
    return re.sub(r"(?<![\w/])/\S+/(?=\w+\.(xml|bin|onnx))", "", text.partition("To facilitate the conversion")[0])


_OPENVINO = Vendor("OpenVINO", "openvino.log", _cause)


def quantization_plan(model: Model, stem: str, job: Job) -> QuantizationPlan:
    def scheme(name: str, precision: Precision) -> Scheme:
        return Scheme(name, precision, partial(_build, model, stem, job, name, precision))

    if quantized_operators(model.onnx):
        return QuantizationPlan([scheme(_SOURCE_SCALES, Precision.INT8)])
    has_attention = any(is_op(node, "MatMul") and all(map(_varies, node.inputs)) for node in model.onnx.graph)
    in_int8 = _NNCF_SCHEMES if has_attention else _NNCF_SCHEMES[1:]
    return QuantizationPlan([*(scheme(name, Precision.INT8) for name in in_int8), scheme("fp16", Precision.FP16)])


def _varies(value: ir.Value | None) -> bool:
    return value is not None and not value.is_initializer()


def build_bundle(
    model: Model, stem: str, job: Job, folder: Path, precision: Precision, calibration: Sequence[Sample] = ()
) -> Artifacts:
    """A source that is quantised already keeps its scales."""
    if quantized_operators(model.onnx):
        return _build(model, stem, job, _SOURCE_SCALES, Precision.INT8, folder, ())
    return _build(model, stem, job, str(precision), precision, folder, calibration)


def _build(
    model: Model, stem: str, job: Job, scheme: str, precision: Precision, folder: Path, calibration: Sequence[Sample]
) -> Artifacts:
    xml, interface = folder / f"{stem}.xml", model.interface()
    weights, uses_nncf = xml.with_suffix(".bin"), scheme in _NNCF_SCHEMES
    feeds = stored_feeds(feeds_of(interface.inputs, calibration), job) if uses_nncf else []

    def convert(onnx: ir.Model, into: Path) -> Details:
        path, some = str((into / xml.name).absolute()), feeds if onnx is model.onnx else feeds[:1]
        with _OPENVINO.start(Path(__file__).with_name("openvino_script.py"), job) as call:
            call("convert", "convert the model", onnx=scratch_file(onnx, job), xml=path, scheme=scheme, feeds=some)
            formats = call("layer_formats", "compile the model for the CPU", xml=path, config=_CONFIG)
        return Details(config=_CONFIG, layer_formats=formats)

    log.info("Quantising with NNCF" if uses_nncf else "Converting with OpenVINO")
    details = converted(model, job, folder, convert)
    if precision is Precision.FP16:
        _doubt_overflow(model, calibration, job)
    advice = [
        f"Keep {weights.name} beside {xml.name}: it holds the weights.",
        f"Give compile_model the config {_CONFIG}. Without it, some processors compute in bf16.",
    ]
    if scheme == "int8-weights":
        advice.append("Only the weights are int8. The model computes in float, so it is smaller but hardly faster.")
    return Artifacts(
        Program.chain({xml.name: interface}),
        xml.name,
        [xml.name, weights.name],
        [openvino_candidate(xml, interface, precision, job)],
        details=details,
        versions={package: version(package) for package in (["openvino", "nncf"] if uses_nncf else ["openvino"])},
        advice=advice,
        precision=precision,
        cost=counted_cost(model, [xml, weights], "OpenVINO"),
    )


def _doubt_overflow(model: Model, samples: Sequence[Sample], job: Job) -> None:
    """The CPU plugin computes fp16 weights in fp32, so the check cannot show it."""
    ranges = measure_ranges(model.onnx, model.interface().inputs, samples, job) if samples else {}
    if name := next((name for name, largest in ranges.items() if largest > _LARGEST_HALF), None):
        job.doubt(
            f"The tensor {name!r} reaches {ranges[name]:.3g}, which fp16 cannot hold. Intel's GPUs and NPUs compute "
            "in fp16. Use --precision fp32, and run the model on the CPU or a GPU."
        )


def openvino_candidate(xml: Path, interface: Interface, precision: Precision, job: Job) -> Candidate:
    title = f"OpenVINO {version('openvino')} on the CPU"
    note = "The CPU plugin reads fp16 weights and computes in fp32." if precision is Precision.FP16 else ""
    return replace(_OPENVINO.candidate(xml, IN_PYTHON, title, interface, precision, job), note=note)
