"""Integer builds, and the rewrites around what the NPU computes badly."""

import numpy as np
import onnx
import pytest

import onnxport
from converted import after_a_conv
from support import operators, save, weights

SILU = "s = Sigmoid(c)  m = Mul(c, s)"


def export(model, out, precision, chip="sm8650", **options):
    shape = [size.dim_value for size in onnx.load(model).graph.input[0].type.tensor_type.shape.dim]
    samples = model.with_suffix(".npy")
    np.save(samples, weights(16, *shape[1:], seed=5))
    return onnxport.export(model, to="qnn", chip=chip, out=out, precision=precision, samples=samples, **options)


def error_on_the_npu(result):
    assert result.verdict == "passed", result.reason
    assert "emulator" in result.checks[-1].runtime
    return result.checks[-1].outputs[0].relative_l2


@pytest.mark.parametrize("height", [12, *(pytest.param(each, marks=pytest.mark.sweep) for each in (9, 17, 25))])
def test_silu_in_16_bits_is_right_at_any_height(tmp_path, out, height):
    text = f"g (float[1,3,{height},8] x) => (float[1,32,{height},8] m) {{ c = Conv(x, w)  {SILU} }}"
    model = save(tmp_path / "m.onnx", text, w=weights(32, 3, 1, 1))
    assert error_on_the_npu(export(model, out, "w8a16")) < 0.05


def test_16_bits_leave_room_for_values_beyond_the_calibration(tmp_path, out):
    model = after_a_conv(tmp_path / "m.onnx", "y = Relu(c)")
    np.save(tmp_path / "quiet.npy", weights(16, 3, 8, 8, seed=5, scale=0.55))
    assert error_on_the_npu(export(model, out, "w8a16", calibration=tmp_path / "quiet.npy")) < 0.01


# Each branch has a form of its own in QDQ. The qcs6490 has no fp16, so no node can quietly stay in float.
BRANCHES = """
    c1 = Conv(x, w1)  a = Clip(c1, half, two)
    c2 = Conv(x, w2)  b = Relu(c2)
    t = Add(c, c)  d = Clip(t, half, two)
    e = Sigmoid(c)
    f = Tanh(c)
    g = InstanceNormalization(c, gain, shift)
    h = LayerNormalization(c, gain, shift)
    i = MatMul(c, matrices)
    j = PRelu(c, slopes)
    up = Resize<mode="linear">(c, , twice)  k = MaxPool<kernel_shape=[2,2], strides=[2,2]>(up)
    y = Concat<axis=1>(a, b, d, e, f, g, h, i, j, k)
"""


@pytest.mark.parametrize(("precision", "limit"), [("w8a8", 0.15), ("w8a16", 0.08)])
def test_operators_with_constants_and_fixed_scales_are_wholly_integers(tmp_path, out, precision, limit):
    model = after_a_conv(
        tmp_path / "m.onnx",
        BRANCHES,
        w1=weights(8, 3, 1, 1, seed=1),
        w2=weights(8, 3, 1, 1, seed=2),
        half=np.float32(0.5),
        two=np.float32(2),
        gain=weights(8, seed=3),
        shift=weights(8, seed=4),
        matrices=weights(8, 8, 8, scale=0.3),
        slopes=weights(8, 1, 1),
        twice=np.float32([1, 1, 2, 2]),
    )
    result = export(model, out, precision, "qcs6490", min_agreement=0.9)
    assert error_on_the_npu(result) < limit
    assert result.checks[-1].outputs[0].worst_channel < 3 * limit
    assert result.budget.quantization.repairs


def test_a_node_that_has_no_integer_form_is_named(tmp_path, out):
    result = export(after_a_conv(tmp_path / "m.onnx", "r = Relu(c)  y = Erf(r)"), out, "w8a8")
    assert result.verdict == "failed"
    assert "fails at Erf" in result.reason
    assert "--outputs r" in result.reason


def test_check_builds_in_8_bits(tmp_path):
    model = after_a_conv(tmp_path / "m.onnx", f"{SILU}  y = Add(m, c)")
    result = onnxport.check(model, to="qnn", chip="sm8650", precision="w8a8")
    assert (result.chips[0].precision, result.findings) == ("w8a8", [])


@pytest.fixture
def summing(tmp_path):
    """Its last layer adds up SiLU's small values, and so any error that they share."""
    text = f"g (float[1,3,8,8] x) => (float[1,1,8,8] y) {{ c = Conv(x, w, b)  {SILU}  y = Conv(m, v) }}"
    bias = np.full(256, -5, np.float32)
    return save(tmp_path / "m.onnx", text, w=weights(256, 3, 1, 1, scale=0.5), b=bias, v=np.ones((1, 256, 1, 1), "f"))


def test_silu_in_fp16_is_computed_with_tanh(summing, out):
    assert export(summing, out, "fp16").verdict == "passed"
    assert "Sigmoid" not in operators(out / "model.onnx")


def test_the_npus_own_sigmoid_is_over_the_limits_of_fp16(summing, out):
    result = export(summing, out, "fp16", skip_pass="silu-as-tanh")
    assert result.verdict == "failed"
    assert "Its answers first differ at Mul" in result.reason
