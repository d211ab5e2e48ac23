"""A new task and a new target are each one module and one entry in a list."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import onnxport
from onnxport.cli import onnxport as command_line
from onnxport.targets import TARGETS
from onnxport.tasks import TASKS
from programs import python_results
from support import save

GREYS = {"dark": (10, 60, 110), "bright": (140, 200, 250)}


@pytest.fixture(autouse=True)
def _with_toys(monkeypatch):
    monkeypatch.setitem(TASKS, "brightness", "tests.toys.brightness")
    monkeypatch.setitem(TARGETS, "halves", "tests.toys.halves")


@pytest.fixture
def model(tmp_path):
    text = "g (float[1,3,4,4] x) => (float[1,1] y) { middle = Tanh(x)  m = ReduceMean(middle)  y = Flatten(m) }"
    return save(tmp_path / "light.onnx", text)


@pytest.fixture
def pictures(tmp_path):
    for word, greys in GREYS.items():
        (tmp_path / "pictures" / word).mkdir(parents=True)
        for grey in greys:
            Image.new("RGB", (9, 6), (grey,) * 3).save(tmp_path / "pictures" / word / f"{grey}.png")
    return tmp_path / "pictures"


def command(*arguments):
    done = CliRunner().invoke(command_line, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    return done.stdout


def test_the_toys_export_verify_run_and_report(model, pictures, out, tmp_path):
    options = ["--task", "brightness", "--mean", 128, "--std", 64, "--samples", pictures, "--labels", pictures]
    said = command("export", model, "--to", "halves", *options, "--save-samples", "-o", out, "--verbose")
    assert said.startswith("passed")
    assert "sign agreement 1" in said
    assert "Inputs of second.onnx" in said
    manifest = json.loads((out / "onnxport.json").read_text())
    assert (manifest["task"], manifest["stages"]) == ("brightness", ["first.onnx", "second.onnx"])
    assert [manifest["accuracy"][key] for key in ("metric", "source", "bundle", "samples")] == ["hits", 1, 1, 6]
    assert "halves" in onnxport.inspect(model)["targets"]

    assert onnxport.verify(out).verdict == "passed"
    assert onnxport.verify(model, out).checks[0].outputs[0].measure == "sign agreement"
    assert "It is dark." in command("run", out, pictures / "dark/60.png", "-o", tmp_path / "results")
    assert (tmp_path / "results/60.light.txt").read_text() == "It is dark."
    assert "share of hits 1.0000" in command("eval", out, "--samples", pictures, "--labels", pictures)

    page = (out.with_name(f"{out.name}.private") / "report.html").read_text()
    assert "A bug in onnxport" not in page
    for text in ("Bright or dark", "The wire between the halves.", "the share of hits is 1.0000"):
        assert text in page
    assert python_results(out, pictures / "bright/200.png")[0].item() == pytest.approx(
        np.tanh((200 - 128) / 64), rel=1e-5
    )


def test_a_fault_in_the_second_stage_fails(model, out):
    onnxport.export(model, to="halves", out=out)
    save(out / "second.onnx", "g (float[1,3,4,4] middle) => (float[1,1] y) { m = ReduceMax(middle)  y = Flatten(m) }")
    assert onnxport.verify(model, out).verdict == "failed"


def test_a_target_without_code_is_given_no_other_runtimes(model, out, monkeypatch):
    from dataclasses import replace

    from tests.toys import halves

    monkeypatch.setattr(halves, "TARGET", replace(halves.TARGET, code={}))
    onnxport.export(model, to="halves", out=out)
    assert "<pre" not in (out / "report.html").read_text()
