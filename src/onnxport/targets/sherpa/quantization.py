"""Smaller speech bundles. They are judged against the fp32 bundle, in the same runtimes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model, dtype_of, shape_of
from onnxport.core.running import Sample
from onnxport.core.target import Artifacts, QuantizationPlan, Scheme
from onnxport.formats.speech import Speech
from onnxport.passes.constants import operand, tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.graph import remove_dead
from onnxport.passes.precision.half import to_half
from onnxport.passes.precision.integer import quantize_products
from onnxport.passes.precision.ranges import measure_ranges
from onnxport.precision import Precision
from onnxport.processing import Tensors
from onnxport.targets.shared.int8_weights import quantize_tables
from onnxport.targets.sherpa.bundle import write_bundle

_LONG_SECONDS = 30
"""One scale covers a whole recording, so int8 can be right on short ones and wrong on long ones."""
_FRAMES_FOR_RANGES = 400
_MIN_LSTM_WEIGHTS = 1 << 14
_FLOAT = ir.DataType.FLOAT


def whisper_plan(model: Model, job: Job) -> QuantizationPlan:
    def int8(folder: Path, calibration: Sequence[Sample], *, weights_only: bool = False) -> Artifacts:
        small = model.clone()
        quantize_whisper(small, weights_only=weights_only)
        return write_bundle(small, job, folder, Precision.INT8)

    schemes = [
        Scheme("int8", Precision.INT8, int8),
        Scheme("int8-weights", Precision.INT8, partial(int8, weights_only=True)),
    ]
    return QuantizationPlan(schemes, baseline=partial(write_bundle, model, job))


def nemo_plan(model: Model, speech: Speech, job: Job) -> QuantizationPlan:
    def int8(
        graphs: Sequence[str], folder: Path, calibration: Sequence[Sample], *, weights_only: bool = False
    ) -> Artifacts:
        small = model.clone()
        for name in graphs:
            quantize_products(small.graphs[name], weights_only=weights_only)
        if "decoder" in graphs:
            _quantize_prediction_network(small.graphs["decoder"])
        return write_bundle(small, job, folder, Precision.INT8)

    def fp16(folder: Path, calibration: Sequence[Sample]) -> Artifacts:
        small = model.clone()
        for graph in small.graphs.values():
            noise = Sample("noise", _noise_for(graph, speech))
            to_half(graph, measure_ranges(graph, Model.of(graph).inputs, [noise], job))
        return write_bundle(small, job, folder, Precision.FP16)

    schemes = [Scheme("int8", Precision.INT8, partial(int8, speech.graphs))]
    schemes.append(Scheme("int8-weights", Precision.INT8, partial(int8, speech.graphs, weights_only=True)))
    if len(speech.graphs) > 1:
        schemes.append(
            Scheme("int8-encoder", Precision.INT8, partial(int8, speech.graphs[:1], weights_only=True), mixed=True)
        )
    return QuantizationPlan(
        [*schemes, Scheme("fp16", Precision.FP16, fp16)],
        baseline=partial(write_bundle, model, job),
        more_samples=partial(_long_sample, speech),
    )


def _quantize_prediction_network(model: ir.Model) -> None:
    """Store the embedding and the LSTM's weights in 8 bits, with a scale for each row. It still computes in floats.

    onnxruntime folds a Cast and a Mul when it loads. It would run a DequantizeLinear again for every token.
    """
    quantize_tables(model)
    editor = Editor(model)
    for node in editor.nodes("LSTM"):
        for position in (1, 2):
            weight = tensor_of(node.inputs[position])
            if weight is None or weight.size < _MIN_LSTM_WEIGHTS:
                continue
            values = weight.numpy()
            scales = np.maximum(np.abs(values).max(-1, keepdims=True) / 127, np.finfo(np.float32).tiny)
            levels = editor.add(node, "Cast", np.rint(values / scales).astype(np.int8), to=_FLOAT)
            node.replace_input_with(position, editor.add(node, "Mul", levels, scales))
    remove_dead(model.graph)


def _long_sample(speech: Speech, samples: Sequence[Sample]) -> list[Sample]:
    """Join the recordings, or their features, into a long one. Returns nothing if one is long already."""
    key = next((key for key in ("audio", "audio_signal") if key in samples[0].values), None)
    if key is None:
        return []
    per_second = speech.sample_rate if key == "audio" else round(1 / speech.front_end["window_stride"])
    length = _LONG_SECONDS * per_second
    real = [sample for sample in samples if not sample.generated] or samples
    parts = [sample.values[key] if key == "audio" else sample.values[key][:1] for sample in real]
    if max(part.shape[-1] for part in parts) >= length:
        return []
    joined = np.concatenate(parts, -1)
    values: Tensors = {key: np.take(joined, np.arange(length), -1, mode="wrap")}
    if key != "audio":
        values["length"] = np.array([length], np.int64)
    return [Sample(f"{_LONG_SECONDS} s joined from the others", values, joined=True)]


def _noise_for(graph: ir.Model, speech: Speech) -> Tensors:
    """Return one random input for a graph, to see how large its tensors get."""
    frames = speech.streaming.window if speech.streaming else _FRAMES_FOR_RANGES
    random = np.random.default_rng(0)
    feeds: Tensors = {}
    for value in graph.graph.inputs:
        shape = [size if isinstance(size, int) else 1 for size in shape_of(value) or []]
        if value.name == "audio_signal":
            noise = random.standard_normal([*shape[:2], frames])
            content = noise if speech.normalize else 3 * noise - 8
        elif value.dtype == ir.DataType.FLOAT:
            content = random.standard_normal(shape)
        else:
            content = np.full(shape, frames if value.name == "length" else 1)
        feeds[str(value.name)] = content.astype(dtype_of(value))
    return feeds


def quantize_whisper(model: Model, *, weights_only: bool) -> None:
    """Give Whisper 8-bit weights, in place. With `weights_only`, the decoder too computes in floats.

    Its activations have outliers, and rounding them to 8 bits changes one word in 15. So the encoder, which runs once,
    always computes in floats. In floats, the decoder converts all its weights for every token.
    """
    quantize_products(model.graphs["encoder"], weights_only=True)
    _quantize_with_tied_table(model.graphs["decoder"], weights_only=weights_only)
    _add_remainders(model.graphs["decoder"])


def _add_remainders(model: ir.Model) -> None:
    """Repeat each integer product on what rounding took from its input. The two together have 16 bits."""
    editor = Editor(model)
    remainders: dict[ir.Node, tuple[ir.Value, ...]] = {}
    for product in editor.nodes("MatMulInteger"):
        (cast,) = product.outputs[0].consumers()
        (scaled,) = cast.outputs[0].consumers()
        rounding, factor = operand(product).producer(), operand(scaled, 1).producer()
        assert rounding is not None
        assert factor is not None
        if rounding not in remainders:
            lost = editor.add(
                scaled, "Sub", operand(rounding), editor.add(scaled, "DequantizeLinear", *rounding.outputs)
            )
            outputs = [ir.Value(name=editor.name(f"{lost.name}_{part}")) for part in ("quantized", "scale", "zero")]
            scaled.prepend(ir.node("DynamicQuantizeLinear", [lost], outputs=outputs, name=outputs[0].name))
            remainders[rounding] = tuple(outputs)
        values, scale, zero = remainders[rounding]
        again = editor.add(scaled, "MatMulInteger", values, operand(product, 1), zero, operand(product, 3))
        factors = editor.add(scaled, "Cast", again, to=_FLOAT), editor.add(scaled, "Mul", scale, operand(factor, 1))
        editor.replace_op(scaled, "Add", editor.add(scaled, "Mul", *scaled.inputs), editor.add(scaled, "Mul", *factors))


def _quantize_with_tied_table(model: ir.Model, *, weights_only: bool) -> None:
    """Quantise the decoder, with one copy of its token table.

    The table of tokens is also the output layer, and half of a small model. The lookup reads that layer's copy.
    """
    ties = [
        (lookup, use.node)
        for lookup in Editor(model).nodes("Gather")
        if tensor_of(lookup.inputs[0]) is not None
        for use in operand(lookup).uses()
        if use.node.op_type == "Gemm"
    ]
    quantize_products(model, weights_only=weights_only)
    editor = Editor(model)
    for lookup, product in ties:
        if not (found := _levels_and_scales(product)):
            continue
        (levels, scales), tokens = found, operand(lookup, 1)
        columns = editor.add(lookup, "Cast", editor.add(lookup, "Gather", levels, tokens, axis=1), to=_FLOAT)
        rows = editor.add(
            lookup, "Sub", editor.add(lookup, "Transpose", columns, perm=[1, 2, 0]), np.array(128, np.float32)
        )
        scale = editor.add(lookup, "Unsqueeze", editor.add(lookup, "Gather", scales, tokens), np.array([2]))
        editor.replace_op(lookup, "Mul", rows, scale)


def _levels_and_scales(product: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """Return a quantised product's weight and the scale of each output, or None if it was not quantised.

    The weight is [inputs, outputs], with 128 for zero.
    """
    first, second = (operand(product, index).producer() for index in range(2))
    if first is None or second is None:
        return None
    if second.op_type == "DequantizeLinear":
        return operand(second, 0), operand(second, 1)
    integer_product = operand(first).producer()
    assert integer_product is not None
    return operand(integer_product, 1), operand(second, 1)
