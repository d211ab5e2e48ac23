"""Every source, task and target through the command line, with what it prints: export, then inspect and run."""

import subprocess
import sys
from functools import partial
from typing import get_args

import lidar_configs
import numpy as np
import pytest
from click.testing import CliRunner

import hub_models
from converted import small_network
from detectors import square_detector, write_squares
from examples.make_lidar import random_backbone, save_checkpoint
from extra_heads import DETECTORS
from onnxport.cli import onnxport as command_line
from onnxport.formats.bundle import read_manifest
from onnxport.program.ports import DataKind
from onnxport.routes import sources
from onnxport.sources.nemo import framework
from onnxport.targets import TARGETS
from onnxport.tasks import TASKS
from streams import loudness_detector
from support import EXAMPLE, ROOT, environment, save, weights
from text_models import bar_detector, colour_reader, write_lines, write_pages

pytestmark = pytest.mark.filterwarnings("ignore")

CLIP = ROOT / "examples/digits.flac"
PIXELS = ["--mean", "127.5", "--std", "128"]
GRID = ["--point-range", "0,-2.4,-3,6.4,2.4,1", "--voxel-size", "0.1,0.1,0.1"]
MODULE = """
import torch
def build():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 4)
"""
SPARSE_MODULE = """
import spconv.pytorch as spconv, torch
class Backbone(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.sparse_shape, self.conv = [41, 48, 64], spconv.SparseConv3d(4, 4, 3, 2)
    def forward(self, features, coords):
        return self.conv(spconv.SparseConvTensor(features, coords, self.sparse_shape, 1)).dense()
"""
SEGMENTOR = """
model = dict(
    type='EncoderDecoder',
    data_preprocessor=dict(type='SegDataPreProcessor', mean=[100, 110, 120], std=[50, 60, 70]),
    backbone=dict(type='UNet', base_channels=4, num_stages=1, strides=(1,), enc_num_convs=(1,), dec_num_convs=(),
                  downsamples=(), enc_dilations=(1,), dec_dilations=()),
    decode_head=dict(type='FCNHead', in_channels=4, channels=4, num_convs=1, num_classes=3),
    test_cfg=dict(mode='whole'))
"""

# Each function makes a model in `folder`, and returns the arguments that export it and an input to run it on.


def written(path, text):
    path.write_text(text)
    return path


def photo(folder):
    return write_squares(folder, 1)["samples"] / "0.png"


def cloud(folder):
    np.save(folder / "cloud.npy", lidar_configs.cloud())
    return folder / "cloud.npy"


def network(folder, *more):
    return [small_network(folder / "m.onnx"), *PIXELS, *more], photo(folder)


def detector(folder):
    return [square_detector(folder / "m.onnx"), "--samples", (sample := photo(folder))], sample


def with_extras(task):
    return lambda folder: ([DETECTORS[task](folder / "m.onnx"), "--samples", (sample := photo(folder))], sample)


def text_detector(folder):
    pages = write_pages(folder / "pages", 1)
    return [bar_detector(folder / "m.onnx", "96,128"), "--samples", pages], pages / "0.png"


def text_recognizer(folder):
    lines = write_lines(folder / "lines", 4)["samples"]
    return [colour_reader(folder / "m.onnx", 64), "--samples", lines], lines / "0.png"


def voice_detector(folder):
    return [loudness_detector(folder / "m.onnx"), "--samples", CLIP, "--sample-rate", "8000", "--chunk", "256"], CLIP


def text_encoder(folder):
    lines = written(folder / "lines.txt", "\n".join(hub_models.TEXTS))
    return [hub_models.sentence_encoder(folder / "model"), "--samples", lines], lines


def module(folder):
    np.save(folder / "x.npy", weights(1, 8))
    return [f"{written(folder / 'net.py', MODULE)}:build", "--shape", "1x8"], folder / "x.npy"


def segmentor(folder):
    return [written(folder / "config.py", SEGMENTOR), "--random-weights", "--shape", "32x32"], photo(folder)


def backbone(folder):
    return [save_checkpoint(folder / "m.pth", random_backbone(widths=(16,) * 5)), *GRID], cloud(folder)


def sparse_module(folder):
    return [f"{written(folder / 'net.py', SPARSE_MODULE)}:Backbone", *GRID], cloud(folder)


