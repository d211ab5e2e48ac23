"""Intel's OpenVINO: writing its IR in each number format, and running that in the CPU plugin."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, QuantizationPlan, Runtime, RuntimesByLanguage, Scheme
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.graph import is_op
from onnxport.passes.precision.dequantize import TO_QDQ
from onnxport.passes.precision.formats import quantized_operators
from onnxport.passes.precision.ranges import feeds_of, measure_ranges
from onnxport.precision import Precision
from onnxport.program import Program
from onnxport.program.ports import Interface
from onnxport.targets.openvino.options import OpenvinoOptions
from onnxport.targets.shared.converting import (
    REFUSE_QUANTIZED,
    ConverterTarget,
    converted,
    counted_cost,
    missing_from_extra,
    require,
    scratch_file,
)
from onnxport.targets.shared.vendor import Vendor, stored_feeds

_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
"""Without these, the CPU plugin computes in bf16 or quantises activations, wherever the processor can."""
_SOURCE_SCALES = "source-scales"
_NNCF_SCHEMES = ("int8-transformer", "int8", "int8-weights")
_MAX_FP16 = 65504
_RUNTIME = Runtime(
    Path(__file__).with_name("openvino_network.py"),
    "OpenVINO 2026.5 or newer",
    "openvino",
    {"device": "CPU", "config": _CONFIG},
)
_CODE: RuntimesByLanguage = {"python": lambda manifest, file: _RUNTIME}


class Details(BaseModel):
    config: dict[str, str]
    """For `compile_model`."""
    layer_formats: dict[str, int]
    """How many convolutions and matrix products the CPU plugin computed in each type."""


def _cause(text: str, log: str) -> str:
    """Return the error's text without the places in OpenVINO's source through which it was passed on."""
    text = re.sub(r"Exception from \S+:\d+:|Check '.*?' failed at \S+:\d+:|FrontEnd API failed with \w+:", "", text)
    return re.sub(r"(?<![\w/])/\S+/(?=\w+\.(xml|bin|onnx))", "", text.partition("To facilitate the conversion")[0])


_OPENVINO = Vendor("OpenVINO", "openvino.log", _cause)


def _varies(value: ir.Value | None) -> bool:
    return value is not None and not value.is_initializer()


def _build(
    model: Model, stem: str, job: Job, scheme: str, precision: Precision, folder: Path, calibration: Sequence[Sample]
) -> Artifacts:
    """Write `stem`.xml and its weights into `folder`. `scheme` is a precision, or one of the int8 schemes."""
    xml = folder / f"{stem}.xml"
    weights = xml.with_suffix(".bin")
    interface = model.interface()
    uses_nncf = scheme in _NNCF_SCHEMES
    feeds = stored_feeds(feeds_of(interface.inputs, calibration), job) if uses_nncf else []

    def convert(onnx: ir.Model, into: Path) -> Details:
        path = str((into / xml.name).absolute())
        samples = feeds if onnx is model.onnx else feeds[:1]  # One is enough in the search for a node that fails.
        with _OPENVINO.start(Path(__file__).with_name("openvino_script.py"), job) as call:
            call("convert", "convert the model", onnx=scratch_file(onnx, job), xml=path, scheme=scheme, feeds=samples)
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
        [_candidate(xml, interface, precision, job)],
        details=details,
        versions={package: version(package) for package in (["openvino", "nncf"] if uses_nncf else ["openvino"])},
        advice=advice,
        precision=precision,
        cost=counted_cost(model, [xml, weights], "OpenVINO"),
    )


def _doubt_overflow(model: Model, samples: Sequence[Sample], job: Job) -> None:
    """Note a doubt if a tensor is too large for fp16 on the samples.

    The CPU plugin computes fp16 weights in fp32, so the check cannot show it.
    """
    ranges = measure_ranges(model.onnx, model.interface().inputs, samples, job) if samples else {}
    if name := next((name for name, largest in ranges.items() if largest > _MAX_FP16), None):
        job.doubt(
            f"The tensor {name!r} reaches {ranges[name]:.3g}, which fp16 cannot hold. Intel's GPUs and NPUs compute "
            "in fp16. Use --precision fp32, and run the model on the CPU or a GPU."
        )


def _candidate(xml: Path, interface: Interface, precision: Precision, job: Job) -> Candidate:
    title = f"OpenVINO {version('openvino')} on the CPU"
    note = "The CPU plugin reads fp16 weights and computes in fp32." if precision is Precision.FP16 else ""
    return replace(_OPENVINO.candidate(xml, _RUNTIME, title, interface, precision, job), note=note)


class Openvino(ConverterTarget[OpenvinoOptions]):
    name = "openvino"
    options = OpenvinoOptions
    newest_opset = 21
    checked_in = "OpenVINO, on the CPU"
    caveats = ("Intel's GPUs and NPUs, and other processors. The files ran only on this PC's CPU.",)
    code = _CODE

    def missing(self) -> list[Missing]:
        return missing_from_extra("openvino", "openvino", "nncf")

    def first_passes(self, options: OpenvinoOptions) -> Iterator[Pass]:
        yield TO_QDQ
        if options.asks_for(Precision.FP32) or options.asks_for(Precision.FP16):
            yield REFUSE_QUANTIZED
        yield EXPAND_CONTRIB

    def convert(
        self,
        model: Model,
        options: OpenvinoOptions,
        job: Job,
        folder: Path,
        precision: Precision,
        calibration: Sequence[Sample] = (),
    ) -> Artifacts:
        if quantized_operators(model.onnx):  # A source that is quantised already keeps its scales.
            return _build(model, options.name, job, _SOURCE_SCALES, Precision.INT8, folder, ())
        return _build(model, options.name, job, str(precision), precision, folder, calibration)

    def quantization_plan(self, model: Model, options: OpenvinoOptions, job: Job) -> QuantizationPlan:
        def scheme(name: str, precision: Precision) -> Scheme:
            return Scheme(name, precision, partial(_build, model, options.name, job, name, precision))

        if quantized_operators(model.onnx):
            return QuantizationPlan([scheme(_SOURCE_SCALES, Precision.INT8)])
        has_attention = any(is_op(node, "MatMul") and all(map(_varies, node.inputs)) for node in model.onnx.graph)
        in_int8 = _NNCF_SCHEMES if has_attention else _NNCF_SCHEMES[1:]
        return QuantizationPlan([*(scheme(name, Precision.INT8) for name in in_int8), scheme("fp16", Precision.FP16)])

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        require(missing_from_extra("openvino", "openvino"))
        xml = folder / str(manifest.target.file)
        return [_candidate(xml, manifest.program.interface, manifest.target.precision, job)]

    def side_files(self, manifest: Manifest) -> list[str]:
        return [Path(str(manifest.target.file)).with_suffix(".bin").name]


TARGET = Openvino()
