"""A new task, a new target and a program of two models are each one module and one entry in a list."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import onnxport
from onnxport.cli import onnxport as command_line
from onnxport.options.parts import declared_options
from onnxport.routes import all_targets, sources
from onnxport.sources import SOURCES
from onnxport.targets import TARGETS
from onnxport.tasks import TASKS
from programs import make, new_program, python_results, run_c, run_python, with_onnxruntime
from support import save
from tests.toys import halves, meter

GREYS = {"dark": (10, 60, 110), "bright": (140, 200, 250)}


@pytest.fixture(autouse=True)
def _with_toys(monkeypatch):
    monkeypatch.setitem(TASKS, "brightness", "tests.toys.brightness")
    monkeypatch.setitem(TARGETS, "halves", "tests.toys.halves")
    SOURCES.append("tests.toys.meter")
    yield
    SOURCES.pop()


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
    assert "It is bright." in run_python(new_program(out, "python"), "main.py", out, pictures / "bright/200.png").stdout
    with onnxport.load(out) as bundle:
        result = bundle.run(pictures / "dark/10.png")
    assert (result.light, result.boxes) == ("dark", None)


def test_an_option_of_the_toy_target_is_a_flag_a_keyword_and_refused_elsewhere(model, out):
    assert "--halve-at NAME" in command("export", "--help")
    command("export", model, "--to", "halves", "--halve-at", "m", "-o", out)
    assert [port["name"] for port in onnxport.inspect(out)["outputs"]] == ["m"]
    assert onnxport.export(model, to="halves", out=out, halve_at="m").options == {"halve_at": "m"}
    with pytest.raises(onnxport.OnnxportError, match="--halve-at does not apply"):
        onnxport.export(model, to="onnx", out=out, halve_at="m")
    with pytest.raises(onnxport.OnnxportError, match="--opset does not apply"):
        onnxport.export(model, to="halves", out=out, opset=17)


def test_an_option_of_the_toy_task_implies_the_task_and_adds_a_step(model, pictures, out):
    command("export", model, "--to", "onnx", "--mean", 128, "--std", 64, "--bright-above", 0.5, "-o", out)
    with onnxport.load(out) as bundle:
        assert [bundle.run(pictures / f"bright/{grey}.png").light for grey in (140, 200)] == ["dark", "bright"]
    with pytest.raises(onnxport.OnnxportError, match="--bright-above does not apply"):
        onnxport.export(model, to="onnx", out=out, task="tensors", bright_above=0.5)


def test_a_pack_holds_every_file_that_the_target_wrote_for_the_device(model, out, tmp_path):
    assert "wire.txt" in command("export", model, "--to", "halves", "-o", out)
    command("pack", out, "-o", tmp_path / "pack")
    packed = {path.name for path in (tmp_path / "pack").iterdir()}
    assert packed == {"first.onnx", "second.onnx", "wire.txt", "onnxport.json"}


def test_each_part_takes_the_options_that_the_command_line_finds_for_it():
    parts = [*zip(SOURCES, sources(), strict=True), *zip(TARGETS.values(), all_targets(), strict=True)]
    for module, part in parts:
        if module != "tests.toys.meter":  # It has no options of its own.
            assert part.options is declared_options(module)


def test_a_fault_in_the_second_stage_fails(model, out):
    onnxport.export(model, to="halves", out=out)
    save(out / "second.onnx", "g (float[1,3,4,4] middle) => (float[1,1] y) { m = ReduceMax(middle)  y = Flatten(m) }")
    assert onnxport.verify(model, out).verdict == "failed"


def test_a_target_without_code_is_given_no_other_runtimes(model, out, monkeypatch):
    monkeypatch.setattr(halves.TARGET, "code", {})
    onnxport.export(model, to="halves", out=out)
    assert "<pre" not in (out / "report.html").read_text()


class TestAProgramWithALoopAndState:
    ROWS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)

    @pytest.fixture
    def source(self, tmp_path):
        (tmp_path / "meter.txt").write_text("meter 0.5")
        return tmp_path / "meter.txt"

    @pytest.fixture
    def bundle(self, source, out):
        assert command("export", source, "--to", "onnx", "--save-samples", "-o", out).startswith("passed")
        return out

    def test_its_bundle_runs_verifies_and_packs(self, bundle, tmp_path):
        assert onnxport.inspect(bundle)["stages"] == ["model.onnx", "model.level.onnx"]
        assert "A bug in onnxport" not in (bundle / "report.html").read_text()
        assert onnxport.verify(bundle).verdict == "passed"
        command("pack", bundle, "-o", tmp_path / "pack")
        with onnxport.load(tmp_path / "pack") as loaded:
            for rows in (self.ROWS, -np.abs(self.ROWS), np.abs(self.ROWS)):
                outputs = loaded.run(rows).outputs
                for name, expected in meter.in_numpy(rows, 0.5).items():
                    np.testing.assert_allclose(outputs[name], expected, rtol=1e-5, strict=True)

    def test_a_fault_in_the_state_fails(self, bundle, source):
        assert onnxport.verify(source, bundle).verdict == "passed"
        source.write_text("meter 0.51")
        assert onnxport.verify(source, bundle).verdict == "failed"

    @pytest.mark.parametrize("language", ["python", "c"])
    def test_the_generated_program_gives_the_same(self, bundle, tmp_path, language):
        inputs = [self.ROWS, -np.abs(self.ROWS), np.abs(self.ROWS)]
        files = [tmp_path / f"{number}.npy" for number in range(len(inputs))]
        for file, rows in zip(files, inputs, strict=True):
            np.save(file, rows)
        folder, results = new_program(bundle, language), tmp_path / "results"
        if language == "c":
            make(folder, "selftest", "run", with_onnxruntime())
            run_c(folder, bundle, *files, "-o", results)
        else:
            run_python(folder, "selftest.py")
            run_python(folder, "main.py", bundle, *files, "-o", results)
        for number, rows in enumerate(inputs):
            for position, expected in enumerate(meter.in_numpy(rows, 0.5).values()):
                found = np.load(results / f"input{number}.result{position}.npy")
                np.testing.assert_allclose(found, expected, rtol=1e-5, strict=True)
