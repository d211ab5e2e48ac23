"""Intel's OpenVINO: writing its IR in each number format, and running that in the CPU plugin."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.board import Library
from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.messages import log
from onnxport.core.model import MAIN, Model
from onnxport.core.names import source_name
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, MixedSchemes, QuantizationPlan, Runtime, RuntimesByLanguage, Scheme, Symbol
from onnxport.errors import RunError
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.precision.dequantize import TO_QDQ
from onnxport.passes.precision.formats import quantized_operators
from onnxport.passes.precision.ranges import measure_ranges
from onnxport.precision import Precision
from onnxport.program import Program
from onnxport.program.ports import Interface
from onnxport.quantization.layers import layers_of
from onnxport.quantization.stage import Quantized, Stage
from onnxport.targets.openvino.options import OpenvinoOptions
from onnxport.targets.openvino.quantization import RULES, compress_weights, in_fp32
from onnxport.targets.shared.converting import (
    REFUSE_QUANTIZED,
    ConverterTarget,
    converted,
    counted_cost,
    missing_from_extra,
    require,
    scratch_file,
)
from onnxport.targets.shared.int8_weights import embedding_tables, quantize_tables
from onnxport.targets.shared.vendor import Vendor

_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
"""Without these, the CPU plugin computes in bf16 or quantises activations, wherever the processor can."""
_NO_LAYERS = "The model has no convolution or matrix product with weights."
_ONLY_WEIGHTS = "Only the weights are int8. The model computes in float, so it is smaller but hardly faster."
_MAX_FP16 = 65504
_RUNTIME = Runtime(
    Path(__file__).with_name("openvino_network.py"),
    "OpenVINO 2026.5 or newer",
    "openvino",
    {"device": "CPU", "config": _CONFIG},
    module="openvino",
)
_MAKEFILE = """
# The folder `runtime` of a release of OpenVINO, the prefix where it is installed, or the folder of its Python package.
OPENVINO ?= /usr
OPENVINO_LIB ?= $(firstword $(wildcard $(addprefix $(OPENVINO)/,$(addsuffix /libopenvino_c.so*,lib lib/* libs))))
RUNTIME_FLAGS += -isystem $(OPENVINO)/include
RUNTIME_LIBS += $(or $(OPENVINO_LIB),-lopenvino_c) -Wl,-rpath,$(abspath $(dir $(OPENVINO_LIB)))
"""
_LIBRARY = Library("openvino_c", ("openvino/c/openvino.h",), "OPENVINO")
_CMAKE = """
# OPENVINO is the folder `runtime` of a release, or the folder of its Python package.
enable_language(CXX)
find_package(OpenVINO REQUIRED COMPONENTS Runtime HINTS "${OPENVINO}" CMAKE_FIND_ROOT_PATH_BOTH)
target_link_libraries(${LIBRARY} PRIVATE openvino::runtime::c)
"""
_RUNTIME_IN_C = Runtime(
    _RUNTIME.source.with_suffix(".c"),
    _RUNTIME.title,
    _MAKEFILE,
    {
        "openvino_device": "CPU",
        "openvino_properties": Symbol(", ".join(f'{{"{key}", "{value}"}}' for key, value in _CONFIG.items())),
    },
    cmake=_CMAKE,
    library=_LIBRARY,
)
_CODE: RuntimesByLanguage = {"python": lambda manifest, file: _RUNTIME, "c": lambda manifest, file: _RUNTIME_IN_C}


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


def _build(model: Model, stem: str, job: Job, precision: Precision, folder: Path, *, fold: bool = False) -> Artifacts:
    """Write `stem`.xml and its weights into `folder`. For int8, the graph holds the integers already."""
    xml = folder / f"{stem}.xml"
    weights = xml.with_suffix(".bin")
    interface = model.interface()

    def convert(onnx: ir.Model, into: Path) -> Details:
        path, half = str((into / xml.name).absolute()), precision is Precision.FP16
        with _OPENVINO.start(Path(__file__).with_name("openvino_script.py"), job) as call:
            call("convert", "convert the model", onnx=scratch_file(onnx, job), xml=path, half=half, fold=fold)
            formats = call("layer_formats", "compile the model for the CPU", xml=path, config=_CONFIG)
        return Details(config=_CONFIG, layer_formats=formats)

    log.info("Converting with OpenVINO")
    details = converted(model, job, folder, convert)
    return Artifacts(
        Program.chain({xml.name: interface}),
        xml.name,
        [xml.name, weights.name],
        [_candidate(xml, interface, precision, job)],
        details=details,
        versions={"openvino": version("openvino")},
        advice=[
            f"Keep {weights.name} beside {xml.name}: it holds the weights.",
            f"Give compile_model the config {_CONFIG}. Without it, some processors compute in bf16.",
        ],
        precision=precision,
        cost=counted_cost(model, [xml, weights], "OpenVINO"),
    )


class _Int8:
    """The int8 schemes of one float model."""

    def __init__(self, model: Model, stem: str, job: Job) -> None:
        self._model, self._stem, self._job = in_fp32(model), stem, job
        self._stage = Stage(self._model, RULES, job)
        self.scheme = Scheme("int8", Precision.INT8, self._calibrated)
        self.weights_only = Scheme("int8-weights", Precision.INT8, self._weights_only)
        self.mixed_schemes = self._stage.mixed_schemes(self._compile)

    def _calibrated(self, folder: Path, samples: Sequence[Sample]) -> Artifacts | None:
        if not layers_of(self._model.onnx.graph):
            raise RunError(_NO_LAYERS, "Use --precision fp16.")
        return self._stage.scheme(self._compile).build(folder, samples)

    def _compile(self, quantized: Quantized, folder: Path) -> Artifacts:
        artifacts = self._finish(replace(self._model, graphs={MAIN: quantized.onnx.clone()}), folder)
        assert isinstance(artifacts.details, Details)
        formats = artifacts.details.layer_formats
        if formats and not formats.keys() & {"u8", "i8"} and not quantized.record.wide_layers:
            raise RunError("The build is not int8: OpenVINO computes all its layers in float.", "Use --precision fp16.")
        return artifacts

    def _weights_only(self, folder: Path, samples: Sequence[Sample]) -> Artifacts:
        model = self._model.clone()
        if not layers_of(model.onnx.graph) and not embedding_tables(model.onnx):
            raise RunError(_NO_LAYERS, "Use --precision fp16.")
        compress_weights(model)
        artifacts = self._finish(model, folder)
        artifacts.advice.append(_ONLY_WEIGHTS)
        return artifacts

    def _finish(self, model: Model, folder: Path) -> Artifacts:
        quantize_tables(model.onnx)
        return _build(model, self._stem, self._job, Precision.INT8, folder, fold=True)


def _doubt_overflow(model: Model, samples: Sequence[Sample], job: Job) -> None:
    """Note a doubt if a tensor is too large for fp16 on the samples.

    The CPU plugin computes fp16 weights in fp32, so the check cannot show it.
    """
    ranges = measure_ranges(model.onnx, model.interface().inputs, samples, job) if samples else {}
    if name := next((name for name, largest in ranges.items() if largest > _MAX_FP16), None):
        shown = source_name(name, model.onnx.graph) or name
        job.doubt(
            f"The tensor {shown!r} reaches {ranges[name]:.3g}, which fp16 cannot hold. Intel's GPUs and NPUs compute "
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
    libraries = (_LIBRARY.name,)

    def missing(self) -> list[Missing]:
        return missing_from_extra("openvino", "openvino")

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
            return _build(model, options.name, job, Precision.INT8, folder)
        if precision is Precision.INT8:
            artifacts = _Int8(model, options.name, job).scheme.build(folder, calibration)
            assert artifacts is not None
            return artifacts
        artifacts = _build(model, options.name, job, precision, folder)
        if precision is Precision.FP16:
            _doubt_overflow(model, calibration, job)
        return artifacts

    def quantization_plan(self, model: Model, options: OpenvinoOptions, job: Job) -> QuantizationPlan:
        if quantized_operators(model.onnx):
            return QuantizationPlan([replace(self.scheme(model, options, job, Precision.INT8), name="source-scales")])
        int8 = _Int8(model, options.name, job)
        other_name = replace(int8.scheme, name="int8-transformer", on_request=True)
        safer: list[Scheme | MixedSchemes] = [int8.mixed_schemes, int8.weights_only]
        if embedding_tables(model.onnx):  # A text model has outliers in most layers, so a few wide ones do not help.
            safer.reverse()
        return QuantizationPlan([int8.scheme, other_name, *safer, self.scheme(model, options, job, Precision.FP16)])

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        require(missing_from_extra("openvino", "openvino"))
        xml = folder / str(manifest.target.file)
        return [_candidate(xml, manifest.program.interface, manifest.target.precision, job)]

    def side_files(self, manifest: Manifest) -> list[str]:
        return [Path(str(manifest.target.file)).with_suffix(".bin").name]


TARGET = Openvino()
