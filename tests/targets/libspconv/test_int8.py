import numpy as np
import onnx
import pytest

import onnxport
from onnxport import OnnxportError


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    for seed in range(6):
        x, y, brightness = np.random.default_rng(seed).random((3, 3000))
        points = np.stack([6.4 * x, 4.8 * y - 2.4, np.sin(5 * x + seed) * y - 1.5, brightness], 1)
        points.astype(np.float32).tofile(folder / f"{seed}.bin")
    return folder


def layers(path, *op_types):
    nodes = [node for node in onnx.load(path).graph.node if node.op_type in op_types]
    return [{each.name: onnx.helper.get_attribute_value(each) for each in node.attribute} for node in nodes]


def test_int8_ranges_are_written_as_the_parser_reads_them(checkpoint, voxels, frames, out):
    options = {"precision": "int8", "min_agreement": 0.8, "samples": frames}
    result = onnxport.export(checkpoint, to="libspconv", out=out, **options, **voxels)
    assert result.verdict == "passed", result.reason
    assert "simulation" in result.checks[0].note
    assert result.budget.trials[0].agreement < 0.995  # fp16 alone gives 0.998, so the rounding is really simulated.
    first, *middle, last = layers(out / "model.onnx", "SparseConvolution")
    assert [(each["precision"], each["output_precision"]) for each in (first, middle[0], last)] == [
        (b"fp16", b"int8"),
        (b"int8", b"int8"),
        (b"fp16", b"fp16"),
    ]
    assert all(each["precision"] == b"int8" and each["input_dynamic_range"] > 0 for each in middle)
    assert all(len(each["weight_dynamic_ranges"]) == each["out_channels"] for each in middle)
    assert all(
        each["input0_dynamic_range"] == each["input1_dynamic_range"] > 0 for each in layers(out / "model.onnx", "Add")
    )
    assert not [each for each in onnxport.check(out, to="libspconv").findings if "kernel" not in each.problem]
    again = onnxport.verify(checkpoint, out, samples=[frames / name for name in result.checks[0].samples])
    assert (again.verdict, again.checks[0].outputs[0].agreement) == ("passed", result.checks[0].outputs[0].agreement)


def test_auto_goes_on_to_fp16_for_a_tight_threshold(checkpoint, voxels, frames, out):
    result = onnxport.export(checkpoint, to="libspconv", out=out, precision="auto", samples=frames, **voxels)
    figures = [trial.agreement for trial in result.budget.trials]
    assert (result.verdict, result.target.precision, len(figures)) == ("passed", "fp16", 5)
    assert figures[0] < 0.99 < figures[-1]
    assert all("below the threshold" in trial.reason for trial in result.budget.trials[1:-1])


def test_int8_needs_real_frames(checkpoint, voxels, out):
    with pytest.raises(OnnxportError, match="calibrated on real inputs"):
        onnxport.export(checkpoint, to="libspconv", out=out, precision="int8", **voxels)
