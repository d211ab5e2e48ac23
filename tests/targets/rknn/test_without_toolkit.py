"""Everything that goes wrong before the toolkit works, and the ways of dying that it cannot show on demand."""

import os
import sys

import pytest

import onnxport
from onnxport import OnnxportError
from onnxport.targets.rknn import environment
from support import EXAMPLE, cli, save


@pytest.fixture
def fake_toolkit(tmp_path, monkeypatch):
    def install(build):
        (tmp_path / "rknn").mkdir()
        lines = ["import os, sys, time", "class RKNN:", " def __init__(self, verbose): print('hello from the toolkit')"]
        lines += [" def config(self, **options): return 0", " def load_onnx(self, path): return 0"]
        (tmp_path / "rknn/api.py").write_text("\n".join([*lines, f" def build(self, **options): {build}"]))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    monkeypatch.setenv("ONNXPORT_RKNN_PYTHON", sys.executable)
    return install


@pytest.mark.parametrize(
    ("build", "message"),
    [
        ("os.kill(os.getpid(), 9)", "killed by signal 9"),
        ("os._exit(7)", "exited with 7"),
        ("sys.exit(0)", "stopped without a reason"),
        ("time.sleep(600)", "did not answer within 8 s"),
    ],
)
def test_a_worker_that_dies_gives_a_message_and_its_log(out, fake_toolkit, monkeypatch, build, message):
    fake_toolkit(build)
    if "sleep" in build:
        monkeypatch.setenv("ONNXPORT_WORKER_TIMEOUT", "8")
    result = onnxport.export(EXAMPLE, to="rknn", chip="rk3588", out=out)
    assert result.verdict == "failed"
    assert message in result.reason
    assert "hello from the toolkit" in (result.path / "rknn.log").read_text()


def test_an_environment_without_the_toolkit_is_bad_input(out, fake_toolkit):
    with pytest.raises(OnnxportError, match=r"does not start.*No module named 'rknn'"):
        onnxport.export(EXAMPLE, to="rknn", chip="rk3588", out=out)


def test_a_missing_toolkit_names_the_setup_command(tmp_path, out):
    done = cli(
        "export", EXAMPLE, "--to=rknn", "--chip=rk3588", "-o", out, XDG_CACHE_HOME=tmp_path, ONNXPORT_RKNN_PYTHON=""
    )
    assert done.returncode == 2
    assert "onnxport setup rknn" in done.stderr


def test_setup_follows_pips_settings_and_leaves_nothing_when_it_fails(tmp_path):
    offline = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path, "PIP_CONFIG_FILE": "/dev/null"}
    done = cli("setup", "rknn", XDG_CACHE_HOME=tmp_path, **offline)
    assert done.returncode == 2
    assert "licence is Rockchip's" in done.stderr
    assert "No matching distribution" in done.stderr
    assert not list(tmp_path.glob("onnxport/rknn-*"))


@pytest.mark.parametrize(
    ("chip", "message"), [(None, "needs --chip"), ("rk3589", "mean rk3588"), ("RV1106", "no fp16")]
)
def test_the_chip_is_checked_first(out, chip, message):
    with pytest.raises(OnnxportError, match=message):
        onnxport.export(EXAMPLE, to="rknn", chip=chip, out=out)


@pytest.mark.parametrize(
    ("chip", "options", "message"),
    [
        ("rk2118", {"precision": "int8"}, "has no int8"),
        ("rk2118", {"recipe": "int16"}, "has no int16"),
        ("rv1106b", {"recipe": "int16"}, "has no int16"),
        ("rv1106", {"recipe": "hybrid-proposal"}, "has no fp16"),
        ("rv1106", {"recipe": "int8-keep-2"}, "has no fp16"),
        ("rk2118", {"recipe": "int8-toolkit"}, "has no int8"),
        ("rv1106", {"recipe": "fp16"}, "has no fp16"),
        ("rk3566,rk3588", {}, "an export is for one chip"),
    ],
)
def test_a_format_that_the_chip_lacks_is_refused_before_any_build(out, fake_toolkit, chip, options, message):
    with pytest.raises(OnnxportError, match=message):
        onnxport.export(EXAMPLE, to="rknn", chip=chip, out=out, **options)


def test_a_build_that_slices_a_kernel_without_end_names_that_node(out, fake_toolkit, monkeypatch):
    fake_toolkit("print(\"D seperate_large_kernel_conv: remove node = ['stft'], add\"); time.sleep(600)")
    monkeypatch.setenv("ONNXPORT_WORKER_TIMEOUT", "3")
    reason = onnxport.export(EXAMPLE, to="rknn", chip="rk3588", out=out).reason
    assert "Conv 'stft'" in reason
    assert "--toolkit-option disable_rules=seperate_large_kernel_conv" in reason


def test_the_toolkit_that_was_set_up_last_is_used_unless_a_bundle_needs_the_other(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("ONNXPORT_RKNN_PYTHON", raising=False)
    for age, version in enumerate(environment.VERSIONS, 1):
        (tmp_path / f"onnxport/rknn-{version}/bin/python").mkdir(parents=True)
        (tmp_path / f"onnxport/rknn-{version}/ready").touch()
        os.utime(tmp_path / f"onnxport/rknn-{version}/ready", (1000 - age, 1000 - age))
    newer = environment.toolkit_python()
    assert environment.install("2.3.2") == environment.toolkit_python() != newer
    assert environment.toolkit_python("2.5.0") == newer
    assert "2.5.0, 2.3.2" in cli("setup", "rknn", "--version", "1.6").stderr


def test_a_dynamic_dimension_other_than_the_batch_asks_for_shape(tmp_path, out, fake_toolkit):
    path = save(tmp_path / "m.onnx", "g (float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }")
    with pytest.raises(OnnxportError, match="--shape x=1x3x224x224"):
        onnxport.export(path, to="rknn", chip="rk3588", out=out)
