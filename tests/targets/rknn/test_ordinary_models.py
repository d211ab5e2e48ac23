"""Models that the toolkit does not take as they are, in the real toolkit."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import onnxport
from onnxport import OnnxportError
from onnxport.targets.rknn import target
from quantized import quantized_model
from support import EXAMPLE, cli, environment, operators, save, weights

sweep = pytest.mark.sweep
PAD_POOL = """g (float[1,4,8,8] x) => (float[1,4,4,4] y) {
    p = Pad(x, pads)  y = AveragePool<kernel_shape=[3,3], strides=[2,2]>(p) }"""


def export(path, out, chip="rk3588", **options):
    return onnxport.export(path, to="rknn", chip=chip, out=out, **options)


def passed(path, out, **options):
    result = export(path, out, **options)
    assert result.verdict == "passed", result.reason
    return result


@pytest.fixture
def pad_pool(tmp_path):
    return save(tmp_path / "m.onnx", PAD_POOL, 11, pads=np.array([0, 0, 1, 1] * 2))


def test_our_rewrite_keeps_the_toolkit_from_its_broken_rule(pad_pool, out):
    result = passed(pad_pool, out, toolkit_option=["optimization_level=2", "custom_string=from the test"])
    assert operators(out / "model.onnx") == ["AveragePool"]
    assert "disabled_rules" not in result.target.model_extra
    assert result.target.toolkit_options == {"optimization_level": 2, "custom_string": "from the test"}
    assert b"from the test" in (out / "model.rknn").read_bytes()


def test_a_rule_that_raises_is_left_out_and_recorded(pad_pool, out, monkeypatch):
    monkeypatch.setattr(target, "QUIRKS", ())
    result = passed(pad_pool, out)
    assert result.target.disabled_rules == ["fuse_pad_into_avgpool"]
    assert "fuse_pad_into_avgpool" in result.steps[-1].change
    assert "compiler_errors" not in result.target.model_extra


def test_uint8_pixels_a_scalar_and_an_lstm_as_torch_writes_it(tmp_path, out):
    text = """g (uint8[1,8,6,3] x, float gain, int64 rate, float[5,1,4] steps) => (float[1,4,8,6] y, float[1,1,3] h) {
        t = Transpose<perm=[0,3,1,2]>(x)  c = Cast<to=1>(t)  a = Conv(c, w)  b = Mul(a, gain)
        nothing = Mul(rate, zero)  n = Cast<to=1>(nothing)  y = Add(b, n)
        "", h = LSTM<hidden_size=3, layout=0>(steps, u, r) }"""
    constants = {"w": weights(4, 3, 1, 1, scale=0.01), "u": weights(1, 12, 4), "r": weights(1, 12, 3)}
    path = save(tmp_path / "m.onnx", text, zero=np.int64(0), **constants)
    result = passed(path, out, channel_order="rgb")
    fed = [(port.name, port.dtype, port.shape) for port in result.inputs]
    assert fed == [("x", "uint8", [1, 8, 6, 3]), ("gain", "float32", [1]), ("steps", "float32", [5, 1, 4])]
    assert any("does not take the input rate" in warning for warning in result.warnings)
    assert onnxport.verify(path, out).verdict == "passed"
    pixels = np.full((1, 8, 6, 3), 200, np.uint8)
    with onnxport.load(out) as bundle:
        found = bundle.run({"x": pixels, "gain": np.float32(0.5), "steps": weights(5, 1, 4)}).outputs["y"]
    assert np.allclose(found[0, :, 0, 0], 100 * constants["w"].sum((1, 2, 3)), atol=1e-4)


def test_the_node_that_fails_is_named_with_a_cut_that_works(tmp_path, out, caplog):
    text = """g (float[1,3,8,8] x) => (uint8[1,3,8,8] y, float[1,3,8,8] z) {
        r = Relu(x)  s = Sigmoid(r)  a = Mul(s, k)  y = Cast<to=2>(a)  z = Tanh(r) }"""
    path = save(tmp_path / "m.onnx", text, k=np.float32(200))
    np.save(tmp_path / "x.npy", weights(40, 3, 8, 8))
    with caplog.at_level("INFO", "onnxport"):
        result = export(path, out, samples=tmp_path / "x.npy")
    assert result.reason.startswith("The build fails at Cast 'y'.")
    assert sum(message.startswith("Running the source") for message in caplog.messages) == 2
    cut = shlex.split(result.reason.rpartition(": ")[2])[1::2]
    assert cut == ["a", "z"]
    passed(path, out, outputs=cut)


@pytest.mark.parametrize(("form", "chip"), [("QOperator", "rk3588"), pytest.param("QDQ", "rv1106", marks=sweep)])
def test_a_quantised_source_keeps_its_scales(tmp_path, out, form, chip):
    np.save(tmp_path / "x.npy", weights(24, 3, 16, 16))
    path, asked = quantized_model(tmp_path, form), {"precision": "int8"} if chip == "rv1106" else {}
    result = passed(path, out, chip=chip, samples=tmp_path / "x.npy", task="embedding", **asked)
    assert (result.target.precision, result.target.source_scales) == ("int8", True)
    assert not list(out.glob("*.npz"))
    with onnxport.load(out) as bundle:
        bundle.run(weights(1, 3, 16, 16))
        assert "simulator" in bundle.runtime
    printed = json.loads(cli("run", out, tmp_path / "x.npy", "--json").stdout)
    assert (printed["file"], "differ slightly from the simulator" in printed["warnings"][-1]) == ("model.onnx", True)


def test_a_dynamically_quantised_source_is_told_to_dequantize(tmp_path, out):
    result = export(quantized_model(tmp_path, "dynamic"), out)
    assert re.search(r"DynamicQuantizeLinear 'x_QuantizeLinear'.*Add --dequantize", result.reason)
    with pytest.raises(OnnxportError, match="Add --dequantize"):
        export(quantized_model(tmp_path, "QDQ"), out, precision="fp16")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("optimisation_level=2", "Did you mean optimization_level"),
        ("mean_values=[[0,0,0]]", "Use --mean"),
        ("op_target={'a': ", "cannot be read"),
    ],
)
def test_a_wrong_toolkit_option_is_bad_input(out, option, message):
    with pytest.raises(OnnxportError, match=message):
        export(EXAMPLE, out, toolkit_option=option)


def test_silero_runs_the_branch_that_fits(data, out):
    sizes = {"input": [1, 576], "state": [2, 1, 128]}
    result = passed(data / "models/silero_vad.onnx", out, shape=sizes)
    assert [port.name for port in result.inputs] == ["input", "state"]


@sweep
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("fastestdet", "mnist", "nanodet_m_320", "ultraface_rfb_320", "yolov5n")),
        ("yolov8n", {"task": "detection"}),
        ("yolov8n_dynamic_int8", {"dequantize": True, "task": "detection"}),
        ("yolox_nano", {"task": "detection"}),
        ("yunet_n_dynamic", {"shape": "320x320"}),
    ],
)
def test_a_trained_model_builds(data, out, name, options):
    photos = sorted(data.glob("coco/images/*.jpg"))[:16] if "task" in options else []
    result = passed(data / f"models/{name}.onnx", out, samples=photos, **options)
    assert any("stores the most for Concat" in warning for warning in result.warnings) == name.startswith("ultraface")


MAKE_YOLO = """
import sys, torch
from onnxport.sources.torchvision_ops import prepare_torchvision
prepare_torchvision()
from ultralytics import YOLO
torch.manual_seed(0)
yolo = YOLO(f"{sys.argv[1]}.yaml")
for layer in yolo.model.modules():
    if isinstance(layer, torch.nn.BatchNorm2d):  # As they are made, no signal reaches the head.
        layer.momentum = 1.0
        layer.weight.data.fill_(0.3)
