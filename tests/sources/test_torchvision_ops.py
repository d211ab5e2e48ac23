"""Beside the tests' CPU build of torch, a plain `import torchvision` fails. Each route gets a process of its own.

The tests of MMSegmentation and NeMo start such processes too.
"""

import json

import pytest

import hub_models
from support import ROOT, cli, sweep_except

WITH_TORCHVISION = """
import torch, torchvision
def build():
    return torchvision.ops.MLP(8, [4]), (torch.ones(1, 8),)
"""
WITHOUT_TORCHVISION = """
import torch
def build():
    return torch.nn.Linear(8, 4), (torch.ones(1, 8),)
"""


def factory(folder):
    (folder / "net.py").write_text(WITH_TORCHVISION)
    return [f"{folder / 'net.py'}:build", "--to", "onnx"]


def hub(folder):
    return [hub_models.resnet(folder / "model"), "--to", "onnx"]


def whisper(folder):
    return [hub_models.whisper(folder / "model"), "--to", "sherpa-onnx", "--samples", ROOT / "examples/digits.flac"]


@pytest.mark.parametrize("source", sweep_except([factory, hub, whisper], factory))
def test_a_route_that_imports_torchvision_passes(source, tmp_path, out):
    done = cli("export", *source(tmp_path), "-o", out, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["verdict"] == "passed"


def test_a_broken_torchvision_does_not_stop_a_factory_that_does_not_use_it(tmp_path):
    (tmp_path / "torchvision.py").write_text("raise OSError('it is broken')")
    (tmp_path / "net.py").write_text(WITHOUT_TORCHVISION)
    done = cli("inspect", f"{tmp_path / 'net.py'}:build", "--json")
    assert json.loads(done.stdout)["parameters"] == 36