def pillars(folder):
    checkpoint, options = lidar_configs.write_detector(folder, lidar_configs.pointpillars())
    return [checkpoint, "--config", options["config"]], cloud(folder)


def nemo(folder):
    return [ROOT / "examples/digits.nemo", "--samples", CLIP], CLIP


def whisper(folder):
    (folder / "model").mkdir()
    return [hub_models.whisper(folder / "model"), "--samples", CLIP], CLIP


def on_chip(chip):
    return lambda folder: network(folder, "--chip", chip)


ROUTES = [
    # The source, the task, the target, the kind of input, and what makes the model.
    ("onnx", "classification", "onnx", "image", network),
    ("onnx", "multi-label-classification", "ncnn", "image", network),
    ("onnx", "detection", "openvino", "image", detector),
    *(("onnx", task, "onnx", "image", with_extras(task)) for task in DETECTORS),
    ("onnx", "text-detection", "onnx", "image", text_detector),
    ("onnx", "text-recognition", "onnx", "image", text_recognizer),
    ("onnx", "voice-activity", "onnx", "audio", voice_detector),
    ("onnx", "embedding", "rknn", "image", on_chip("rk3588")),
    ("onnx", "embedding", "kneron", "image", on_chip("kl720")),
    ("onnx", "detection", "litert", "image", detector),
    ("mmseg", "segmentation", "litert", "image", segmentor),
    ("onnx", "tensors", "qnn", "image", on_chip("sm8650")),
    ("hub", "embedding", "onnx", "text", text_encoder),
    ("pytorch", "tensors", "onnx", "tensor", module),
    ("mmseg", "segmentation", "onnx", "image", segmentor),
    ("lidar", "tensors", "libspconv", "points", backbone),
    ("spconv", "tensors", "onnx", "points", sparse_module),
    ("pillars", "detection", "onnx", "points", pillars),
    ("nemo", "speech", "sherpa-onnx", "audio", nemo),
    ("whisper", "speech", "sherpa-onnx", "audio", whisper),
]


def invoke(*arguments):
    return CliRunner().invoke(command_line, list(map(str, arguments)))


def printed(*arguments):
    done = invoke(*arguments)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_every_source_task_target_and_kind_of_input_has_a_route():
    listed = [{source.name for source in sources()}, set(TASKS), set(TARGETS), set(get_args(DataKind))]
    assert [{route[column] for route in ROUTES} for column in range(4)] == listed


@pytest.mark.parametrize(("source", "task", "target", "kind", "make"), ROUTES, ids=["-".join(r[:3]) for r in ROUTES])
def test_export_inspect_and_run(tmp_path, out, monkeypatch, source, task, target, kind, make):
    monkeypatch.setattr(framework, "installed_version", lambda: None)  # NeMo takes long to start.
    arguments, sample = make(tmp_path)
    summary = printed("export", *arguments, "--task", task, "--to", target, "-o", out)
    assert summary.startswith("passed: ")
    assert f"onnxport run {out} " in summary
    manifest = read_manifest(out)
    assert (manifest.source.kind, manifest.task, manifest.target.name) == (source, task, target)
    assert kind in {port.kind for port in manifest.program.interface.inputs}
    assert f"Task: {task}." in printed("inspect", out)
    assert "onnxport export " in printed("inspect", arguments[0])
    assert f"wrote {tmp_path / 'results'}" in printed("run", out, sample, "-o", tmp_path / "results")


def test_a_bug_while_printing_is_not_a_failed_export(out, monkeypatch):
    monkeypatch.setattr("onnxport.report.wording.instructions", lambda port: {}[port.name])
    monkeypatch.setattr("onnxport.publishing.render_report", lambda *arguments: "")
    done = invoke("export", EXAMPLE, "--to", "onnx", "-o", out)
    assert done.exit_code == 70
    assert "This is a bug in onnxport" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_output_that_cannot_be_written_never_exits_with_1(tmp_path, flags):
    model = save(tmp_path / "m.onnx", "g (float[1] x) => (float[1] y) { y = Relu(x) }")
    command = [sys.executable, "-m", "onnxport", "inspect", model, *flags]
    start = partial(subprocess.Popen, command, env=environment(), stderr=subprocess.DEVNULL)
    with start(stdout=subprocess.PIPE) as unread, open("/dev/full", "wb") as full, start(stdout=full) as unwritten:
        unread.stdout.close()
        assert (unread.wait(), unwritten.wait()) == (0, 2)
