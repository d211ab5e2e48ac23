"""A wheel and a git URL, each into a clean environment outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import onnxport
from examples.make_lidar import random_backbone, save_checkpoint
from support import EXAMPLE, ROOT
from videos import numbered, write_video

pytestmark = [pytest.mark.sweep, pytest.mark.timeout(1800)]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = [each.rpartition(" ")[2] for each in PROJECT["classifiers"] if ":: 3." in each]
FACTORY = "import torch\ndef make(): return torch.nn.Linear(4, 3), (torch.ones(1, 4),)\n"
SPEECH = [ROOT / "examples/digits.nemo", "--to", "sherpa-onnx", "--samples", ROOT / "examples/digits.flac"]
SEGMENTER = """model = dict(type="EncoderDecoder", test_cfg=dict(mode="whole"),
    backbone=dict(type="ResNet", depth=18, stem_channels=8, base_channels=8),
    decode_head=dict(type="FCNHead", in_channels=64, in_index=3, channels=8, num_classes=3))
"""
PCD = "VERSION 0.7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
PCD += "WIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA ascii\n"
PLY = "ply\nformat ascii 1.0\nelement vertex 2\n"
PLY += "".join(f"property float {name}\n" for name in "xyzi") + "end_header\n"
EXPORTS = {
    "": ([EXAMPLE, "--to", "onnx", "--cut-l2-norm"], "passed"),
    "clouds": (
        ["lidar.pth", "--to", "onnx", "--preset", "kitti", "--samples", "a.pcd", "--samples", "b.ply"],
        "passed",
    ),
    "video": ([EXAMPLE, "--to", "onnx", "--samples", "clip.mp4"], "passed"),
    "litert": ([EXAMPLE, "--to", "litert"], "passed"),
    "sherpa": (SPEECH, "passed"),
    "torch": (["factory.py:make", "--to", "kneron", "--chip", "kl730"], "passed"),
    "mmseg": (["segmenter.py", "--random-weights", "--shape", "64x64", "--to", "onnx"], "passed"),
    "nemo": ([*SPEECH, "--verify-with", "nemo"], "passed"),
}


def run(*command, cwd=None):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=clean, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def python_of(version):
    python = ROOT / ".venv/pythons" / version / "bin/python"
    assert python.exists(), f"Python {version} is missing. Run: make .venv/pythons/{version}"
    return python


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    git = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older pips want a host in a named URL.
    return {"wheel": next(folder.glob("*.whl")).as_uri(), "git": git}


def install_and_export(folder, place, extra="", python=sys.executable, pins=(), instead_of_the_extra=()):
    programs = folder / "env" / "bin"
    run(python, "-m", "venv", folder / "env")
    (folder / "pins.txt").write_text("\n".join(["torch==2.13.0", *pins]))
    requirement = f"onnxport[{extra}] @ {place}" if extra and not instead_of_the_extra else f"onnxport @ {place}"
    pip = [programs / "pip", "install", "--no-compile", "--constraint", folder / "pins.txt"]
    run(*pip, requirement, *instead_of_the_extra)
    (folder / "factory.py").write_text(FACTORY)
    (folder / "segmenter.py").write_text(SEGMENTER)
    (folder / "a.pcd").write_text(PCD + "5 1 -1 0.5\n5.1 1 -1 0.2\n")
    (folder / "b.ply").write_text(PLY + "9 -3 0 0.1\n9 -3.1 0 0.9\n")
    write_video(folder / "clip.mp4", numbered(50))
    save_checkpoint(folder / "lidar.pth", random_backbone(widths=(16,) * 5))
    arguments, verdict = EXPORTS[extra]
    result = json.loads(run(programs / "onnxport", "export", *arguments, "-o", "out", "--json", cwd=folder))
    assert result["verdict"] == verdict
    assert bool(list(folder.glob("env/lib/*/site-packages/torch"))) == (extra in ("torch", "mmseg", "nemo"))
    assert bool(list(folder.glob("env/lib/*/site-packages/trimesh"))) == (extra == "clouds")
    shutil.rmtree(folder / "env")


@pytest.mark.parametrize("extra", EXPORTS)
@pytest.mark.parametrize("place", ["wheel", "git"])
def test_each_extra(tmp_path, places, place, extra):
    install_and_export(tmp_path, places[place], extra)


def test_the_readme_opens_with_commands_that_run_as_written(tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    demo, tests = (ROOT / "README.md").read_text().split("```")[1].splitlines()[1:]
    assert tests.startswith("make test ")
    printed = run("bash", "-ec", demo, cwd=tmp_path / "clone")
    assert "\npassed: " in printed
    assert Path(re.findall(r"/\S+/report\.html", printed)[-1]).is_file()


def test_a_hint_installs_what_is_missing_without_an_index_that_has_onnxport(tmp_path, places):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    run("env/bin/pip", "install", "--no-compile", f"onnxport @ {places['wheel']}", cwd=tmp_path)

    def missing():
        routes = json.loads(run("env/bin/onnxport", "doctor", "--json", cwd=tmp_path))["routes"]
        return next(each["missing"] for each in routes if each["source"] == "nemo")

    run("bash", "-ec", missing()[0]["command"], cwd=tmp_path)
    assert missing() == []


def test_a_text_bundle_needs_its_extra_only_to_read_text(tmp_path, places):
    from hub_models import sentence_encoder

    onnxport.export(sentence_encoder(tmp_path / "model"), to="onnx", out=tmp_path / "bundle", save_samples=True)
    (tmp_path / "lines.txt").write_text("The cat sat on the mat.")
    run(sys.executable, "-m", "venv", tmp_path / "env")
    run("env/bin/pip", "install", "--no-compile", f"onnxport @ {places['wheel']}", cwd=tmp_path)
    for command in ("inspect bundle", "verify bundle", "pack bundle -o pack"):
        run("env/bin/onnxport", *command.split(), cwd=tmp_path)

    inputs = json.loads(run("env/bin/onnxport", "doctor", "--json", cwd=tmp_path))["inputs"]
    assert [each["input"] for each in inputs if not each["ready"]] == [".pcd clouds", ".ply clouds", "text", "video"]
    (text,) = [each for each in inputs if each["input"] == "text"]
    run("bash", "-ec", text["missing"][0]["command"], cwd=tmp_path)
    for command in ("run bundle lines.txt", "code bundle --language python -o program"):
        run("env/bin/onnxport", *command.split(), cwd=tmp_path)


def test_the_original_mmsegmentation(tmp_path, places):
    packages = ["torch", "mmsegmentation==1.2.2", "mmcv-lite==2.1.0", "ftfy", "regex"]
    install_and_export(tmp_path, places["wheel"], "mmseg", instead_of_the_extra=packages)


def test_the_oldest_python_at_the_dependency_floors(tmp_path, places):
    floors = [each.partition(",")[0].replace(">=", "==") for each in PROJECT["dependencies"]]
    install_and_export(tmp_path, places["wheel"], python=python_of(PYTHONS[0]), pins=floors)


def test_the_newest_python(tmp_path, places):
    install_and_export(tmp_path, places["wheel"], python=python_of(PYTHONS[-1]))
