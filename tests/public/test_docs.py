"""The commands and the Python in the README and the guides, with small stand-ins for the reader's own files."""

import re
import runpy
import shlex
import shutil
import signal
import sys

import numpy as np
import pytest
import soundfile
from face_photos import photo_of, write_photos
from PIL import Image

from detectors import square_detector, write_squares
from examples.make_lidar import random_backbone, save_checkpoint
from extra_heads import pose_detector, write_labels
from onnxport.cli import onnxport as command_line
from onnxport.sources.nemo import framework
from streams import loudness_detector, recording, speech_with_pauses
from support import EXAMPLE, ROOT
from text_models import bar_detector, colour_reader, write_lines, write_pages

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FACTORY = "import torch\ndef build(): return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU())\n"
SEGMENTER = """model = dict(type="EncoderDecoder", test_cfg=dict(mode="whole"),
    data_preprocessor=dict(type="SegDataPreProcessor", mean=[124, 116, 104], std=[58, 57, 57], size=(64, 64)),
    backbone=dict(type="ResNet", depth=18, stem_channels=8, base_channels=8),
    decode_head=dict(type="FCNHead", in_channels=16, in_index=1, channels=8, num_classes=3))
test_pipeline = [dict(type="LoadImageFromFile"), dict(type="Resize", scale=(64, 64), keep_ratio=False)]
"""


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?) *```", page.read_text(encoding="utf-8"), re.DOTALL)


# These export published models, or repeat a vendor's builds that the guides make too.
LONG_PAGES = ["detection.md", "guide-faces.md", "mmseg.md", "ocr.md", "pose.md", "rknn.md", "streams.md", "whisper.md"]
PAGES_WITH_CODE = [
    pytest.param(page, marks=pytest.mark.sweep if page.name in LONG_PAGES else ()) for page in PAGES if blocks(page)
]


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


def lay_out_stand_ins(page, folder, faces, request):
    text = page.read_text(encoding="utf-8")
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("out"))
    shutil.copytree(request.getfixturevalue("photos") if page.name == "precision.md" else faces, folder / "faces")
    for number, face in enumerate(sorted(faces.iterdir())):
        (folder / f"people/{number}").mkdir(parents=True)
        shutil.copy(face, folder / f"people/{number}")
        Image.open(face).rotate(1).save(folder / f"people/{number}/turned{number}.png")
    copies = {
        "face.onnx": EXAMPLE,
        "parakeet.nemo": ROOT / "examples/digits.nemo",
        "street.jpg": faces / "mirrored.jpg",
        "face.jpg": faces / "mirrored.jpg",
    }
    if page.name == "guide-kneron.md":
        save_segmenter(folder / "stdc.pth")
        shutil.copytree(faces, folder / "photos")
    elif "stdc.pth" in text:
        segmenter = request.getfixturevalue("data") / "mmseg/pspnet_v0"
        copies |= dict.fromkeys(("stdc.pth", "last.pth"), segmenter.with_suffix(".pth"))
        copies["config.py"] = segmenter.with_suffix(".py")
    if "yunet.onnx" in text:
        data = request.getfixturevalue("data")
        copies |= {
            "yunet.onnx": data / "models/yunet_n_dynamic.onnx",
            "mobilefacenet.onnx": data / "models/mobilefacenet.onnx",
        }
        square_detector(folder / "detector.onnx")
        write_squares(folder, 32)
        (folder / "photos").mkdir()
        shutil.copy(data / "coco/images/000000001000.jpg", folder / "photos")
        Image.open(data / "coco/images/000000001000.jpg").rotate(8).save(folder / "photos/turned.png")
    if page.name == "guide-faces.md":
        (folder / "onnxport.toml").write_text(re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1])
        for name, pattern in (("photos", "person0*/[0-2].png"), ("people", "person0[01]/9.png")):
            shutil.rmtree(folder / name)
            write_photos(sorted((data / "faces").glob(pattern)), folder / name)
        photo_of([data / "faces/person01/8.png"], 0).save(folder / "visitors.jpg")
    if "guide" in page.name and "yolov8n.onnx" in text:
        square_detector(folder / "yolov8n.onnx")
        write_squares(folder, 32)
    if page.name == "ocr.md":
        bar_detector(folder / "det.onnx")
        colour_reader(folder / "rec.onnx")
        write_pages(folder / "pages", 2)
        write_lines(folder / "lines", 4)
    if page.name == "streams.md":
        copies["silero_vad.onnx"] = request.getfixturevalue("data") / "models/silero_vad.onnx"
        copies |= dict.fromkeys(("meeting.wav", "call.wav", "street.wav"), folder / "talk.wav")
        speech_with_pauses(folder / "talk.wav", request.getfixturevalue("data"), 2)
        loudness_detector(folder / "denoiser.onnx")
        recording(folder / "noisy/a.wav")
    if page.name == "pose.md":
        pose_detector(folder / "yolo11n-pose.onnx")
        write_labels("pose", write_squares(folder, 32)["labels"], 32)
    if "--samples data.yaml" in text:
        square_detector(folder / "best.onnx")
        write_squares(folder / "set", 24)
        for split, seeds in (("train", range(8)), ("val", range(8, 24))):
            (folder / f"{split}.txt").write_text("".join(f"./set/images/{seed}.png\n" for seed in seeds))
        (folder / "data.yaml").write_text("train: train.txt\nval: val.txt\nnames: [red, green, blue]\n")
    for name, source in copies.items():
        shutil.copy(source, folder / name)
    soundfile.write(folder / "speech.wav", *soundfile.read(ROOT / "examples/digits.flac"))
    save_checkpoint(folder / "centerpoint.pth", random_backbone("VoxelBackBone8x", 5, (4, 4, 4, 4, 4)))
    points = np.random.default_rng(0).random((2000, 5)) * (8, 8, 0.5, 1, 0.5)
    points.astype(np.float32).tofile(folder / "frame.bin")
    if "net.py" in text:
        import torch

        (folder / "net.py").write_text(FACTORY)
        module = runpy.run_path(folder / "net.py")["build"]().eval()
        torch.save(module.state_dict(), folder / "last.pth")
        torch.export.save(torch.export.export(module, (torch.zeros(1, 3, 16, 16),)), folder / "model.pt2")


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, faces, monkeypatch, request):
    lay_out_stand_ins(page, tmp_path, faces, request)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BROWSER", "true")
    monkeypatch.setattr(signal, "signal", lambda *handler: None)
    monkeypatch.setattr(framework, "installed_version", lambda: None)  # NeMo has tests of its own, and starts slowly.
    for language, code in blocks(page):
        if language == "python":
            exec(code, {})
            continue
        for program, *arguments in filter(None, (shlex.split(line, comments=True) for line in code.splitlines())):
            if program == "onnxport":
                with pytest.raises(SystemExit) as end:
                    command_line(arguments)
                assert end.value.code == 0, arguments
            elif program == "python":
                monkeypatch.setattr(sys, "argv", arguments)
                runpy.run_path(arguments[0], run_name="__main__")
            elif program == "pip":
                assert f"\n{arguments[-1].partition('[')[2][:-1]} = [" in (ROOT / "pyproject.toml").read_text()
            elif program in ("python3", "."):  # test_installs.py runs these, in a fresh clone.
                assert page.name == "README.md"
            else:
                assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor
