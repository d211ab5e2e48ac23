"""Exports for LiteRT, and for Arm's Ethos-U through Vela."""

import re

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import onnxport
from converted import PICTURES, after_a_conv, small_network
from onnxport import OnnxportError
from onnxport.core.records import finding_sentences
from onnxport.packing import write_pack
from quantized import quantized_model
from support import cli, relative_l2, run_onnx, save, sweep_except, weights

U55 = "ethos-u55-128"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_network(tmp_path_factory.mktemp("small") / "small.onnx")


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    path = tmp_path_factory.mktemp("arrays") / "samples.npy"
    np.save(path, weights(64, 3, 16, 16))
    return path


def in_int8(source, out, arrays, **options):
    return onnxport.export(source, to="litert", out=out, precision="int8", samples=arrays, task="embedding", **options)


def tensors_of(path):
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    return model.subgraphs[0].tensors


def test_it_runs_with_and_without_xnnpack_and_leaves_the_source_alone(model, out):
    before = model.read_bytes()
    result = onnxport.export(model, to="litert", out=out, **PICTURES)
    assert result.verdict == "passed"
    assert [check.runtime.split(" ", 2)[2] for check in result.checks] == ["with XNNPACK", "without XNNPACK"]
    assert (result.inputs[0].shape, result.inputs[0].layout) == ([1, 16, 16, 3], "NHWC")
    assert "TRANSPOSE" not in result.target.operators
    assert model.read_bytes() == before


def test_the_file_has_a_signature_with_the_sources_names_and_aligned_weights(model, out):
    onnxport.export(model, to="litert", out=out, verify=False)
    x = weights(1, 3, 16, 16)
    found = Interpreter(str(out / "model.tflite")).get_signature_runner()(x=x.transpose(0, 2, 3, 1).copy())
    assert relative_l2(found["y"], run_onnx(model, x)[0]) < 1e-5
    root = schema.Model.GetRootAs((out / "model.tflite").read_bytes())
    tables = [root.Buffers(number)._tab for number in range(1, root.BuffersLength())]
    assert {table.Vector(table.Offset(4)) % 16 for table in tables} == {0}


def test_maps_come_out_channels_last_and_run_turns_them_back(tmp_path, out):
    source = after_a_conv(tmp_path / "m.onnx", "y = MaxPool<kernel_shape=[2,1], strides=[2,1]>(c)")
    result = onnxport.export(source, to="litert", out=out, task="tensors")
    assert (result.verdict, result.outputs[0].shape) == ("passed", [1, 4, 8, 8])
    x = weights(1, 3, 8, 8)
    with onnxport.load(out) as bundle:
        assert relative_l2(bundle.run(x).outputs["y"], run_onnx(source, x)[0]) < 1e-5


def test_fp16_halves_the_weights_but_not_those_that_it_cannot_hold(model, tmp_path, out):
    result = onnxport.export(model, to="litert", out=out, precision="fp16", **PICTURES)
    assert (result.verdict, result.target.operators["DEQUANTIZE"]) == ("passed", 2)
    assert result.target.size < 0.6 * model.stat().st_size
    large = save(tmp_path / "m.onnx", "g (float[1,4] x) => (float[1,3] y) { y = MatMul(x, w) }", w=1e6 * weights(4, 3))
    assert onnxport.export(large, to="litert", out=out, precision="fp16").verdict == "passed"


@pytest.mark.parametrize("io_type", ["float32", "int8", "uint8"])
def test_int8_has_floats_only_at_the_ends_that_were_asked_for(io_type, model, arrays, out):
    result = in_int8(model, out, arrays, io_type=io_type)
    assert (result.verdict, result.target.float_nodes) == ("passed", [])
    floats = [each.name for each in tensors_of(out / "model.tflite") if each.type == schema.TensorType.FLOAT32]
    assert floats == ([b"x", b"y"] if io_type == "float32" else [])
    interpreter = Interpreter(str(out / "model.tflite"))
    for port in (*interpreter.get_input_details(), *interpreter.get_output_details()):
        assert port["dtype"] == np.dtype(io_type)
        if io_type != "float32":
            stated = result.target.integer_ports[port["name"]]
            assert (stated["scale"], stated["zero_point"]) == port["quantization"]


def test_a_node_without_an_int8_kernel_is_named(tmp_path, arrays, out):
    source = small_network(tmp_path / "m.onnx", "[wave] m = Sin(c)")
    result = in_int8(source, out, arrays)
    assert result.target.float_nodes == ["wave"]
    assert any("compute in float" in line and "wave" in line for line in result.advice)
    (finding,) = onnxport.check(source, to="litert", precision="int8").findings
    assert finding.node == "wave"
    assert finding_sentences([finding])[0].startswith("'wave': It computes in float.")


