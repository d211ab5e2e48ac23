"""The commands and the Python in the README and the manual, with small stand-ins for the reader's own files."""

import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from face_photos import photo_of, write_photos
from PIL import Image

from boards import ONNXRUNTIME, script
from detectors import square_detector, write_squares
from onnxport.cli import onnxport as command_line
from onnxport.sources.nemo import framework
from rendered_text import page_of
from scripts import int8_chart
from streams import loudness_detector, recording
from support import ROOT
from tests.targets.rknn.stand_in.board import HERE as RKNN_STAND_IN
from text_models import trained

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These export large published models, or repeat a vendor's builds that other pages make too.
LONG_PAGES = ["guide-faces.md", "guide-speech.md", "targets.md"]
BOARD = "ssh://root@board"
FACTORY = "import torch\ndef build(): return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU())\n"
SEGMENTER = """model = dict(type="EncoderDecoder", test_cfg=dict(mode="whole"),
    data_preprocessor=dict(type="SegDataPreProcessor", mean=[124, 116, 104], std=[58, 57, 57], size=(64, 64)),
    backbone=dict(type="ResNet", depth=18, stem_channels=8, base_channels=8),
    decode_head=dict(type="FCNHead", in_channels=16, in_index=1, channels=8, num_classes=3))
test_pipeline = [dict(type="LoadImageFromFile"), dict(type="Resize", scale=(64, 64), keep_ratio=False)]
"""


def blocks(page):
    """A `console` block downloads something or needs a device, and a `c` block is a fragment. Neither runs."""
    return re.findall(r"```(sh|python|toml|cpp|cmake)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def save_segmenter(path):
    """As training saves one: the weights, and the config as text."""
    import torch
    from mmengine import Config

    from onnxport.sources.mmseg.library import mmseg_imported

    config = Config.fromstring(SEGMENTER, ".py")
    with mmseg_imported():
        from mmseg.registry import MODELS

        torch.manual_seed(0)
        weights = MODELS.build(config.model).state_dict()
    torch.save({"state_dict": weights, "meta": {"cfg": SEGMENTER}}, path)


def lay_out_rockchip(folder, request):
    square_detector(folder / "yolox_nano.onnx")
    write_squares(folder / "squares", 32)
    for part, ours, theirs in (("images", "0.png", "000000000036.jpg"), ("labels", "0.txt", "000000000036.txt")):
        split = shutil.copytree(folder / "squares" / part, folder / "coco128" / part / "train2017")
        (split / ours).rename(split / theirs)
    (folder / "onnxruntime-linux-x64-1.24.2").symlink_to(ONNXRUNTIME)
    runtime = folder / "rknn-toolkit2/rknpu2/runtime/Linux/librknn_api"
    shutil.copytree(RKNN_STAND_IN, runtime / "include")
    (runtime / "aarch64").mkdir()
    run("cc", "-shared", "-fPIC", RKNN_STAND_IN / "rknn_api.c", "-o", runtime / "aarch64/librknnrt.so")
    # This machine's compilers stand for the cross-compilers, without optimisation for speed.
    script(folder / "bin/aarch64-linux-gnu-gcc", 'exec cc "$@" -O0')
    script(folder / "bin/aarch64-linux-gnu-g++", 'exec c++ "$@" -O0')


def lay_out_faces(folder, request):
    data = request.getfixturevalue("data")
    shutil.copy(data / "models/yunet_n_dynamic.onnx", folder / "yunet.onnx")
    shutil.copy(data / "models/mobilefacenet.onnx", folder)
    write_photos(sorted(data.glob("faces/person0*/[0-2].png")), folder / "photos")
    write_photos(sorted(data.glob("faces/person0[01]/9.png")), folder / "people")
    photo_of([data / "faces/person01/7.png"], 0).save(folder / "ada.jpg")
    photo_of([data / "faces/person01/8.png"], 1).save(folder / "visitors.jpg")
    (folder / "onnxruntime-linux-x64-1.24.2").symlink_to(ONNXRUNTIME)
    for kind in ("det", "rec"):
        shutil.copy(trained(kind), folder)
    (folder / "pages").mkdir()
    for seed in range(2):
        Image.fromarray(page_of(np.random.default_rng(seed), 320, 640)[0]).save(folder / f"pages/{seed}.png")


def lay_out_kneron(folder, request):
    save_segmenter(folder / "stdc.pth")
    shutil.copytree(request.getfixturevalue("faces"), folder / "photos")


def lay_out_board(folder, request):
    request.getfixturevalue("board").add_library(ONNXRUNTIME / "lib")


def lay_out_sources(folder, request):
    import torch

    (folder / "net.py").write_text(FACTORY)
    module = runpy.run_path(folder / "net.py")["build"]().eval()
    torch.save(module.state_dict(), folder / "last.pth")
    torch.export.save(torch.export.export(module, (torch.zeros(1, 3, 16, 16),)), folder / "model.pt2")


def lay_out_tasks(folder, request):
    loudness_detector(folder / "denoiser.onnx")
    recording(folder / "noisy/a.wav")
    recording(folder / "street.wav")


def lay_out_data(folder, request):
    for number, face in enumerate(sorted(request.getfixturevalue("faces").iterdir())):
        (folder / f"people/{number}").mkdir(parents=True)
        shutil.copy(face, folder / f"people/{number}")
        Image.open(face).rotate(1).save(folder / f"people/{number}/turned{number}.png")
    square_detector(folder / "best.onnx")
    write_squares(folder / "set", 24)
    for split, seeds in (("train", range(8)), ("val", range(8, 24))):
        (folder / f"{split}.txt").write_text("".join(f"./set/images/{seed}.png\n" for seed in seeds))
    (folder / "data.yaml").write_text("train: train.txt\nval: val.txt\nnames: [red, green, blue]\n")


def lay_out_quantization(folder, request):
    shutil.copytree(request.getfixturevalue("photos"), folder / "faces")


STAND_INS = {
    "guide-rockchip.md": lay_out_rockchip,
    "guide-faces.md": lay_out_faces,
    "guide-kneron.md": lay_out_kneron,
    "guide-board.md": lay_out_board,
    "sources.md": lay_out_sources,
    "tasks.md": lay_out_tasks,
    "data.md": lay_out_data,
    "quantization.md": lay_out_quantization,
    "targets.md": lay_out_quantization,
}
PRINTS = {
    "guide-rockchip.md": ["class 0, 0.9"],
    "guide-faces.md": ["  Ada (1.00)"],
    "guide-lidar.md": ["The self-test passed."],
    "guide-speech.md": ["The camera on the roof can count the cars in the street."],
}


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)


