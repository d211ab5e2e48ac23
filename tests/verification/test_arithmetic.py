"""An output's limits follow the format in which the source computes it."""

import ml_dtypes
import numpy as np
import pytest

import onnxport
from support import run_onnx, save, weights

SIGNATURE = "(float[1,64] x) => (float[1,32] a, float[1,32] b)"
IN_FP16 = "h = Cast<to=10>(x)  p = MatMul(h, w)  q = Cast<to=1>(p)"
IN_BF16 = "f = Cast<to=1>(w)  p = MatMul(x, f)  h = Cast<to=16>(p)  q = Cast<to=1>(h)"
STORED_IN_FP16 = "f = Cast<to=1>(w)  q = MatMul(x, f)"


def model(path, start, gain_a=1.0, gain_b=1.0, dtype=np.float16):
    text = f"g {SIGNATURE} {{ {start}  a = Mul(q, gain_a)  r = MatMul(x, v)  b = Mul(r, gain_b) }}"
    gains = {"gain_a": np.float32(gain_a), "gain_b": np.float32(gain_b)}
    return save(path, text, w=weights(64, 32).astype(dtype), v=weights(64, 32, seed=1), **gains)


@pytest.mark.parametrize(
    ("start", "gain_a", "gain_b", "verdict"),
    [
        (IN_FP16, 1.002, 1, "passed"),
        (IN_FP16, 1.03, 1, "failed"),
        (IN_FP16, 1, 1.002, "failed"),
        (IN_BF16, 1.03, 1, "passed"),
        (IN_BF16, 1.2, 1, "failed"),
        (STORED_IN_FP16, 1.002, 1, "failed"),
    ],
)
def test_only_an_output_that_is_computed_in_16_bits_gets_their_limits(tmp_path, start, gain_a, gain_b, verdict):
    dtype = ml_dtypes.bfloat16 if start == IN_BF16 else np.float16
    source = model(tmp_path / "a.onnx", start, dtype=dtype)
    build = model(tmp_path / "b.onnx", "q = MatMul(x, w)", gain_a, gain_b, np.float32)
    result = onnxport.verify(source, build)
    assert result.verdict == verdict, result.reason


def test_rows_of_a_table_in_fp16_are_no_arithmetic(tmp_path):
    text = "g (int64[1,4] x) => (float[1,4,8] y) { r = Gather(w, x)  f = Cast<to=1>(r)  y = Mul(f, gain) }"
    table = weights(16, 8).astype(np.float16)
    pair = [save(tmp_path / f"{gain}.onnx", text, w=table, gain=np.float32(gain)) for gain in (1, 1.002)]
    assert onnxport.verify(*pair).verdict == "failed"


@pytest.mark.parametrize(("gains", "verdict"), [((1.002, 1), "passed"), ((1, 1.002), "failed")])
def test_stored_samples_keep_the_limits_of_each_output(tmp_path, out, gains, verdict):
    onnxport.export(model(tmp_path / "a.onnx", IN_FP16), to="onnx", out=out, save_samples=True)
    device = model(tmp_path / "b.onnx", IN_FP16, *gains)
    for path in out.glob("sample*.input0.npy"):
        for position, output in enumerate(run_onnx(device, np.load(path))):
            np.save(tmp_path / path.name.replace("input0", f"output{position}"), output)
    assert onnxport.verify(out, device_outputs=tmp_path).verdict == verdict


@pytest.mark.acceptance
def test_fp16_behind_fp32_ports_goes_to_ncnn(data, out):
    result = onnxport.export(data / "detector-forms/fp16_inside.onnx", to="ncnn", out=out, std=255)
    assert (result.verdict, result.checks[0].limits.relative_l2) == ("passed", 0.01), result.reason