def test_an_operator_that_it_lacks_fails_int8_with_the_sources_names(tmp_path, arrays, out):
    result = in_int8(small_network(tmp_path / "m.onnx", "[odd] m = Asinh(c)"), out, arrays)
    assert result.verdict == "failed"
    assert re.search(r"Asinh 'odd'.* --outputs c$", result.reason)


@pytest.mark.parametrize(("form", "signed"), sweep_except([("QDQ", True), ("QOperator", False)], ("QOperator", False)))
def test_a_quantised_source_keeps_its_scales(form, signed, tmp_path, arrays, out):
    source = quantized_model(tmp_path, form, signed=signed)
    result = onnxport.export(source, to="litert", out=out, samples=arrays, task="tensors")
    assert (result.verdict, result.target.precision, result.target.float_nodes) == ("passed", "int8", [])


def test_a_dynamically_quantised_source_gets_the_way_out(tmp_path, out):
    with pytest.raises(OnnxportError, match="--dequantize"):
        onnxport.export(quantized_model(tmp_path, "dynamic"), to="litert", out=out)


@pytest.mark.parametrize("chip", sweep_except([U55, "ethos-u65-256", "ethos-u85-512"], U55))
def test_vela_compiles_it_and_its_file_is_said_not_to_have_run(chip, model, arrays, out, tmp_path):
    result = in_int8(model, out, arrays, chip=chip)
    assert (result.verdict, result.target.device_files) == ("passed", ["model_vela.tflite"])
    assert {check.file for check in result.checks} == {"model.tflite"}
    assert b"ethos-u" in (out / "model_vela.tflite").read_bytes()
    cost = result.cost
    assert (cost.cpu_operators, cost.macs) == ({}, 8 * 27 * 64 + 512 * 12)
    assert 512 * 12 / 2 < cost.weight_memory < result.target.size
    tensors = tensors_of(out / "model_vela.tflite")
    assert max(each.shape[0] for each in tensors if b"scratch" in each.name) <= cost.working_memory < 20_000
    assert cost.estimated_ms == pytest.approx(cost.cycles / cost.clock_mhz / 1000)
    assert "model_vela.tflite did not run" in cost.basis
    assert result.target.integer_ports["x"]["dtype"] == "int8"
    assert "model_vela.tflite" in write_pack(out, tmp_path / "pack").files


def test_check_names_what_the_npu_leaves_to_the_cpu(tmp_path):
    source = small_network(tmp_path / "m.onnx", "[wave] m = Sin(c)")
    result = onnxport.check(source, to="litert", chip=U55, toolkit_option={"memory_mode": "Sram_Only"})
    assert result.chips[0].cost.cpu_operators == {"DEQUANTIZE": 1, "SIN": 1, "QUANTIZE": 1}
    assert ("wave", "SIN") in [(each.node, each.operator) for each in result.findings]
    assert "Sram_Only" in result.chips[0].cost.basis


def test_check_quotes_why_vela_leaves_a_node_to_the_cpu(tmp_path):
    body = 'y = Resize<mode="linear">(c, , , sizes)'
    source = after_a_conv(tmp_path / "m.onnx", body, sizes=np.array([1, 8, 11, 11]))
    (finding,) = onnxport.check(source, to="litert", chip=U55).findings
    assert (finding.node, "scale" in finding.problem.partition("It says")[2]) == ("y", True), finding


def test_a_setting_that_vela_refuses_is_quoted(model):
    (finding,) = onnxport.check(model, to="litert", chip=U55, toolkit_option={"memory-mode": "Fast"}).findings
    assert "Memory_Mode.Fast" in finding.problem


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--chip", "Ethos-U65", "--precision", "int8"], "ethos-u65-256, ethos-u65-512"),
        (["--chip", "rk3588"], "Other devices need no --chip"),
        (["--chip", U55], "computes only in int8"),
        (["--io-type", "int8"], "--precision int8"),
        (["--toolkit-option", "optimise=Size"], "Add its --chip"),
        (["--chip", U55, "--precision", "int8", "--toolkit-option", "output-dir=x"], "Vela has no such setting"),
    ],
)
def test_options_that_do_not_fit(options, words, model, out):
    done = cli("export", model, "--to", "litert", "-o", out, *options)
    assert (done.returncode, words in " ".join(done.stderr.split())) == (2, True), done.stderr
