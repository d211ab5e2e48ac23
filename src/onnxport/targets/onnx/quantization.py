"""Smaller ONNX files: int8, then the most sensitive layers in float, then fp16."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import MAIN, Model
from onnxport.core.running import Sample
from onnxport.core.target import Artifacts, MixedSchemes, QuantizationPlan, Scheme
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.onnx import read_onnx, write_onnx
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op
from onnxport.passes.opset import convert_opset
from onnxport.passes.precision.formats import already_quantized, computes_in_half
from onnxport.passes.precision.half import to_full, to_half, warn_if_not_halved
from onnxport.passes.precision.ranges import measure_ranges
from onnxport.precision import Precision
from onnxport.quantization.layers import LAYERS, layers_of
from onnxport.quantization.rules import QuantizationRules, Rounding
from onnxport.quantization.stage import PER_CHANNEL_OPSET, Quantized, Stage
from onnxport.targets.onnx.files import Details, write_bundle
from onnxport.targets.onnx.options import OnnxOptions
from onnxport.targets.onnx.quantizers import MATRIX_PRODUCTS, quantize_dynamic
from onnxport.targets.shared.int8_weights import embedding_tables, quantize_matrices, quantize_tables

# With all eight bits of the weights, onnxruntime's kernels overflow on x86 processors without VNNI. A file that passed
# on one machine would be wrong on another.
RULES = QuantizationRules(
    Rounding.AROUND_LAYERS, activation_type=ir.DataType.UINT8, max_weight=64, wide_format=Precision.FP32
)
_ASK_FOR_A_SEARCH = ("precision", "recipe", "min_agreement", "max_drop", "time_limit")


def quantization_plan(model: Model, options: OnnxOptions, job: Job) -> QuantizationPlan:
    """List the schemes that fit the model, from the smallest to the safest."""
    builder = _Builder(model, options, job)
    if not builder.weights:
        return _without_int8(model, options, job, builder)
    stage = Stage(model, RULES, job)
    schemes: list[Scheme | MixedSchemes] = [
        stage.scheme(builder.static),
        Scheme("int8-dynamic", Precision.INT8, builder.dynamic),
    ]
    if embedding_tables(model.onnx):
        schemes.append(Scheme("int8-weights", Precision.INT8, builder.weights_only))
    schemes.append(stage.mixed_schemes(builder.static))
    schemes.append(Scheme("fp16", Precision.FP16, builder.half))
    return QuantizationPlan(schemes)


def _without_int8(model: Model, options: OnnxOptions, job: Job, builder: "_Builder") -> QuantizationPlan:
    """Plan only fp16, for a model with no layer to quantise. Raises if the user asked for int8."""
    if cause := already_quantized(model.onnx):
        step = "Leave out {} to export it as it is, or start from the float model."
    else:
        cause = f"The source has no {' or '.join(LAYERS)} with float weights in its main graph."
        step = "Leave out {}."
    if options.precision is Precision.INT8 or options.recipe not in (None, Precision.FP16):
        flags = [options.flag(name) for name in _ASK_FOR_A_SEARCH if name in options.given()]
        raise OnnxportError(cause, step.format(" and ".join(flags)))
    if options.is_auto:
        job.warn(f"{cause} Only fp16 was tried.")
    return QuantizationPlan([Scheme("fp16", Precision.FP16, builder.half)])


class _Builder:
    """Builds one model in each scheme. `weights` has the number of weights of each layer that may be quantised."""

    def __init__(self, model: Model, options: OnnxOptions, job: Job) -> None:
        self._model, self._options, self._job = model, options, job
        self._draft = job.scratch / "quantized.onnx"
        self._full = model
        if computes_in_half(model.onnx):
            self._full = model.clone()
            to_full(self._full.onnx)
        layers = [layer for layer in layers_of(self._full.onnx.graph) if layer.name not in model.kept_in_float]
        self.weights = {layer.node: math.prod(layer.shape) for layer in layers}

    def static(self, quantized: Quantized, folder: Path) -> Artifacts:
        self._require_opset()
        return self._finish(quantized.onnx, Precision.INT8, folder, Details(float_layers=quantized.record.wide_layers))

    def dynamic(self, folder: Path, calibration: Sequence[Sample]) -> Artifacts | None:
        """Quantise the matrix products dynamically. Returns None unless they hold over two thirds of the weights."""
        in_products = sum(size for node, size in self.weights.items() if is_op(node, *MATRIX_PRODUCTS))
        if 3 * in_products <= 2 * sum(self.weights.values()):
            return None
        quantize_dynamic(self._source, self._draft)
        return self._finish(read_onnx(self._draft).model, Precision.INT8, folder, Details())

    def weights_only(self, folder: Path, calibration: Sequence[Sample]) -> Artifacts:
        """Store only the weights in int8. A text model's activations have outliers, which eight bits lose."""
        onnx = read_onnx(self._source).model
        quantize_matrices(onnx)
        return self._finish(onnx, Precision.INT8, folder, Details())

    def half(self, folder: Path, calibration: Sequence[Sample]) -> Artifacts:
        halved = self._model.onnx.clone()
        ranges = measure_ranges(self._full.onnx, self._model.interface().inputs, calibration, self._job)
        details = Details(float32_nodes=to_half(halved, ranges))
        warn_if_not_halved(halved, self._job)
        return self._finish(halved, Precision.FP16, folder, details)

    def _finish(self, onnx: ir.Model, precision: Precision, folder: Path, details: Details) -> Artifacts:
        if precision is Precision.INT8:
            quantize_tables(onnx)
        onnx.metadata_props.clear()
        onnx.metadata_props.update(self._model.onnx.metadata_props)
        return write_bundle(
            {MAIN: onnx}, self._model.measured(), self._options.name, self._job, folder, precision, details
        )

    @cached_property
    def _source(self) -> Path:
        """The float32 file that the quantisers of weights read."""
        self._require_opset()
        source, path = self._full.clone(), self._job.scratch / "float.onnx"
        Editor(source.onnx).name_nodes()
        if source.onnx.opset_imports[""] < PER_CHANNEL_OPSET:
            convert_opset(source, PER_CHANNEL_OPSET)
        write_onnx(source.onnx, path)
        return path

    def _require_opset(self) -> None:
        if self._options.opset and self._options.opset < PER_CHANNEL_OPSET:
            raise RunError(f"int8 with a scale for each channel needs opset {PER_CHANNEL_OPSET}.", "Raise --opset.")
