"""The exact rewrites for toolkits that read less than onnxruntime does, held against onnxruntime."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxport
from onnxport.core.job import temporary_job
from onnxport.core.model import Model
from onnxport.passes.branches import INLINE_BRANCHES
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.macs import count_macs
from onnxport.targets.rknn.quirks import QUIRKS
from support import parse, relative_l2, run_onnx, save, weights

X, SKIP = weights(2, 5, 8, seed=1), weights(2, 5, 8, seed=2)
TOKENS = np.array([[3, 1, 4, 1, 5], [2, 6, 5, 0, 0]], np.int32)
MASK = (TOKENS > 0).astype(np.int32)
WEIGHTS = {
    **{name: weights(8, seed=seed) for seed, name in enumerate("gbc")},
    "w": weights(8, 24, scale=0.4),
    "d": weights(24),
    "table": weights(7, 8),
    "places": weights(9, 8, seed=5),
}
EMBED = "com.microsoft.EmbedLayerNormalization(tokens, mask, table, places, table, g, b, mask)"


def rewritten(proto, *passes):
    model = Model.of(ir.from_proto(proto))
    with temporary_job() as job:
        for each in passes:
            each.run(model, job)
    return ir.to_proto(model.onnx)


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.Gelu(x)",
        "y = com.microsoft.BiasGelu(x, b)",
        "y = com.microsoft.FastGelu(x, b)",
        "y = com.microsoft.QuickGelu<alpha=1.3>(x)",
        "s = com.microsoft.FusedMatMul<transB=1, alpha=0.3>(x, skip) y = com.microsoft.FusedMatMul<transA=1>(s, x)",
        "y = LayerNormalization<epsilon=0.1>(x, g, b)",
        "y = SimplifiedLayerNormalization<epsilon=0.1>(x, g)",
        "y = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, skip, g, b, c)",
        'n, "", "", s = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, g, c) y = Add(n, s)',
        "y = com.microsoft.Attention<num_heads=2>(x, w, d)",
        "y = com.microsoft.Attention<num_heads=4, scale=0.2>(x, w, d, mask)",
        f"e, lengths = {EMBED} a = com.microsoft.Attention<num_heads=2>(e, w, d, lengths) y = com.microsoft.Gelu(a)",
    ],
)
def test_a_fused_operator_becomes_standard_ones(body, opset):
    inputs = "float[2,5,8] x, float[2,5,8] skip, int32[2,5] tokens, int32[2,5] mask"
    model = parse(f"g ({inputs}) => (float[2,5,8] y) {{ {body} }}", opset, **WEIGHTS)
    model.opset_import.add(domain="com.microsoft", version=1)
    plain = rewritten(model, EXPAND_CONTRIB)
    assert {node.domain for node in plain.graph.node} == {""}
    onnx.checker.check_model(plain, full_check=True)
    assert relative_l2(*(run_onnx(each, X, SKIP, TOKENS, MASK)[0] for each in (plain, model))) < 1e-5


def test_a_decoders_attention_is_left_for_the_target_to_name():
    body = "y = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, d)"
    model = parse(f"g (float[2,5,8] x) => (float[2,5,8] y) {{ {body} }}", **WEIGHTS)
    model.opset_import.add(domain="com.microsoft", version=1)
    assert [node.op_type for node in rewritten(model, EXPAND_CONTRIB).graph.node] == ["Attention"]


@pytest.mark.parametrize(("other", "stays"), [("Log(x)", False), ("ReduceMax<axes=[1]>(x)", True)])
def test_branches_of_one_shape_both_run(other, stays):
    text = f"""g (float[2,5,8] x, bool on) => (float[2,?,8] y) {{ y = If(on) <
        then_branch = a () => (float[2,?,8] r) {{ t = Relu(x) r = Add(t, b) }},
        else_branch = b () => (float[2,?,8] r) {{ t = {other} r = Neg(t) }}> }}"""
    model = parse(text, b=WEIGHTS["b"])
    plain = rewritten(model, INLINE_BRANCHES)
    assert ("If" in [node.op_type for node in plain.graph.node]) == stays
    onnx.checker.check_model(plain)
    for on in map(np.array, (True, False)):
        np.testing.assert_array_equal(run_onnx(plain, X, on)[0], run_onnx(model, X, on)[0])


@settings(max_examples=60)
@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.integers(0, 1), st.integers(0, 1), st.integers(0, 1))
def test_a_pad_goes_into_a_pool_only_where_that_is_exact(pads, own, counts_pads, ceil):
    settings = f"kernel_shape=[3,3], strides=[2,2], pads={[own] * 4}, count_include_pad={counts_pads}, ceil_mode={ceil}"
    text = f"g (float[1,2,7,6] x) => (float[1,2,?,?] y) {{ p = Pad(x, pads) y = AveragePool<{settings}>(p) }}"
    model, x = parse(text, pads=np.array([0, 0, *pads[:2], 0, 0, *pads[2:]])), weights(1, 2, 7, 6)
    folded = rewritten(model, *(rule.as_pass() for rule in QUIRKS))
    assert (len(folded.graph.node) == 1) == (max(pads) + own < 3 and not ceil and bool(counts_pads or not own))
    np.testing.assert_allclose(run_onnx(folded, x)[0], run_onnx(model, x)[0], atol=1e-6)


def test_multiply_accumulates_are_half_of_torchs_flops(tmp_path):
    import torch
    from torch import nn
    from torch.utils.flop_counter import FlopCounterMode

    layers = [nn.Conv2d(4, 8, 3, 2, groups=2), nn.ConvTranspose2d(8, 6, 2, 2, groups=2), nn.Linear(8, 5)]
    module, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(240, 7)).eval(), torch.zeros(2, 4, 9, 9)
    with FlopCounterMode(display=False) as counter:
        module(x)
    torch.onnx.export(module, x, tmp_path / "m.onnx", dynamo=False)
    assert 2 * count_macs(ir.load(tmp_path / "m.onnx")) == counter.get_total_flops()
    text = "g (float[5,2,4] x) => (float[1,2,3] h) { y, h = LSTM<hidden_size=3>(x, w, r) }"
    assert count_macs(ir.from_proto(parse(text, w=weights(1, 12, 4), r=weights(1, 12, 3)))) == 5 * 2 * 12 * (4 + 3)


def test_mxnets_batch_norm_has_a_scale_for_each_channel(tmp_path, out):
    text = "g (float[1,8,4,4] x) => (float[1,8,4,4] y) { y = BatchNormalization<spatial=0>(x, g, b, c, v) }"
    path = save(tmp_path / "m.onnx", text, 8, v=np.full(8, 4, np.float32), **{name: WEIGHTS[name] for name in "gbc"})
    assert onnxport.export(path, to="onnx", out=out).verdict == "passed"
    x, (g, b, c) = weights(1, 8, 4, 4), (WEIGHTS[name][:, None, None] for name in "gbc")
    assert relative_l2(run_onnx(out / "model.onnx", x)[0], (x - c) / 2 * g + b) < 1e-5
