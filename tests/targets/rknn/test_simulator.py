"""The real rknn-toolkit2. `make test` installs it."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxport
from onnxport.targets.rknn import compiler, target
from onnxport.targets.rknn.chips import FP16_CHIPS
from support import EXAMPLE, cli, operators, save, snapshot, sweep_except, weights

FACE_JOB = ["--to", "rknn", "--chip", "rk3588", "--cut-l2-norm", "--mean", "127.5", "--std", "128"]


def export(path, out, chip="rk3588", **options):
    return onnxport.export(path, to="rknn", chip=chip, out=out, **options)


@pytest.mark.sweep
def test_mobilefacenet_with_a_norm(data, faces, tmp_path):
    model = onnx.load(data / "models/mobilefacenet.onnx")
    model.graph.node.append(onnx.helper.make_node("ReduceL2", ["output"], ["norm"], axes=[1]))
    model.graph.node.append(onnx.helper.make_node("Div", ["output", "norm"], ["embedding"]))
    model.graph.output[0].name = "embedding"
    onnx.save(model, tmp_path / "face.onnx")
    (tmp_path / "tmp").mkdir()
    done = cli(
        "export", "face.onnx", *FACE_JOB, "--samples", faces, "-o", "out/", cwd=tmp_path, TMPDIR=tmp_path / "tmp"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    files = ("model.rknn", "model.onnx", "onnxport.json", "report.html")
    private = {f"out.private/{name}" for name in ("onnxport.json", "report.html", "rknn.log")}
    assert set(snapshot(tmp_path)) == {"face.onnx", *(f"out/{name}" for name in files), *private}
    assert "ReduceL2" not in operators(tmp_path / "out/model.onnx")
    assert "L2-normalise" in done.stdout
    assert "compiler logged" not in done.stdout
    assert "Unkown op" not in done.stdout + done.stderr

    manifest = json.loads((tmp_path / "out/onnxport.json").read_text())
    (image,) = manifest["inputs"]
    assert (manifest["verdict"], image["shape"], image["dtype"]) == ("passed", [1, 112, 112, 3], "uint8")
    assert [step["op"] for step in image["preprocess"]] == ["resize", "channel_order"]
    simulated = manifest["checks"][-1]
    assert "simulator" in simulated["runtime"]
    assert 0 < simulated["outputs"][0]["relative_l2"] < 1e-2
    assert simulated["outputs"][0]["agreement"] > 0.9999


@pytest.mark.sweep
def test_a_model_fresh_from_torchs_default_exporter(faces, tmp_path, out):
    import torch
    from torch import nn

    class Embedder(nn.Sequential):
        def forward(self, x):
            return nn.functional.normalize(super().forward(x))

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.PReLU(8), nn.Conv2d(8, 16, 3, 2), nn.Hardswish()]
    module = Embedder(*layers, nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(144, 32)).eval()
    torch.onnx.export(module, torch.zeros(2, 3, 112, 112), tmp_path / "m.onnx", dynamic_shapes=[{0: "batch"}])
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version > 19
    result = export(tmp_path / "m.onnx", out, cut_l2_norm=True, mean=127.5, std=128, samples=faces)
    assert result.verdict == "passed", result.reason
    assert result.inputs[0].shape == [1, 112, 112, 3]
    assert onnx.load(out / "model.onnx").opset_import[0].version == 19


@pytest.mark.parametrize("chip", sweep_except([chip for chip in FP16_CHIPS if chip != "rk3588"], "rk3566"))
def test_every_chip_with_fp16(out, chip):
    result = export(EXAMPLE, out, chip, cut_l2_norm=True, mean="100,120,140", std="50,60,70", channel_order="bgr")
    assert result.verdict == "passed", result.reason
    assert f'"target_platform":["{chip}"]'.encode() in (out / "model.rknn").read_bytes()


def test_several_inputs_and_outputs_in_either_layout(tmp_path, out):
    text = """g (float[N,6] v, float[N,2] unused, float[N,8,10,3] nhwc, float[N,5,4,6] map)
            => (float[N,4,8,10] a, float[N,6] b, float[N,5,4,6] c) {
        t = Transpose<perm=[0,3,1,2]>(nhwc)  a = Conv(t, w)  b = Relu(v)  c = Sigmoid(map) }"""
    result = export(save(tmp_path / "m.onnx", text, w=weights(4, 3, 1, 1)), out, mean="10,120,200", std="50,60,70")
    assert result.verdict == "passed", result.reason
    assert [(p.name, p.shape) for p in result.inputs] == [("v", [1, 6]), ("nhwc", [1, 8, 10, 3]), ("map", [1, 4, 6, 5])]
    assert [port.name for port in result.outputs] == ["a", "b", "c"]
    again = onnxport.verify(tmp_path / "m.onnx", out)
    assert again.verdict == "passed"
    assert any("cannot run on a PC" in warning for warning in again.warnings)


def test_cpu_operators_are_reported_and_unlisted_ones_are_inconclusive(tmp_path, out):
    text = "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { a = Atan(x) b = Relu(a) y = Log(c) }"
    result = export(save(tmp_path / "m.onnx", text.replace("y = Log(c)", "c = Exp(b) y = Log(c)")), out)
    assert result.verdict == "inconclusive"
    assert {"Atan", "Log"} <= {layer["operator"] for layer in result.target.cpu_operators}
    assert result.reason.startswith("Atan 'a': It runs on the CPU.")
    assert "Log" not in result.reason
    assert result.board_doubts == result.doubts == [result.reason]
    assert onnxport.verify(tmp_path / "m.onnx", out).verdict == "inconclusive"


def test_a_wrong_mean_in_the_toolkit_fails(out, monkeypatch):
    monkeypatch.setattr(compiler, "normalization_config", lambda onnx: {"std_values": [[128] * 3]})
    result = export(EXAMPLE, out, mean=127.5, std=128)
    assert [check.verdict for check in result.checks] == ["passed", "failed"]
    assert set(snapshot(result.path)) == {"onnxport.json", "report.html", "rknn.log"}


def test_an_overflow_in_fp16_fails(tmp_path, out):
    text = "g (float[1,16] x) => (float[1,16] y) { e = MatMul(x, w) q = Mul(e, e) y = Sqrt(q) }"
    result = export(save(tmp_path / "m.onnx", text, w=weights(16, 16, scale=300)), out)
    assert (result.verdict, [check.verdict for check in result.checks]) == ("failed", ["passed", "failed"])
    assert "disagrees" in result.reason


def test_the_square_of_a_matrix_product_does_not_hang_the_toolkit(tmp_path, out):
    text = "g (float[1,16] x) => (float[1,16] y) { e = MatMul(x, w) y = Mul(e, e) }"
    assert export(save(tmp_path / "m.onnx", text, w=weights(16, 16)), out).verdict == "passed"


def test_a_refusal_is_one_message_with_the_log_kept(tmp_path, out):
    text = "g (float[1,4] x) => (int64[2,?] y) { a = Greater(x, zero) y = NonZero(a) }"
    done = cli("export", save(tmp_path / "m.onnx", text, zero=np.float32(0)), *FACE_JOB[:4], "-o", out)
    assert done.returncode == 1
    assert "The build fails at NonZero 'y'" in done.stdout
    assert 'rknn-toolkit2 cannot build the model: "The input 0 of NonZero' in done.stdout
    assert "Traceback" not in done.stdout + done.stderr
    assert "NonZero" in (tmp_path / "out.failed/rknn.log").read_text()
    assert not out.exists()


def test_a_return_of_minus_one_gets_its_cause_from_the_log(out, monkeypatch):
    monkeypatch.setattr(target, "require_format", lambda chip, number_format: None)
    assert "not support do_quantization = False" in export(EXAMPLE, out, "rv1106").reason


def test_check_reports_placement_from_a_trial_build(tmp_path):
    text = "g (float[N,3,8,8] x) => (float[N,3,8,8] y) { a = Relu(x) y = Atan(a) }"
    (finding,) = onnxport.check(save(tmp_path / "m.onnx", text), to="rknn", chip="rk3588").findings
    assert (finding.operator, finding.node) == ("Atan", "y")
    assert "may refuse" in finding.problem


@pytest.mark.parametrize(
    ("length", "kernel", "stride"),
    sweep_except([(16000, 400, 160), (2000, 3, 9), (16000, 65, 1), (48000, 64, 2)], (16000, 400, 160)),
)
def test_a_long_or_strided_conv_builds_without_errors(tmp_path, out, length, kernel, stride):
    text = f"g (float[1,1,{length}] x) => (float[1,8,?] y) {{ y = Conv<strides=[{stride}]>(x, w) }}"
    result = export(save(tmp_path / "m.onnx", text, w=weights(8, 1, kernel, scale=0.05)), out)
    assert result.verdict == "passed", result.reason
    assert "REGTASK" not in (out / "rknn.log").read_text()


def test_errors_that_the_simulator_hides_are_named_in_export_and_in_check(tmp_path, out, monkeypatch):
    monkeypatch.setattr(target, "QUIRKS", ())
    text = "g (float[1,1,2000] x) => (float[1,8,222] y) { a = Tanh(x) b = Conv<strides=[9]>(a, w) y = Sigmoid(b) }"
    path = save(tmp_path / "m.onnx", text, w=weights(8, 1, 3))
    result = export(path, out, save_samples=True)
    log = (out / "rknn.log").read_text()
    assert sum(error["count"] for error in result.target.compiler_errors) == log.count("REGTASK") > 0
    assert result.verdict == "inconclusive"
    assert all(words in result.reason for words in ("REGTASK", "first at Conv", "--outputs a"))
    assert "REGTASK" in (out / "report.html").read_text()
    assert "REGTASK" in onnxport.check(path, to="rknn", chip="rk3588").findings[0].problem
    assert not any(folder in log for folder in (f"{Path.home()}/", str(tmp_path)))


def test_check_takes_a_chip_without_fp16(tmp_path):
    text = "g (float[N,3,8,8] x) => (float[N,4,8,8] y) { a = Conv(x, w) y = Relu(a) }"
    result = onnxport.check(save(tmp_path / "m.onnx", text, w=weights(4, 3, 1, 1)), to="rknn", chip="rv1106")
    assert (result.findings, "int8" in result.basis) == ([], True)
