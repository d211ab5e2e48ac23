import subprocess

import ncnn
import numpy as np
import pytest

import onnxport
from converted import PICTURES, after_a_conv, overflowing, small_network
from onnxport.targets.ncnn import target
from onnxport.targets.ncnn.environment import ncnn_python
from support import EXAMPLE, cli, relative_l2, run_onnx, save, weights

FOCUS = {"starts": [1, 0], "ends": [8, 8], "axes": [2, 3], "steps": [2, 2]}
QUIRKS = {
    "batch-first-products": (
        """h = Reshape(c, heads)  q = Transpose<perm=[1,3,0,2]>(h)  t = Tanh(h)  k = Reshape(t, keys)  p = MatMul(q, k)
        s = Mul(p, scale)  r = Reshape(s, square)  a = Softmax(r)
        u = Transpose<perm=[0,1,3,2]>(h)  v = Transpose<perm=[3,1,2,0]>(t)  m = MatMul(u, v)  n = Mul(m, scale)
        e = Softmax<axis=0>(n)  b = Transpose<perm=[3,1,0,2]>(e)  y = Add(a, b)""",
        {"heads": [1, 2, 4, 64], "keys": [2, 1, 4, 64], "square": [1, 2, 64, 64], "scale": np.float32(0.01)},
    ),
    "reduce-two-axes": ("s = ReduceSum(c, axis)  t = ReduceSum(s, last)  y = Mul(s, t)", {"axis": [1], "last": [-1]}),
    "strided-slices": ("y = Slice(c, starts, ends, axes, steps)", FOCUS),
    "plain-gemm": ("f = Flatten(c)  y = Gemm<alpha=0.5>(f, m, b)", {"m": weights(512, 5), "b": weights(1, 5)}),
    "explicit-split": ("a, b = Split<axis=1>(c)  y = Sub(a, b)", {}),
    "explicit-pads": ('y = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(c)', {}),
}


def test_the_manifest_is_enough_to_run_the_files_in_plain_ncnn(tmp_path, out):
    text = "g (float[1,3,4,6] x, float[1,3,4,6] z) => (float[1,8,1,1] b, float[1,8,4,6] a) {"
    model = save(
        tmp_path / "m.onnx", text + "s = Sub(x, z)  a = Conv(s, w)  b = GlobalMaxPool(a) }", w=weights(8, 3, 1, 1)
    )
    result = onnxport.export(model, to="ncnn", out=out, name="my.net")
    names = [(port.name, port.source_name) for port in (*result.inputs, *result.outputs)]
    assert names == [("in0", "x"), ("in1", "z"), ("out0", "b"), ("out1", "a")]
    assert "in0 is w=6 h=4 c=3" in result.advice[0]
    net, feeds = ncnn.Net(), [weights(1, 3, 4, 6, seed=seed) for seed in (1, 2)]
    assert net.load_param(str(out / "my.net.param")) == net.load_model(str(out / "my.net.bin")) == 0
    with net.create_extractor() as extractor:
        for port, feed in zip(result.inputs, feeds, strict=True):
            extractor.input(port.name, ncnn.Mat(feed.reshape(result.target.mats[port.name]["shape"])).clone())
        for port, expected in zip(result.outputs, run_onnx(model, *feeds), strict=True):
            mat = np.array(extractor.extract(port.name)[1])
            assert list(mat.shape) == result.target.mats[port.name]["shape"]
            assert relative_l2(mat.reshape(port.shape), expected) < 1e-5


@pytest.mark.parametrize("quirk", QUIRKS)
def test_what_pnnx_misreads_is_rewritten(tmp_path, out, quirk):
    body, tensors = QUIRKS[quirk]
    result = onnxport.export(after_a_conv(tmp_path / "m.onnx", body, **tensors), to="ncnn", out=out)
    assert result.verdict == "passed", result.reason
    assert quirk in [step.name for step in result.steps]


def test_a_scalar_input_is_a_mat_of_one_value(tmp_path, out):
    text = "g (float[1,6] x, float gain) => (float[1,6] y) { t = Tanh(x)  y = Mul(t, gain) }"
    result = onnxport.export(save(tmp_path / "m.onnx", text), to="ncnn", out=out)
    assert (result.verdict, result.target.mats["in1"]["shape"]) == ("passed", [1]), result.reason


