"""Smaller ONNX files: onnxruntime's quantisers, then the most sensitive layers in float, then fp16."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.messages import with_progress
from onnxport.core.model import MAIN, Model
from onnxport.core.running import Sample
from onnxport.core.target import Artifacts, QuantizationPlan, Scheme
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.onnx import read_onnx, write_onnx
from onnxport.passes.constants import attribute, input_of, operand, tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op
from onnxport.passes.opset import convert_opset
from onnxport.passes.precision.formats import FULL, already_quantized, computes_in_half
from onnxport.passes.precision.half import to_full, to_half, warn_if_not_halved
from onnxport.passes.precision.ranges import Ranges, feeds_of, joins_tensors, measure_ranges, warn_of_mixed_scales
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.runners.ort import ort_runner
from onnxport.targets.onnx.files import Details, write_bundle
from onnxport.targets.onnx.options import OnnxOptions
from onnxport.targets.onnx.quantizers import (
    LAYERS,
    MATRIX_PRODUCTS,
    embedding_tables,
    quantize_dynamic,
    quantize_matrices,
    quantize_static,
    quantize_tables,
)

_PER_CHANNEL_OPSET = 13
_SAMPLES_FOR_RANKING = 6
_MANY_WEIGHTS = 50_000_000
_ASK_FOR_A_SEARCH = ("precision", "recipe", "min_agreement", "max_drop", "time_limit")


def quantization_plan(model: Model, options: OnnxOptions, job: Job) -> QuantizationPlan:
    """List the schemes that fit the model, from the smallest to the safest."""
    builder = _Builder(model, options, job)
    if not builder.weights:
        return _without_int8(model, options, job, builder)
    schemes = [
        Scheme("int8", Precision.INT8, partial(builder.static, 0)),
        Scheme("int8-dynamic", Precision.INT8, builder.dynamic),
    ]
    if embedding_tables(model.onnx):
        schemes.append(Scheme("int8-weights", Precision.INT8, builder.weights_only))
    for count in (2**power for power in range(10)):
        if count < len(builder.weights):
            schemes.append(Scheme(f"int8-keep-{count}", Precision.INT8, partial(builder.static, count), mixed=True))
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
        # These take long to measure, and every scheme is given the same samples.
        self._ranges: Ranges | None = None
        self._ranking: list[ir.Node] | None = None
        self._draft = job.scratch / "quantized.onnx"
        editor = Editor(model.onnx)
        editor.name_nodes()
        # onnxruntime copies a bias that layers share, and adds a digit to its name, which another tensor may have.
        biases = Counter(input_of(node, 2) for node in model.onnx.graph if is_op(node, *LAYERS))
        for bias, count in biases.items():
            if count > 1 and bias and bias.is_initializer():
                bias.name = editor.name(f"{bias.name}_shared")
        self._full = model
        if computes_in_half(model.onnx):
            self._full = model.clone()
            to_full(self._full.onnx)
        self.weights = {
            node: weight.size
            for node in self._full.onnx.graph
            if is_op(node, *LAYERS) and (weight := tensor_of(input_of(node, 1))) is not None and weight.dtype == FULL
        }
        self._in_float = [str(node.name) for node in self._full.onnx.graph if node.name in model.kept_in_float]
        self.weights = {node: size for node, size in self.weights.items() if node.name not in model.kept_in_float}
        # onnxruntime takes the second axis for the output channels, of which it holds only one group's.
        grouped = [node for node in self.weights if is_op(node, "ConvTranspose") and attribute(node, "group", 1) > 1]
        self._per_tensor = [str(operand(node, 1).name) for node in grouped]

    def static(self, in_float: int, folder: Path, calibration: Sequence[Sample]) -> Artifacts | None:
        """Build with calibrated int8 activations, and keep the `in_float` most sensitive layers in float."""
        kept = self._by_sensitivity(calibration)[:in_float] if in_float else []
        if 3 * sum(self.weights[node] for node in kept) >= sum(self.weights.values()):
            return None  # With a third of the weights at four bytes, fp16 is as small.
        names = [str(node.name) for node in kept]
        if joins_tensors(self._full.onnx):
            warn_of_mixed_scales(self._full.onnx, self._ranges_on(calibration), self._job)
        quantize_static(
            self._source, self._draft, self._feeds(calibration), self._per_tensor, exclude=[*names, *self._in_float]
        )
        return self._finish(read_onnx(self._draft).model, Precision.INT8, folder, Details(float_layers=names))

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
        details = Details(float32_nodes=to_half(halved, self._ranges_on(calibration)))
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
        """The float32 file that the quantisers read."""
        source, path = self._full.clone(), self._job.scratch / "float.onnx"
        if source.onnx.opset_imports[""] < _PER_CHANNEL_OPSET:
            if self._options.opset:
                raise RunError(
                    f"int8 with a scale for each channel needs opset {_PER_CHANNEL_OPSET}.", "Raise --opset."
                )
            convert_opset(source, _PER_CHANNEL_OPSET)
        write_onnx(source.onnx, path)
        return path

    def _feeds(self, samples: Sequence[Sample]) -> Iterator[Tensors]:
        return feeds_of(self._model.interface().inputs, samples)

    def _ranges_on(self, calibration: Sequence[Sample]) -> Ranges:
        if self._ranges is None:
            self._ranges = measure_ranges(self._full.onnx, self._model.interface().inputs, calibration, self._job)
        return self._ranges

    def _by_sensitivity(self, calibration: Sequence[Sample]) -> list[ir.Node]:
        if self._ranking is None:
            self._ranking = self._rank_layers(calibration)
        return self._ranking

    def _rank_layers(self, calibration: Sequence[Sample]) -> list[ir.Node]:
        """Sort the layers by how far the outputs move when that one alone is quantised, worst first."""
        step = max(1, len(calibration) // _SAMPLES_FOR_RANKING)
        feeds = list(self._feeds(calibration[::step][:_SAMPLES_FOR_RANKING]))
        exact = _outputs(self._source, feeds)
        effects: list[Future[float]] = []

        def effect(draft: Path) -> float:
            pairs = zip(exact, _outputs(draft, feeds), strict=True)
            return sum(_squared_error(expected, actual) for expected, actual in pairs)

        # One draft runs while the next is quantised, unless both at once would take much memory.
        drafts = [self._draft]
        if sum(self.weights.values()) < _MANY_WEIGHTS:
            drafts.append(self._draft.with_stem("other"))
        with ThreadPoolExecutor(1) as runner:
            for node, draft in zip(with_progress("Measuring the effect of each layer", [*self.weights]), cycle(drafts)):
                if len(effects) >= len(drafts):
                    effects[-len(drafts)].result()
                quantize_static(self._source, draft, self._feeds(calibration), self._per_tensor, only=[str(node.name)])
                effects.append(runner.submit(effect, draft))
        by_node = {node: each.result() for node, each in zip(self.weights, effects, strict=True)}
        return sorted(by_node, key=lambda node: by_node[node], reverse=True)


def _outputs(path: Path, feeds: Sequence[Tensors]) -> list[Array]:
    with ort_runner(path).open() as run:
        return [array for feed in feeds for array in run(feed).values() if array.dtype.kind in "fiu"]


def _squared_error(expected: Array, actual: Array) -> float:
    if expected.shape != actual.shape:
        return 1.0
    wanted, got = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (expected, actual))
    return float(np.sum((wanted - got) ** 2) / (np.sum(wanted**2) or 1))
