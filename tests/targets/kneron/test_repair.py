"""The repairs of a float graph that Kneron's toolchain quantises later."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxport
from onnxport.targets.kneron import passes
from onnxport.targets.kneron.chips import find_chip
from onnxport.targets.kneron.limits import megabytes_at_8_bits
from onnxport.targets.kneron.passes import repair
from support import operators, relative_l2, run_onnx, save, weights

SIZES = np.float32([100, 100, *[0.3] * 6])


def uneven(path, activation="r = Relu(c)"):
    """Two of its channels are far larger than the others, and a depthwise Conv makes them equal again."""
    text = f"""g (float[1,3,8,8] x) => (float[1,4,6,6] y) {{
        c = Conv(x, w)  {activation}  d = Conv<group=8>(r, v)  y = Conv(d, u) }}"""
    sizes = SIZES.reshape(8, 1, 1, 1)
    tensors = {"w": weights(8, 3, 1, 1) * sizes, "v": weights(8, 1, 3, 3, seed=1) / sizes}
    return save(path, text, 11, **tensors, u=weights(4, 8, 1, 1, seed=2))


@pytest.fixture
def samples(tmp_path):
    np.save(tmp_path / "x.npy", weights(8, 3, 8, 8, seed=3))
    return tmp_path / "x.npy"


def export(model, out, chip="kl720", **options):
    return onnxport.export(model, to="kneron", chip=chip, out=out, **options)


def repairs(result):
    return [step.change for step in result.steps if step.name == repair.REPAIR]


def error_in_8_bits(path):
    """Round what the depthwise convolutions read, from minimum to maximum, and return the error of the output."""
    model, x = onnx.load(path), weights(1, 3, 8, 8, seed=4)
    (exact,) = run_onnx(model, x)
    nodes = []
    for node in model.graph.node:
        if any(each.name == "group" and each.i > 1 for each in node.attribute):
            parts = [f"{node.output[0]}_{part}" for part in ("integers", "scale", "zero")]
            nodes.append(onnx.helper.make_node("DynamicQuantizeLinear", node.input[:1], parts))
            node.input[0] = f"{node.output[0]}_rounded"
            nodes.append(onnx.helper.make_node("DequantizeLinear", parts, node.input[:1]))
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return relative_l2(exact, run_onnx(model, x)[0])


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        ("r = Relu(c)", {"opset": 11}),
        ("s = Sigmoid(c)  r = Mul(c, s)", {}),
        ("s = HardSigmoid<alpha=0.16666667>(c)  r = Mul(c, s)", {}),
    ],
)
def test_uneven_channels_are_repaired_within_the_limits_of_the_chip(tmp_path, out, samples, activation, options):
    model = uneven(tmp_path / "m.onnx", activation)
    result = export(model, out, samples=samples, **options)
    assert (result.verdict, result.target.precision, result.target.findings) == ("passed", "fp32", [])
    assert repairs(result)[0].startswith("kept ")
    assert onnx.load(out / "model.onnx").opset_import[0].version == options.get("opset", 13)
    assert error_in_8_bits(out / "model.onnx") < error_in_8_bits(model) / 5


@pytest.mark.parametrize("options", [{"skip_pass": repair.REPAIR}, {"simplify": False}, {"samples": None}])
def test_it_can_be_left_out(tmp_path, out, samples, options):
    model = uneven(tmp_path / "m.onnx")
    result = export(model, out, **{"samples": samples} | options)
    assert (result.verdict, repairs(result)) == ("passed", [])
    assert error_in_8_bits(out / "model.onnx") == pytest.approx(error_in_8_bits(model))


def test_samples_repair_without_a_check_too(tmp_path, out, samples):
    assert repairs(export(uneven(tmp_path / "m.onnx"), out, samples=samples, verify=False))


def test_repairs_that_outgrow_the_chip_are_dropped(tmp_path, out, samples, monkeypatch):
    model = uneven(tmp_path / "m.onnx", "s = Sigmoid(c)  r = Mul(c, s)")
    full = replace(find_chip("kl720"), megabytes=megabytes_at_8_bits(ir.load(model)))
    monkeypatch.setattr(passes, "find_chip", lambda name: full)
    result = export(model, out, samples=samples)
    assert (result.verdict, repairs(result), operators(out / "model.onnx")) == ("passed", [], operators(model))
    assert any("would break a limit of the KL720" in each for each in result.warnings)


def test_tensors_too_large_for_memory_are_not_measured(tmp_path, out, samples, monkeypatch):
    monkeypatch.setattr(repair, "_MAX_VALUES", 100)
    result = export(uneven(tmp_path / "m.onnx"), out, samples=samples)
    assert (result.verdict, repairs(result)) == ("passed", [])
    assert any("its tensors take" in each for each in result.warnings)


def test_pictures_with_an_unknown_normalisation_choose_nothing(tmp_path, out, photos):
    result = export(uneven(tmp_path / "m.onnx"), out, samples=photos)
    assert (result.verdict, repairs(result)) == ("passed", [])
    assert any("not repaired" in each and "--mean" in each for each in result.warnings)