def run_line(line, monkeypatch):
    program, *arguments = shlex.split(os.path.expandvars(line), comments=True)
    if program == "onnxport":
        with pytest.raises(SystemExit) as end:
            command_line(arguments)
        assert end.value.code == 0, line
    elif program == "export":
        monkeypatch.setenv(*arguments[0].split("="))
    elif program == "python":
        run(sys.executable, *arguments)
    elif program == "pip":  # test_installs.py installs each extra.
        for extra in re.findall(r"\[(\w+)\]", line):
            assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
    elif program == "make" and "-C" not in arguments:
        assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
    elif line not in ("python3 -m venv .venv", ". .venv/bin/activate"):
        run(program, *arguments)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=pytest.mark.sweep if page.name in LONG_PAGES else ()) for page in PAGES if blocks(page)],
    ids=lambda page: page.name,
)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, faces, monkeypatch, request, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name in ("street.jpg", "face.jpg"):
        shutil.copy(faces / "mirrored.jpg", tmp_path / name)
    if page.name in STAND_INS:
        STAND_INS[page.name](tmp_path, request)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PWD", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("CFLAGS", "-O0")
    monkeypatch.setattr(signal, "signal", lambda *handler: None)
    monkeypatch.setattr(framework, "installed_version", lambda: None)  # NeMo has tests of its own, and starts slowly.
    for language, code in blocks(page):
        if language == "python":
            exec(code, {})
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                address = request.getfixturevalue("board").ssh if BOARD in line else BOARD
                run_line(line.replace(BOARD, address), monkeypatch)
        else:  # A file to save. Its first line is a comment with its name.
            (tmp_path / code.split()[1]).write_text(code)
    printed = capsys.readouterr().out
    for text in PRINTS.get(page.name, []):
        assert text in printed


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


def test_every_page_has_a_link_to_it():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_the_pages_that_the_code_names_exist():
    files = [file for folder in ("src", "scripts", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_chart_shows_the_benchmarks_figures():
    assert int8_chart.chart() == int8_chart.CHART.read_text(encoding="utf-8"), "Run scripts/int8_chart.py"