def test_a_gemm_without_a_bias(out):
    assert onnxport.export(EXAMPLE, to="ncnn", out=out, cut_l2_norm=True, **PICTURES).verdict == "passed"


def test_a_source_in_fp16_is_widened(tmp_path, out):
    text = "g (float16[1,3,8,8] x) => (float16[1,4,8,8] y) { y = Conv(x, w) }"
    model = save(tmp_path / "m.onnx", text, w=weights(4, 3, 1, 1).astype(np.float16))
    result = onnxport.export(model, to="ncnn", out=out, std=255)
    assert (result.verdict, result.inputs[0].dtype) == ("passed", "float32"), result.reason


@pytest.mark.parametrize("rows", [2, 40])
def test_indices_are_fed_as_int32(tmp_path, out, rows):
    text = "g (int64[1,6] ids) => (float[1,6,4] y) { e = Gather<axis=0>(table, ids)  y = Tanh(e) }"
    result = onnxport.export(save(tmp_path / "m.onnx", text, table=weights(rows, 4)), to="ncnn", out=out)
    assert (result.verdict, result.inputs[0].dtype) == ("passed", "int32"), result.reason


def test_an_operator_that_pnnx_converts_wrongly_is_named(tmp_path, out):
    body = '[up] r = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(c, , scales)  y = Tanh(r)'
    model = after_a_conv(tmp_path / "m.onnx", body, scales=np.float32([1, 1, 2, 2]))
    result = onnxport.export(model, to="ncnn", out=out)
    assert (result.verdict, result.broken_by) == ("failed", "build")
    assert "Its answers first differ at Resize 'up'." in result.reason


def test_a_crash_of_pnnx_names_the_node_and_keeps_the_log(tmp_path, out):
    model = after_a_conv(tmp_path / "m.onnx", "f = Flatten(c)  [top] y, unused = TopK(f, k)", k=[3])
    result = onnxport.export(model, to="ncnn", out=out)
    assert result.reason.startswith("The build fails at TopK 'top'.")
    assert "pnnx was killed by signal" in result.reason
    assert "pnnxparam" in (result.path / "ncnn.log").read_text()


def test_a_converter_that_hangs_is_stopped(tmp_path, out, monkeypatch):
    (tmp_path / "pnnx").mkdir()
    (tmp_path / "pnnx/__init__.py").touch()
    (tmp_path / "pnnx/pnnx").write_text("#!/bin/sh\nsleep 600\n")
    (tmp_path / "pnnx/pnnx").chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("ONNXPORT_WORKER_TIMEOUT", "2")
    result = onnxport.export(small_network(tmp_path / "m.onnx"), to="ncnn", out=out)
    assert (result.verdict, result.reason[:38]) == ("failed", "ncnn did not answer within 2 s, and wa")


def test_fp16_halves_the_weights_and_fails_where_arm_would_overflow(tmp_path, out, faces):
    options = {"to": "ncnn", "precision": "fp16", "samples": faces, **PICTURES}
    result = onnxport.export(small_network(tmp_path / "m.onnx"), out=out, **options)
    assert result.verdict == "passed", result.reason
    assert result.files["model.bin"].size < 0.55 * 4 * (216 + 512 * 12)
    result = onnxport.export(overflowing(tmp_path / "large.onnx"), out=out, **options)
    assert [(check.file, check.verdict) for check in result.checks] == [
        ("model.param", "passed"),
        ("the graph in fp16", "failed"),
    ]
    assert result.verdict == "failed"


def test_the_environment_has_no_torch():
    script = "from importlib.util import find_spec; print(bool(find_spec('pnnx')), bool(find_spec('torch')))"
    assert subprocess.check_output([ncnn_python(), "-I", "-c", script], text=True).split() == ["True", "False"]


def test_the_summary_names_the_weights(out):
    assert "model.bin (" in cli("export", EXAMPLE, "--to", "ncnn", "-o", out).stdout


def test_what_pnnx_left_out_is_a_doubt(out, monkeypatch):
    convert = target._convert
    monkeypatch.setattr(target, "_convert", lambda *given, **named: (convert(*given, **named)[0], ["unsupported pad"]))
    result = onnxport.export(EXAMPLE, to="ncnn", out=out)
    assert result.verdict == "inconclusive"
    assert '"unsupported pad"' in result.reason
