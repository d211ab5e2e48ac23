"""Modules whose path depends on a dynamic dimension."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import onnxport
from onnxport import OnnxportError
from onnxport.sources.pytorch import export as exporter
from support import relative_l2, run_onnx


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.conv = function, nn.Conv2d(3, 4, 3, 2, 1)

    def forward(self, x):
        return self.conv(self.function(x))


def halve_if_wide(x):
    return functional.avg_pool2d(x, 2) if x.shape[-1] > 100 else x


def export(function, out, shape="1x3x32x32", dynamic="height,width", **options):
    return onnxport.export(Net(function), to="onnx", out=out, shape=shape, dynamic=dynamic, **options)


def bounds(out):
    return json.loads((out / "onnxport.json").read_text())["inputs"][0].get("bounds")


def test_a_branch_far_from_the_example_becomes_a_bound_that_run_keeps(tmp_path, out):
    result = export(halve_if_wide, out, mean=127.5, std=128)
    assert (result.verdict, bounds(out)) == ("passed", {"width": {"max": 100}})
    assert "generated: at [1, 3, 32, 100]" in result.checks[0].samples
    assert any("width is at most 100" in warning for warning in result.warnings)
    wide = np.random.default_rng(0).integers(0, 256, (20, 101, 3), np.uint8)
    with onnxport.load(out) as bundle:
        assert bundle.run(wide[:, :100]).outputs["output"].shape == (1, 4, 10, 50)
        with pytest.raises(OnnxportError, match=r"width is 101, .* at most 100"):
            bundle.run(wide)

    Image.fromarray(wide).save(tmp_path / "wide.png")
    assert export(halve_if_wide, out, samples=tmp_path / "wide.png").verdict == "failed"
    # The remedy: an example among the other sizes.
    assert export(halve_if_wide, out, "1x3x32x128", samples=tmp_path / "wide.png").verdict == "passed"
    assert bounds(out) == {"width": {"min": 101}}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (lambda h, w: h < 20 or w > 35, {"height": {"min": 20}, "width": {"max": 35}}),
        (lambda h, w: h * w > 90 * 90, {"height": {"max": 90}, "width": {"max": 90}}),
        (lambda h, w: w == 300, {"width": {"max": 299}}),
        (lambda h, w: w > 1_000_000, {"width": {"max": 1_000_000}}),
    ],
)
def test_each_form_of_guard_gives_its_range(out, condition, expected):
    result = export(lambda x: x * 2 if condition(*x.shape[2:]) else x, out)
    assert (result.verdict, bounds(out)) == ("passed", expected)


def test_a_guard_that_changes_no_answer_is_no_bound(out):
    result = export(lambda x: x + x if x.shape[-1] > 100 else x * 2, out, dynamic="batch,height,width")
    assert (result.verdict, result.warnings, bounds(out)) == ("passed", [], None)
    assert "generated: at [1, 3, 32, 101]" in result.checks[0].samples


def test_a_branch_behind_a_harmless_guard_is_found(out):
    export(lambda x: x if x.shape[-1] <= 40 else x * (2 if x.shape[-1] > 300 else 1), out)
    assert bounds(out) == {"width": {"max": 300}}


@pytest.mark.parametrize(
    ("function", "guard"),
    [
        (lambda x: functional.pad(x, (0, 1)) if x.shape[-1] % 32 else x, "% 32"),
        (lambda x: x * 2 if x.shape[-1] == x.shape[-2] else x, "width == height"),
    ],
)
def test_a_guard_that_no_range_keeps_fails_with_its_condition(out, function, guard):
    result = export(function, out)
    assert result.verdict == "failed"
    assert any(guard in warning and "out of --dynamic" in warning for warning in result.warnings)
    assert export(function, out, dynamic=None).verdict == "passed"


def test_a_graph_that_is_known_to_be_wrong_is_not_merely_unchecked(out):
    result = export(lambda x: x * 2 if x.shape[-1] == x.shape[-2] else x, out, verify=False)
    assert result.verdict == "inconclusive"
    assert "out of --dynamic" in result.reason


def test_a_batch_of_one_that_is_taken_for_a_constant_asks_for_two(out):
    def function(x):
        return x * 2 if x.shape[0] == 1 else x

    result = export(function, out, dynamic="batch")
    assert (result.verdict, "--shape with 2" in result.warnings[0]) == ("failed", True)
    assert export(function, out, "2x3x32x32", dynamic="batch").verdict == "passed"
    assert bounds(out) == {"batch": {"min": 2}}


def test_a_trace_has_no_guards_and_still_gets_its_bound(out, monkeypatch):
    monkeypatch.setattr(exporter, "_convert", None)
    result = export(halve_if_wide, out)
    assert any("older" in warning for warning in result.warnings)
    assert (result.verdict, bounds(out)) == ("passed", {"width": {"max": 100}})


def test_two_unequal_lengths_get_their_own_names_and_bounds(out):
    class Attend(nn.MultiheadAttention):
        def forward(self, query, key):
            key = key[:, ::2] if key.shape[1] > 60 else key
            return super().forward(query, key, key)[0]

    examples = (torch.rand(2, 5, 8), torch.rand(2, 9, 8))
    result = onnxport.export(Attend(8, 2, batch_first=True), to="onnx", out=out, example_inputs=examples, dynamic="0,1")
    assert result.verdict == "passed", result.reason
    assert [{name: bound.max for name, bound in port.bounds.items()} for port in result.inputs] == [
        {},
        {"key_axis1": 60},
    ]


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        back = self.lstm(x.flip(1))[0]
        return back.gather(1, torch.arange(x.shape[1] - 1, -1, -1)[None, :, None].expand_as(back))


def test_a_length_that_the_exporter_froze_goes_through_the_older_one(out):
    module, x = Backwards(), torch.randn(3, 11, 4)
    for _ in range(2):  # The first time in a process, torch freezes it without knowing. After that, it says so.
        result = onnxport.export(module, to="onnx", out=out, shape="2x6x4", dynamic="0,1")
        assert result.verdict == "passed", result.reason
        assert relative_l2(run_onnx(out / "model.onnx", x.numpy())[0], module(x).detach()) < 1e-5


def test_a_length_that_both_exporters_freeze_is_refused(out):
    with pytest.raises(OnnxportError, match="cannot stay dynamic"):
        export(lambda x: x * len(range(x.shape[2])), out, dynamic="height")


def test_the_range_of_a_program_is_its_bound(tmp_path, out):
    sizes = [{3: torch.export.Dim("width", min=8, max=50)}]
    program = torch.export.export(Net(halve_if_wide), (torch.rand(1, 3, 32, 32),), dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "net.pt2")
    assert onnxport.export(tmp_path / "net.pt2", to="onnx", out=out).verdict == "passed"
    assert list(bounds(out).values()) == [{"min": 8, "max": 50}]
    with pytest.raises(OnnxportError, match="from 8 to 50"):
        onnxport.export(tmp_path / "net.pt2", to="onnx", out=out, shape="32x128")
    assert onnxport.export(tmp_path / "net.pt2", to="onnx", out=out, shape="32x48").verdict == "passed"


def test_fp16_leaves_out_the_sizes_that_the_source_refuses(out):
    result = export(
        lambda x: x + functional.interpolate(functional.max_pool2d(x, 2), scale_factor=2), out, precision="fp16"
    )
    assert result.verdict == "passed", result.reason
    assert any("were left out" in warning for warning in result.warnings)