yolo.model.train()(torch.rand(4, 3, 320, 320))
yolo.export(format="onnx", imgsz=320, simplify=False)
"""


@sweep
@pytest.mark.parametrize("name", ["yolo11n", "yolo26n"])
def test_the_newer_yolos_build(name, tmp_path, out):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, "ultralytics==8.4.190"]
    subprocess.run(install, check=True)
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", MAKE_YOLO, name], cwd=tmp_path, env=environment(**offline), check=True)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((3, 3, 320, 320), np.float32))
    assert passed(tmp_path / f"{name}.onnx", out, samples=tmp_path / "x.npy").target.disabled_rules


@sweep
@pytest.mark.timeout(900)
def test_the_older_toolkit_is_installed_on_request(tmp_path, out):
    own = {"XDG_CACHE_HOME": tmp_path, "ONNXPORT_RKNN_PYTHON": ""}
    assert cli("setup", "rknn", "--version", "2.3.2", **own).returncode == 0
    done = cli("export", EXAMPLE, "--to=rknn", "--chip=rk3588", "-o", out, "--json", **own)
    manifest = json.loads(done.stdout)
    assert (manifest["verdict"], manifest["versions"]["rknn-toolkit2"]) == ("passed", "2.3.2")
    assert manifest["cost"]["cycles"] > 0


@sweep
def test_yolov8s_head_overflows_a_register_and_the_message_says_how_to_cut_it_off(data, out):
    result = export(data / "models/yolov8n.onnx", out, verify=False)
    assert result.verdict == "inconclusive"
    assert all(words in result.reason for words in ("REGTASK", "/model.22/", "--task detection"))
