import json
import runpy
import shutil
import subprocess
import sys

import onnx
import pytest

from onnxport.cli import onnxport as command_line
from support import EXAMPLE, ROOT, cli, cli_in_new_python, environment, save, snapshot


def test_export_prints_a_summary_and_leaves_only_the_bundle(tmp_path):
    (tmp_path / "tmp").mkdir()
    flags = ["--to", "onnx", "--cut-l2-norm", "--mean", "127.5", "--std", "128", "--meta", "a=1", "-o", "out"]
    done = cli("export", EXAMPLE, *flags, cwd=tmp_path, TMPDIR=tmp_path / "tmp")
    assert done.returncode == 0, done.stderr
    for expected in ("passed", "model.onnx", "relative L2", "Subtract 127.5", "L2-normalise"):
        assert expected in done.stdout
    assert "Loading embedding.onnx" in done.stderr
    assert set(snapshot(tmp_path)) == {"out/model.onnx", "out/onnxport.json", "out/report.html"}


def test_each_command_starts_in_a_new_python(digit_classifier, tmp_path):
    """Most tests fork a Python that has its imports done, which would hide one that is missing or circular."""
    model, digits = digit_classifier.model, digit_classifier.folder
    (tmp_path / "onnxport.toml").write_text(f'[[export]]\nsource = "{model}"\nto = "onnx"\nout = "built"\n')
    commands = {
        "export": [model, "--to", "onnx", "--std", 255, "--classes", digit_classifier.classes, "-o", "out"],
        "verify": [model, "out"],
        "check": [model, "--to", "kneron", "--chip", "kl730"],
        "inspect": ["out"],
        "run": ["out", digit_classifier.files[0]],
        "eval": ["out", "--samples", digits, "--labels", digits],
        "code": ["out", "--language", "python", "-o", "program"],
        "pack": ["out", "-o", "pack"],
        "meta": [model],
        "build": [],
        "doctor": [],
    }
    assert commands.keys() == command_line.commands.keys() - {"setup"}  # It starts in the tests of RKNN.
    for command, arguments in commands.items():
        done = cli_in_new_python(command, *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr


def test_json_is_all_that_is_printed(out):
    done = cli("export", EXAMPLE, "--to", "onnx", "--no-verify", "-o", out, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == json.loads((out / "onnxport.json").read_text()) | {"path": str(out)}


@pytest.mark.parametrize(
    ("first", "second", "code", "verdict"),
    [("Abs(x)", "Abs(x)", 0, "passed"), ("Abs(x)", "Neg(x)", 1, "failed"), ("Sub(x,x)", "Sub(x,x)", 3, "inconclusive")],
)
def test_the_exit_code_follows_the_verdict(tmp_path, first, second, code, verdict):
    text = "g (float[4] x) => (float[4] y) {{ y = {} }}"
    done = cli("verify", save(tmp_path / "a", text.format(first)), save(tmp_path / "b", text.format(second)), "--json")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (code, verdict)


def test_bad_input_is_one_message_and_exit_2(tmp_path, out):
    done = cli("export", tmp_path / "gone.onnx", "--to", "onnx", "-o", out)
    assert (done.returncode, done.stdout) == (2, "")
    cause, next_step = done.stderr.splitlines()
    assert cause.startswith(f"error: {tmp_path / 'gone.onnx'} does not exist")
    assert next_step.startswith("  Check the path")


def test_inspect_describes_a_model():
    found = json.loads(cli("inspect", EXAMPLE, "--json").stdout)
    assert found["inputs"] == [{"name": "image", "shape": ["batch", 3, 32, 32], "dtype": "float32"}]
    assert found["trailing_l2_norm"] == [{"output": "embedding", "tensor": "features", "axis": 1, "scale": 1.0}]
    assert (found["operators"]["Conv"], found["size"]) == (3, EXAMPLE.stat().st_size)
    assert "image: float32 [batch, 3, 32, 32]" in cli("inspect", EXAMPLE).stdout


def test_meta_edits_only_the_metadata(tmp_path):
    path = shutil.copy(EXAMPLE, tmp_path / "m.onnx")
    path.chmod(0o640)
    assert cli("meta", path, "--set", "a=1", "--set", "b=\x1b[2J[red]").stdout == "a=1\nb=\\x1b[2J[red]\n"
    assert json.loads(cli("meta", path, "--set", "a=ü=2", "--unset", "b", "--json").stdout) == {"a": "ü=2"}
    assert [(entry.key, entry.value) for entry in onnx.load(path).metadata_props] == [("a", "ü=2")]
    assert cli("meta", path, "--unset", "typo").returncode == 2
    assert cli("meta", path, "--clear").returncode == 0
    assert snapshot(tmp_path) == {"m.onnx": EXAMPLE.read_bytes()}
    assert path.stat().st_mode & 0o777 == 0o640


def test_doctor_gives_the_command_that_adds_a_route(tmp_path):
    done = cli("doctor", "--json", XDG_CACHE_HOME=tmp_path, ONNXPORT_RKNN_PYTHON="")
    routes = {(route["source"], route["target"]): route for route in json.loads(done.stdout)["routes"]}
    assert routes["onnx", "onnx"]["ready"]
    assert not routes["onnx", "rknn"]["ready"]
    assert routes["onnx", "rknn"]["missing"][0]["command"] == "onnxport setup rknn"


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["export", "--help"], {"onnx", "numpy", "sympy", "torch"}),
        (["export", EXAMPLE, "--to", "onnx", "-o", "out"], {"torch", "onnxscript", "PIL.PdfImagePlugin"}),
    ],
)
def test_heavy_libraries_are_imported_on_use(tmp_path, arguments, absent):
    command = [sys.executable, "-X", "importtime", "-m", "onnxport", *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & absent


def test_the_example_is_what_its_script_makes():
    assert runpy.run_path(ROOT / "examples/make_embedding.py")["embedding_model"]() == onnx.load(EXAMPLE)
