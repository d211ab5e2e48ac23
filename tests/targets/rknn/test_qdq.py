"""Builds from onnxport's own QDQ files, in the real toolkit."""

import shutil

import numpy as np
import pytest
from lidar_configs import DETECTORS, cloud, write_detector

import onnxport
from onnxport import OnnxportError
from onnxport.inference.results import run_inputs
from onnxport.quantization import stage
from onnxport.quantization.mixed import Mix
from onnxport.tasks.detection.agreement import cloud_agreement
from support import operators, relative_l2, run_onnx, save, sweep_except, weights

BLOCKS = """g (float[1,8,16,16] x) => (float[1,16,16,16] y) {
    [stem] a = Conv<pads=[1,1,1,1]>(x, w, b)  gate = Sigmoid(a)  silu = Mul(a, gate)
    [depthwise] c = Conv<group=16, pads=[1,1,1,1]>(silu, d, b)  leaky = LeakyRelu(c)
    [side] e = Conv(silu, v, b)  swish = HardSwish(e)  added = Add(swish, silu)
    joined = Concat<axis=1>(leaky, added)  [last] y = Conv(joined, u, b) }"""


def export(model, out, chip, size=(16, 16), **options):
    samples = model.with_name("x.npy")
    np.save(samples, weights(32, 8, *size))
    result = onnxport.export(model, to="rknn", chip=chip, out=out, samples=samples, min_agreement=0.9, **options)
    assert result.verdict == "passed", result.reason
    return result


@pytest.fixture
def blocks(tmp_path):
    shapes = {"w": (16, 8, 3, 3), "d": (16, 1, 3, 3), "v": (16, 16, 1, 1), "u": (16, 32, 1, 1), "b": (16,)}
    return save(tmp_path / "m.onnx", BLOCKS, **{name: weights(*shape, scale=0.2) for name, shape in shapes.items()})


@pytest.mark.parametrize("chip", sweep_except(["rk3588", "rk3566", "rv1106"], "rk3588"))
def test_gates_and_joins_are_built_in_int8_with_our_scales(blocks, out, chip):
    result = export(blocks, out, chip, recipe="int8")
    assert not [warning for warning in result.warnings if "int8" in warning]
    assert (result.target.qdq, result.target.device_files) == ("model.qdq.onnx", ["model.rknn"])
    assert "float_layers" not in result.target.model_extra
    assert "QuantizeLinear" not in operators(out / "model.onnx")
    x = weights(1, 8, 16, 16, seed=1)
    with onnxport.load(out) as bundle:
        simulated = bundle.run(x).outputs["y"]
    (in_qdq,), (in_float,) = run_onnx(out / "model.qdq.onnx", x), run_onnx(blocks, x)
    assert relative_l2(simulated, in_float) <= relative_l2(in_qdq, in_float) < 0.05
    # Both give their outputs on the same grid.
    levels = np.unique(in_qdq)
    steps = simulated / np.diff(levels).min()
    np.testing.assert_allclose(steps, np.rint(steps), atol=0.02)


def test_the_wide_layers_of_a_mixed_build_are_float_in_the_compilers_table(blocks, out):
    result = export(blocks, out, "rk3588", recipe="int8-keep-1")
    wide = result.budget.quantization.wide_layers
    built_in_float = [layer["name"] for layer in result.target.float_layers if layer["operator"].startswith("Conv")]
    assert built_in_float == wide
    assert 0 < len(wide) < 4
    assert f"<code>{wide[0]}</code>" in (out / "report.html").read_text().partition("wide-layers")[2]


def test_a_tensor_may_be_an_output_and_have_both_wide_and_integer_readers(tmp_path, out, monkeypatch):
    text = """g (float[1,8,16,16] x) => (float[1,16,16,16] y, float[1,16,16,16] feature) {
        a = Conv(x, w)  feature = Relu(a)  b = Conv(feature, v)
        [sum] s = Add(b, feature)  [last] y = Conv(s, v) }"""
    monkeypatch.setattr(stage, "mixes_of", lambda draft: [Mix(["sum", "last"], ["last"], 0.5, 0.3, 0.3)])
    model = save(tmp_path / "m.onnx", text, w=weights(16, 8, 1, 1), v=weights(16, 16, 1, 1, scale=0.2))
    result = export(model, out, "rk3588", recipe="int8-keep-1")
    assert [layer["name"] for layer in result.target.float_layers if layer["operator"].startswith("Conv")] == ["last"]


