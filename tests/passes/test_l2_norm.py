import json

import numpy as np
import pytest

import onnxport
from onnxport import OnnxportError
from onnxport.processing import apply_steps
from support import operators, run_onnx, save, weights

CONSTANTS = {
    "w": weights(8, 16),
    "head": weights(16, 16, seed=1),
    "ones": np.ones((16, 1), np.float32),
    **{name: np.float32(v) for name, v in {"tiny": 1e-6, "half": 0.5, "two": 2, "minus_half": -0.5, "k": 30}.items()},
    "last": np.int64([-1]),
    "flat": np.int64([-1, 16]),
    "parts": np.int64([-1, 4, 4]),
    "most": np.float32(0.9),
    "pillar": np.int64([-1, 16, 1, 1]),
    "first": np.int64([0]),
    "sixteen": np.int64([16]),
    "gain": weights(16),
}
NORM = "n = ReduceL2<axes=[1]>(e)"
FUNCTION = '<domain: "local", opset_import: ["" : 17]> Unit (a) => (b) { n = ReduceL2<axes=[1]>(a) b = Div(a, n) }'


def embedder(folder, tail, batch="N", outputs="float[?,?] y"):
    text = f"g (float[{batch},8] x) => ({outputs}) {{ e = MatMul(x, w) {tail} }}"
    return save(folder / "m.onnx", text + (FUNCTION if "local." in tail else ""), **CONSTANTS)


SPELLINGS = {
    "sum of squares": ("s = ReduceSumSquare<axes=[1]>(e) n = Sqrt(s) y = Div(e, n)", 1),
    "negative power": ("q = Mul(e, e) s = ReduceSum(q, last) a = Add(s, tiny) r = Pow(a, minus_half) y = Mul(r, e)", 1),
    "matmul as the sum": ("q = Mul(e, e) s = MatMul(q, ones) n = Sqrt(s) y = Div(e, n)", 1),
    "einsum": ('s = Einsum<equation="bi,bi->b">(e, e) u = Unsqueeze(s, last) n = Sqrt(u) y = Div(e, n)', 1),
    "exp of log": (f"{NORM} l = Log(n) m = Neg(l) r = Exp(m) y = Mul(e, r)", 1),
    "scale in the divisor": (f"{NORM} d = Div(n, k) y = Div(e, d)", 30),
    "twice": ("a = LpNormalization(e) b = Mul(a, two) y = LpNormalization(b)", 1),
    "through four axes": ("p = Reshape(e, pillar) a = LpNormalization<axis=1>(p) y = Flatten(a)", 1),
    "reshaped after": ("a = LpNormalization(e) y = Reshape(a, pillar)", 1),
    "in float64": ("d = Cast<to=11>(e) a = LpNormalization(d) y = Cast<to=1>(a)", 1),
    "in a function": ("y = local.Unit(e)", 1),
    "batch size from the input": (
        "a = LpNormalization(e) s = Shape<end=1>(x) t = Concat<axis=0>(s, sixteen) y = Reshape(a, t)",
        1,
    ),
}


@pytest.mark.parametrize("batch", ["N", 1])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_is_cut(tmp_path, out, spelling, batch):
    tail, scale = SPELLINGS[spelling]
    path = embedder(tmp_path, tail, batch, "float[?,?,?,?] y" if spelling == "reshaped after" else "float[?,?] y")
    result = onnxport.export(path, to="onnx", out=out, cut_l2_norm=True)
    assert result.verdict == "passed", result.reason
    (output,) = result.outputs
    assert [step.scale for step in output.postprocess if step.op == "l2_normalize"] == [scale]
    x = weights(1 if batch == 1 else 5, 8, seed=3)
    (raw,) = run_onnx(out / "model.onnx", x)
    np.testing.assert_allclose(raw, x @ CONSTANTS["w"], atol=1e-5)
    np.testing.assert_allclose(apply_steps(output.postprocess, raw), run_onnx(path, x)[0], atol=1e-5 * scale)


