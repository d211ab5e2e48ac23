import numpy as np
import pytest

import onnxport
from converted import PICTURES, overflowing, small_network
from onnxport import OnnxportError
from quantized import quantized_model
from support import relative_l2, run_onnx, save, weights


@pytest.fixture
def model(tmp_path):
    return small_network(tmp_path / "m.onnx")


def test_fp32_is_neither_stored_nor_computed_in_less(model, out):
    result = onnxport.export(model, to="openvino", out=out)
    assert result.verdict == "passed", result.reason
    assert result.target.layer_formats == {"f32": 2}
    assert 'element_type="f16"' not in (out / "model.xml").read_text()


def test_dynamic_dimensions_stay_dynamic(tmp_path, out):
    model = save(
        tmp_path / "m.onnx", "g (float[N,3,H,W] x) => (float[N,4,H,W] y) { y = Conv(x, w) }", w=weights(4, 3, 1, 1)
    )
    result = onnxport.export(model, to="openvino", out=out)
    assert (result.verdict, result.cost.macs) == ("passed", None)
    x = weights(2, 3, 5, 9)
    with onnxport.load(out) as bundle:
        assert relative_l2(bundle.run({"x": x}).outputs["y"], run_onnx(model, x)[0]) < 1e-5


def test_int8_computes_in_integers_and_gives_the_same_without_vnni(model, out, photos, monkeypatch):
    result = onnxport.export(model, to="openvino", out=out, precision="int8", samples=photos, **PICTURES)
    assert (result.verdict, result.budget.trials[-1].recipe) == ("passed", "int8"), result.reason
    assert result.target.layer_formats.keys() <= {"u8", "i8"}
    answers = []
    for instructions in ("ALL", "AVX2"):
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", instructions)
        with onnxport.load(out) as bundle:
            answers.append(np.stack([each.outputs["y"] for each in bundle.run_all(photos)]))
    assert relative_l2(*answers) < 2e-3


def test_a_mixed_build_computes_its_wide_layers_in_float(model, out, photos):
    result = onnxport.export(model, to="openvino", out=out, recipe="int8-keep-1", samples=photos, **PICTURES)
    assert result.verdict == "passed", result.reason
    assert result.target.layer_formats == {"f32": 1, "u8": 1}


def test_int8_transformer_is_another_name_for_int8(model, out, photos):
    result = onnxport.export(model, to="openvino", out=out, recipe="int8-transformer", samples=photos, **PICTURES)
    assert (result.verdict, result.target.layer_formats) == ("passed", {"u8": 2}), result.reason
    assert "nncf" not in result.versions


def test_only_the_weights_of_tables_and_layers_in_int8(tmp_path, out):
    text = """g (int64[1,6] ids) => (float[1,8,16] y) {
        e = Gather(table, ids)  m = MatMul(e, matrix)  t = Tanh(m)  y = Conv<strides=[8]>(t, w) }"""
    tensors = {"table": weights(256, 64), "matrix": weights(64, 128, scale=0.1), "w": weights(8, 6, 8)}
    model, samples = save(tmp_path / "m.onnx", text, **tensors), tmp_path / "ids"
    samples.mkdir()
    for index, ids in enumerate(np.random.default_rng(0).integers(0, 256, (16, 1, 6))):
        np.save(samples / f"{index}.npy", ids)
    result = onnxport.export(model, to="openvino", out=out, recipe="int8-weights", samples=samples, min_agreement=0.97)
    assert (result.verdict, result.target.layer_formats) == ("passed", {"f32": 2}), result.reason
    assert result.files["model.bin"].size < 0.28 * sum(each.nbytes for each in tensors.values())


def test_a_model_without_weights_is_not_called_int8(tmp_path, out, photos):
    model = save(tmp_path / "m.onnx", "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Tanh(x) }")
    result = onnxport.export(model, to="openvino", out=out, precision="int8", samples=photos, std=255)
    assert result.verdict == "failed"
    assert "no convolution or matrix product" in result.reason


def test_check_builds_in_int8(model):
    found = onnxport.check(model, to="openvino", precision="int8")
    assert (found.findings, found.chips[0].precision) == ([], "int8")
    assert found.chips[0].cost.file_size < onnxport.check(model, to="openvino").chips[0].cost.file_size


def test_a_quantised_source_keeps_its_scales(model, tmp_path, out, photos):
    source = onnxport.export(model, to="onnx", out=tmp_path / "int8", precision="int8", samples=photos, **PICTURES)
    result = onnxport.export(source.path / "model.onnx", to="openvino", out=out, samples=photos, **PICTURES)
    assert (result.verdict, result.target.precision) == ("passed", "int8"), result.reason
    for options in ({"to": "openvino", "precision": "fp32"}, {"to": "ncnn"}, {"to": "qnn", "chip": "sm8650"}):
        with pytest.raises(OnnxportError, match="--dequantize"):
            onnxport.export(source.path / "model.onnx", out=out, **options)


def test_the_weights_of_a_dynamically_quantised_source_stay_small(tmp_path, out):
    result = onnxport.export(quantized_model(tmp_path, "dynamic"), to="openvino", out=out, verify=False)
    assert result.files["model.bin"].size < 2 * (216 + 576 + 192 + 120)


def test_fp16_is_inconclusive_with_a_tensor_that_a_gpu_would_overflow(tmp_path, out, faces):
    model = overflowing(tmp_path / "m.onnx")
    result = onnxport.export(model, to="openvino", out=out, precision="fp16", samples=faces, **PICTURES)
    assert result.verdict == "inconclusive"
    assert 'element_type="f16"' in (out / "model.xml").read_text()
    assert result.reason.startswith("The tensor 'q' reaches")