def test_a_mix_that_leaves_no_layer_in_int8_is_refused(blocks, out):
    with pytest.raises(OnnxportError, match="none would be int8") as caught:
        export(blocks, out, "rk3588", recipe="int8-keep-40")
    assert caught.value.hint.startswith("Choose an N below")


@pytest.mark.parametrize("chip", sweep_except(["rk3588", "rv1106"], "rk3588"))
def test_a_large_pool_is_built_in_int8_by_one_of_the_schemes(tmp_path, out, chip):
    text = """g (float[1,8,16,16] x) => (float[1,16,2,2] y) {
        a = Conv(x, w)  y = AveragePool<kernel_shape=[8,8], strides=[8,8]>(a) }"""
    result = export(save(tmp_path / "m.onnx", text, w=weights(16, 8, 1, 1)), out, chip, precision="int8")
    assert (result.target.precision, "float_layers" in result.target.model_extra) == ("int8", False)
    assert ("model.qdq.onnx" in result.files) == ("qdq" in result.target.model_extra)


def test_attention_is_built_with_our_scales(tmp_path, out):
    text = """g (float[1,8,16,16] x) => (float[1,64,16] y) {
        p = Conv<strides=[2,2]>(x, w)  keys = Reshape(p, flat)  rows = Transpose<perm=[0,2,1]>(keys)
        q = MatMul(rows, k)  z = MatMul(q, keys)  e = Softmax(z)  o = MatMul(e, rows)  y = MatMul(o, k) }"""
    constants = {"w": weights(16, 8, 1, 1, scale=0.2), "k": weights(16, 16, scale=0.2), "flat": np.array([1, 16, 64])}
    export(save(tmp_path / "m.onnx", text, **constants), out, "rk3588", recipe="int8")
    x = weights(1, 8, 16, 16, seed=1)
    with onnxport.load(out) as bundle:
        assert relative_l2(bundle.run(x).outputs["y"], run_onnx(out / "model.qdq.onnx", x)[0]) < 0.01


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("pool", "size"),
    [("ReduceMean<axes=[2,3]>", (12, 80)), ("GlobalAveragePool", (1, 23)), ("GlobalAveragePool", (19, 62))],
)
def test_a_large_mean_is_built_beside_a_softmax(tmp_path, out, pool, size):
    sides = "{},{}".format(*size)
    text = f"""g (float[1,8,{sides}] x) => (float[1,16,{sides}] y, float[1,16,1,1] z) {{
        c = Conv(x, w)  r = Relu(c)  p = {pool}(r)  z = Conv(p, v)  s = Add(r, z)  y = Softmax<axis=3>(s) }}"""
    source = save(tmp_path / "m.onnx", text, w=weights(16, 8, 1, 1, scale=0.2), v=weights(16, 16, 1, 1, scale=0.2))
    result = export(source, out, "rk3588", size, recipe="int8")
    assert not any(map(result.target.model_extra.get, ("compiler_errors", "cpu_operators", "float_layers")))
    x = weights(1, 8, *size, seed=1)
    with onnxport.load(out) as bundle:
        assert relative_l2(bundle.run(x).outputs["z"], run_onnx(source, x)[1]) < 0.03