LOOK_ALIKES = {
    "another tensor": ("o = MatMul(e, head) n = ReduceL2<axes=[1]>(o) y = Div(e, n)", "another tensor"),
    "batch axis": ("y = LpNormalization<axis=0>(e)", "batch axis"),
    "whole batch": ("n = ReduceL2(e) y = Div(e, n)", "batch axis"),
    "swapped": (f"{NORM} y = Div(n, e)", "swapped"),
    "multiplied": (f"{NORM} y = Mul(e, n)", "multiplies"),
    "squared": ("s = ReduceSumSquare<axes=[1]>(e) y = Div(e, s)", "squared"),
    "l1": ("y = LpNormalization<p=1>(e)", "L1"),
    "layer norm": ("y = LayerNormalization(e, gain)", "LayerNorm"),
    "rms": ("q = Mul(e, e) m = ReduceMean<axes=[1]>(q) n = Sqrt(m) y = Div(e, n)", "RMS"),
    "large clip": (f"{NORM} c = Max(n, half) y = Div(e, c)", "too large"),
    "upper clip": (f"{NORM} c = Min(n, k) y = Div(e, c)", "other than"),
    "per part": ("p = Reshape(e, parts) a = LpNormalization(p) y = Reshape(a, flat)", "not a division"),
    "clipped after": ("a = LpNormalization(e) y = Min(a, most)", "ends in Min"),
    "gain per channel": ("a = LpNormalization(e) y = Mul(a, gain)", "other than"),
    "transposed": ("a = LpNormalization(e) y = Transpose(a)", "Transpose"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_refused_with_the_reason_and_likely_tensors(tmp_path, out, name):
    tail, reason = LOOK_ALIKES[name]
    with pytest.raises(OnnxportError, match=reason) as refusal:
        onnxport.export(embedder(tmp_path, tail), to="onnx", out=out, cut_l2_norm=True, verify=False)
    assert "e" in refusal.value.hint.rpartition("--outputs. Likely tensors: ")[2].split(", ")
    assert not out.exists()


def test_every_normalised_output_is_cut_and_the_others_are_kept(tmp_path, out):
    tail = "y = LpNormalization(e) o = MatMul(e, head) z = LpNormalization(o)"
    path = embedder(tmp_path, tail, outputs="float[N,16] y, float[N,16] e, float[N,16] z")
    result = onnxport.export(path, to="onnx", out=out, cut_l2_norm=True)
    assert result.verdict == "passed"
    assert [(port.name, len(port.postprocess)) for port in result.outputs] == [("e_raw", 1), ("e", 0), ("o", 1)]
    assert "LpNormalization" not in operators(out / "model.onnx")
    named = onnxport.export(path, to="onnx", out=out, cut_l2_norm=True, outputs="o")
    assert [port.name for port in named.outputs] == ["y", "e", "o"]


def test_a_named_tensor_is_confirmed_on_the_whole_model(tmp_path, out):
    path = embedder(tmp_path, "again = MatMul(x, w) n = ReduceL2<axes=[1]>(again) c = Max(n, tiny) y = Div(e, c)")
    assert onnxport.export(path, to="onnx", out=out, cut_l2_norm=True, outputs="e").verdict == "passed"
    with pytest.raises(OnnxportError, match="not the L2 normalisation of 'x'"):
        onnxport.export(path, to="onnx", out=out, cut_l2_norm=True, outputs="x")


def test_a_dense_descriptor_with_dynamic_dimensions(tmp_path, out):
    text = "g (float[1,3,H,W] x) => (float[1,8,?,?] y) { e = Conv(x, w) n = ReduceL2<axes=[1]>(e) y = Div(e, n) }"
    path = save(tmp_path / "m.onnx", text, w=weights(8, 3, 3, 3))
    result = onnxport.export(path, to="onnx", out=out, cut_l2_norm=True)
    assert (result.verdict, result.outputs[0].postprocess[0].axis) == ("passed", 1)


def test_every_shared_case_gets_its_answer(data, out):
    answers = json.loads((data / "l2-norm/answers.json").read_text())
    assert answers
    for name, answer in answers.items():
        path = data / f"l2-norm/{name}.onnx"
        if answer["kind"] == "refuse":
            with pytest.raises(OnnxportError, match="is not an L2 normalisation"):
                onnxport.export(path, to="onnx", out=out, cut_l2_norm=True)
            assert onnxport.inspect(path)["trailing_l2_norm"] == []
            continue
        result = onnxport.export(path, to="onnx", out=out, cut_l2_norm=True)
        output = result.outputs[answer["output"]]
        assert (result.verdict, output.name, output.postprocess[0].scale) == (
            "passed",
            answer["tensor"],
            answer["scale"],
        )
        assert len(result.outputs) == len(onnxport.inspect(path)["outputs"])


@pytest.mark.parametrize("like", ["x", "e", "r"])
def test_a_constant_that_is_cast_like_another_tensor(tmp_path, out, like):
    tail = f"r = Relu(e)  n = ReduceL2<axes=[1]>(r)  c = CastLike(tiny, {like})  m = Max(n, c)  y = Div(r, m)"
    text = f"g (float[N,8] x) => (float[N,16] y) {{ e = MatMul(x, w) {tail} }}"
    model = save(tmp_path / "m.onnx", text, w=CONSTANTS["w"], tiny=np.float64(1e-6))
    assert onnxport.export(model, to="onnx", out=out, cut_l2_norm=True).verdict == "passed"
    assert operators(out / "model.onnx") == ["MatMul", "Relu"]
