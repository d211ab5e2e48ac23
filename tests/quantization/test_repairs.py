"""Each repair on a small graph that needs it: the float graph stays the same, and the integer one gets better."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from onnxport.core.job import temporary_job
from onnxport.core.model import Model
from onnxport.core.running import Sample
from onnxport.passes.shapes import infer_shapes
from onnxport.quantization.placement import place
from onnxport.quantization.quantizer import quantize
from onnxport.quantization.rules import QuantizationRules, Rounding
from onnxport.quantization.stage import Stage
from support import parse, relative_l2, run_onnx, weights

NPU = QuantizationRules(Rounding.EVERY_TENSOR, single_kernels=frozenset({"SiLU", "HardSwish"}), channel_multiple=16)
SIZES = np.float32([30, 20, 1, 0.7, 0.05, 0.03, 0.02, 10])[:, None, None, None]
CONSTANTS = {
    "uneven": weights(8, 3, 3, 3, scale=0.2) * SIZES,
    "even": weights(8, 3, 3, 3, scale=0.2),
    "undo": weights(8, 1, 3, 3, seed=1, scale=0.3) / np.minimum(SIZES, 6),
    "undo_dense": weights(6, 8, 1, 1, seed=1) / SIZES.reshape(1, 8, 1, 1),
    "mix": weights(6, 8, 1, 1, seed=2),
    "squeeze": weights(8, 8, 1, 1, seed=3, scale=0.1) / SIZES.reshape(1, 8, 1, 1),
    "after_slices": weights(4, 12, 3, 3),
    "zero": np.float32(0),
    "six": np.float32(6),
    **{f"at{top}{left}": np.int64([top, left]) for top in (0, 1) for left in (0, 1)},
    "ends": np.int64([99, 99]),
    "axes": np.int64([2, 3]),
    "steps": np.int64([2, 2]),
}
TAIL = "d = Conv <group = 8> (b, undo) y = Conv(d, mix)"
UNSEEN = weights(1, 3, 12, 12, seed=99)


def model_of(nodes):
    onnx = ir.from_proto(parse(f"g (float[1, 3, 12, 12] x) => (float[] y) {{ {nodes} }}", **CONSTANTS))
    infer_shapes(onnx)
    return Model.of(onnx)


def samples(count=12):
    return [Sample(str(seed), {"x": weights(1, 3, 12, 12, seed=seed)}) for seed in range(count)]


def answer(onnx):
    return run_onnx(ir.to_proto(onnx), UNSEEN)[0]


def stage_results(model, rules=NPU):
    with temporary_job() as job:
        stage = Stage(model, rules, job)
        return stage.repaired(samples()), stage.quantized(samples())


@pytest.mark.parametrize(
    ("nodes", "repair"),
    [
        (f"a = Conv(x, uneven) s = Sigmoid(a) b = Mul(a, s) {TAIL}", "gates"),
        (f"a = Conv(x, uneven) b = HardSwish(a) {TAIL}", "gates"),
        (f"a = Conv(x, uneven) s = HardSigmoid <alpha = 0.16666667> (a) b = Mul(s, a) {TAIL}", "gates"),
        (f"a = Conv(x, uneven) b = Relu(a) {TAIL}", "equalization"),
        (f"a = Conv(x, uneven) l = LeakyRelu(a) b = MaxPool <kernel_shape = [2, 2]> (l) {TAIL}", "equalization"),
        (f"a = Conv(x, uneven) c = Conv(x, uneven) r = Relu(c) b = Add(a, r) {TAIL}", "equalization"),
        (
            "a = Conv(x, uneven) r = Relu(a) m = GlobalAveragePool(r) e = Conv(m, squeeze) s = Sigmoid(e) "
            f"b = Mul(r, s) {TAIL}",
            "equalization",
        ),
        (f"a = Conv(x, uneven) b = Clip(a, zero, six) {TAIL}", "channel-split"),
        (
            "a = Conv(x, uneven) b = Clip(a, zero, six) d = Conv <group = 8> (b, undo) y = Clip(d, zero, six)",
            "channel-split",
        ),
    ],
)
def test_a_rewrite_is_exact_and_mends_channels_of_different_sizes(nodes, repair):
    model = model_of(nodes)
    repaired, quantized = stage_results(model)
    assert repair in [each.name for each in quantized.record.repairs if each.kept]
    assert relative_l2(answer(repaired.onnx), answer(model.onnx)) < 1e-5
    assert quantized.record.error_after < quantized.record.error_before / 3
    assert relative_l2(answer(quantized.onnx), answer(model.onnx)) < quantized.record.error_before / 3


def test_a_narrow_convolution_computes_its_own_copy():
    model = model_of(f"a = Conv(x, uneven) s = Sigmoid(a) b = Mul(a, s) {TAIL}")
    repaired, quantized = stage_results(model, replace(NPU, channel_multiple=8, channels_at_once=16))
    assert [node.op_type for node in repaired.onnx.graph].count("Conv") == 3
    assert relative_l2(answer(repaired.onnx), answer(model.onnx)) < 1e-5
    assert quantized.record.error_after < quantized.record.error_before / 3


def test_the_worst_tensor_is_named_with_its_channels():
    _, quantized = stage_results(model_of(f"a = Conv(x, uneven) b = Relu(a) {TAIL}"))
    worst = quantized.record.worst_tensors[0]
    assert (worst.tensor, worst.channels) == ("b", 8)
    assert worst.share > 0.9
    assert worst.ranges[-1][1] > 500 * worst.ranges[0][1]


def test_a_tensor_that_the_caller_reads_is_neither_scaled_nor_clipped():
    model = model_of("a = Conv(x, uneven) y = Relu(a)")
    with temporary_job() as job:
        draft, record = quantize(model, NPU, samples(), job)
    assert not [each for each in record.repairs if each.tensors]
    assert draft.parameters.ranges["y"] == draft.statistics.tensors["y"].extremes


def test_a_graph_with_even_channels_gets_no_further_node():
    model = model_of("a = Conv(x, even) s = Sigmoid(a) b = Mul(a, s) y = Conv(b, mix)")
    assert len(stage_results(model)[0].onnx.graph) == len(model.onnx.graph)


def test_a_grid_of_slices_becomes_one_convolution_that_keeps_the_scale():
    slices = " ".join(f"s{at} = Slice(x, at{at}, ends, axes, steps)" for at in ("00", "10", "01", "11"))
    model = model_of(f"{slices} c = Concat <axis = 1> (s00, s10, s01, s11) y = Conv(c, after_slices)")
    repaired, _ = stage_results(model)
    assert [node.op_type for node in repaired.onnx.graph] == ["Conv", "Conv"]
    assert relative_l2(answer(repaired.onnx), answer(model.onnx)) < 1e-6
    assert [value.name for value in place(repaired.onnx.graph, NPU).scaled] == ["x", "y"]


@pytest.mark.parametrize(
    "layer", ["Conv(x, even)", "Conv <group = 3, strides = [2, 1]> (x, small)", "MatMul(x, matrix)"]
)
def test_weights_make_up_for_each_other_where_inputs_are_alike(layer):
    text = f"g (float[1, 3, 12, 12] x) => (float[] y) {{ y = {layer} }}"
    onnx = ir.from_proto(parse(text, even=CONSTANTS["even"], small=weights(6, 1, 3, 3), matrix=weights(12, 20)))
    infer_shapes(onnx)
    smooth = [Sample(each.name, {"x": 1 + each.values["x"].cumsum(2).cumsum(3) / 8}) for each in samples()]
    with temporary_job() as job:
        _, record = quantize(Model.of(onnx), replace(NPU, max_weight=7), smooth, job)
    rounding = record.repairs[-1]
    assert (rounding.name, rounding.kept) == ("weight-rounding", True)
    assert rounding.error_after < 0.6 * rounding.error_before


@pytest.mark.parametrize(
    ("rounding", "rounded"),
    [(Rounding.EVERY_TENSOR, "xrpabcy"), (Rounding.AROUND_LAYERS, "xrpa"), (Rounding.INSIDE_LAYERS, "xp")],
)
def test_the_rules_say_where_the_graph_is_rounded(rounding, rounded):
    model = model_of(
        "e = Conv(x, even) r = Relu(e) p = MaxPool <kernel_shape = [2, 2]> (r) a = Conv(p, mix) "
        "s = Sigmoid(a) b = Mul(a, s) c = Add(b, b) y = Identity(c)"
    )
    rules = replace(NPU, rounding=rounding, symmetric=rounding is Rounding.INSIDE_LAYERS)
    _, quantized = stage_results(model, rules)
    names = "".join(node.inputs[0].name[0] for node in quantized.onnx.graph if node.op_type == "QuantizeLinear")
    assert names == rounded
    assert [value.name for value in quantized.onnx.graph.outputs] == ["y"]
    assert relative_l2(answer(quantized.onnx), answer(model.onnx)) < 0.05


def test_what_calibration_keeps_does_not_grow_with_the_samples():
    model = model_of("a = Conv(x, even) b = Relu(a) y = Conv(b, mix)")
    with temporary_job() as job:
        few, many = (quantize(model, NPU, samples(count), job)[0].statistics for count in (48, 120))
    assert (few.samples, many.samples) == (36, 90)
    assert few.tensors["b"].histograms.gradients.shape == many.tensors["b"].histograms.gradients.shape


@pytest.mark.parametrize("values", [0, 1e-30, 1e30])
def test_samples_that_are_all_alike_give_a_graph_that_runs(values):
    model = model_of(f"a = Conv(x, uneven) b = HardSwish(a) {TAIL}")
    with temporary_job() as job:
        flat = [Sample("flat", {"x": np.full((1, 3, 12, 12), values, np.float32)})]
        assert np.isfinite(answer(Stage(model, NPU, job).quantized(flat).onnx)).all()