@pytest.mark.sweep
def test_a_written_out_layer_norm_and_gelu_stay_on_the_npu(tmp_path, out):
    text = """g (float[1,8,1,40] x) => (float[1,32,40] y) {
        c = Conv(x, w)  flat = Reshape(c, rows)  t = Transpose<perm=[0,2,1]>(flat)
        m = ReduceMean<axes=[-1]>(t)  d = Sub(t, m)  p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)  e = Add(v, tiny)
        s = Sqrt(e)  n = Div(d, s)  scaled = Mul(n, b)  norm = Add(scaled, b)  h = MatMul(norm, k)  z = Add(h, b)
        q = Div(z, root)  f = Erf(q)  a = Add(f, one)  gated = Mul(z, a)  gelu = Mul(gated, half)
        o = MatMul(gelu, k)  biased = Add(o, b)  added = Add(t, biased)
        back = Transpose<perm=[0,2,1]>(added)  y = Softmax<axis=1>(back) }"""
    numbers = {"two": 2, "tiny": 1e-5, "root": 2**0.5, "one": 1, "half": 0.5}
    constants = {"w": weights(32, 8, 1, 1, scale=0.3), "k": weights(32, 32, scale=0.1), "b": weights(32, scale=0.5)}
    constants |= {name: np.float32(value) for name, value in numbers.items()} | {"rows": np.array([1, 32, 40])}
    result = export(save(tmp_path / "m.onnx", text, 13, **constants), out, "rk3588", (1, 40), recipe="int8")
    assert {layer["operator"] for layer in result.target.cpu_operators} <= {"Reshape"}
    assert {layer["operator"] for layer in result.target.float_layers} == {"exNorm", "exDataConvert"}


def test_a_bilinear_resize_between_two_sums_stays_in_int8(tmp_path, out):
    text = """g (float[1,8,16,16] x) => (float[1,16,16,16] y) {
        a = Conv(x, w)  b = Conv<strides=[2,2]>(a, v)  r = Resize<mode="linear">(b, , twice)  s = Add(a, r)
        y = Conv(s, v) }"""
    constants = {"w": weights(16, 8, 1, 1), "v": weights(16, 16, 1, 1, scale=0.2), "twice": np.float32([1, 1, 2, 2])}
    result = export(save(tmp_path / "m.onnx", text, **constants), out, "rk3588", recipe="int8")
    assert "float_layers" not in result.target.model_extra


def export_pillars(folder, chip):
    """Return a chain of two networks, and one of its clouds."""
    (folder / "clouds").mkdir()
    for seed in range(4):
        np.save(folder / f"clouds/{seed}.npy", cloud(seed))
    checkpoint, options = write_detector(folder, DETECTORS["centerpoint"]())
    options |= {"samples": folder / "clouds", "recipe": "int8", "min_agreement": 0.5, "save_samples": True}
    result = onnxport.export(checkpoint, to="rknn", chip=chip, out=folder / "out", **options)
    assert result.verdict != "failed", result.reason
    assert (result.stages, result.target.qdq) == (["model.encoder.rknn", "model.rknn"], "model.qdq.onnx")
    return result, folder / "clouds/0.npy"


def assert_repeats_the_export(result):
    again = onnxport.verify(result.path)
    assert (again.verdict, "simulator" in again.checks[-1].runtime) == (result.verdict, True)
    assert again.checks[-1].outputs[0].relative_l2 == pytest.approx(result.checks[-1].outputs[0].relative_l2)


@pytest.mark.sweep
def test_a_chain_with_an_fp16_encoder_needs_no_samples(tmp_path):
    result, points = export_pillars(tmp_path, "rk3588")
    shutil.rmtree(result.private_path)
    assert_repeats_the_export(result)
    quick, simulated = (run_inputs(result.path, [points], None, simulator=each).json for each in (False, True))
    assert (quick["file"], simulated["file"]) == ("model.qdq.onnx", "model.rknn")
    rows = [
        np.array([[*box["box"], box["score"], box["label"]] for box in printed["results"][0]["boxes"]])
        for printed in (simulated, quick)
    ]
    assert cloud_agreement(*rows, 0.1).value > 0.5


@pytest.mark.sweep
def test_a_chain_whose_encoder_the_toolkit_calibrated_needs_those_samples(tmp_path):
    result, points = export_pillars(tmp_path, "rv1106")
    assert_repeats_the_export(result)
    assert run_inputs(result.path, [points], None).json["file"] == "model.rknn"
    shutil.rmtree(result.private_path)
    with pytest.raises(OnnxportError, match=r"model\.encoder\.calibration\.npz"):
        run_inputs(result.path, [points], None, simulator=True)
