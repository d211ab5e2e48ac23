"""What a newcomer reads first: the summary, the command that `inspect` gives, and install hints."""

import shlex
import shutil
import sys

import pytest
from click.testing import CliRunner

import onnxport
from detectors import square_detector
from examples.make_lidar import random_detector, save_checkpoint
from onnxport.cli import onnxport as command_line
from onnxport.core import messages
from onnxport.report.wording import samples_text, verdict_meaning
from support import EXAMPLE, ROOT, cli

DIGITS = ["export", ROOT / "examples/digits.nemo", "--to", "sherpa-onnx", "--samples", ROOT / "examples/digits.flac"]


def test_the_summary_leads_with_the_verdict_and_its_next_step_runs(tmp_path, faces):
    export = ["export", EXAMPLE, "--to", "onnx", "--mean", "127.5", "--std", "128", "--samples", faces, "-o", "my out"]
    short = cli(*export, cwd=tmp_path).stdout
    titles = [line.split()[0] for line in short.partition("\n\n")[0].splitlines()]
    assert titles == ["passed:", "Ran", "Against", "Result", "Files", "Report", "Private", "Next"]
    assert "Result    embedding similarity" in short
    assert cli(*shlex.split(short.partition("Next")[2].splitlines()[0])[1:], cwd=tmp_path).returncode == 0
    long = cli(*export, "--verbose", cwd=tmp_path).stdout
    assert long.startswith(short)
    assert ("optimiser on" in short, "optimiser on" in long) == (False, True)


def test_a_check_that_decides_nothing_does_not_say_failed(out):
    result = onnxport.export(EXAMPLE, to="onnx", out=out)
    manifest = out / "onnxport.json"
    result.checks[1].verdict = "failed"
    manifest.write_text(result.model_dump_json(exclude={"path"}))
    text = cli("inspect", out).stdout
    assert "for information: model.onnx" in text
    assert "failed" not in text


def test_a_threshold_against_the_fp32_build_says_so(out):
    result = onnxport.export(
        DIGITS[1], to="sherpa-onnx", out=out, samples=DIGITS[-1], precision="int8", min_agreement=0.7
    )
    assert all(words in verdict_meaning(result) for words in ("agree with the fp32 build", "word agreement"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("my face.onnx", "--to onnx --cut-l2-norm"),
        ("detector.onnx", "--to onnx --task detection"),
        ("digits.nemo", "--to sherpa-onnx"),
        ("pillars.pth", "--to onnx --task detection --config TRAINING_CONFIG"),
    ],
)
def test_inspect_ends_with_a_command_that_exports_the_file(tmp_path, monkeypatch, name, options):
    monkeypatch.chdir(tmp_path)
    config = ROOT / "examples/pointpillars.yaml"
    makers = {
        "my face.onnx": lambda path: path.symlink_to(EXAMPLE),
        "detector.onnx": square_detector,
        "digits.nemo": lambda path: path.symlink_to(DIGITS[1]),
        "pillars.pth": lambda path: save_checkpoint(path, random_detector(config)),
    }
    makers[name](tmp_path / name)
    last = CliRunner().invoke(command_line, ["inspect", name]).stdout.splitlines()[-1].strip()
    assert options in last
    assert last == onnxport.inspect(name)["command"]
    words = [str(config) if word == "TRAINING_CONFIG" else word for word in shlex.split(last)[1:]]
    assert CliRunner().invoke(command_line, [*words, "--no-verify"]).exit_code == 0


def test_an_install_hint_names_this_python_and_the_extras_own_packages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "my env/bin/python"))
    words = shlex.split(messages.install_extra("nemo"))
    assert words[:4] == ["./my env/bin/python", "-m", "pip", "install"]
    assert [word.partition(">")[0] for word in words[4:]] == ["nemo-toolkit[asr]", "torch"]
    monkeypatch.setattr(messages, "find_spec", lambda name: None)
    assert messages.install_packages("spconv") == "uv pip install --python './my env/bin/python' spconv"


def test_a_file_whose_name_starts_like_a_generated_input_is_a_sample(faces, tmp_path, out):
    for name in ("generated_cat.png", "steered.png", "generated scene.png"):
        shutil.copyfile(faces / "astronaut.png", tmp_path / name)
    result = onnxport.export(EXAMPLE, to="onnx", out=out, mean=128, std=128, samples=list(tmp_path.glob("*.png")))
    assert samples_text(result.checks[0]).startswith("3 samples")
