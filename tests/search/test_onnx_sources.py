"""Smaller formats from sources that are not plain float32 networks."""

import numpy as np
import onnx
import pytest

import onnxport
from onnxport import OnnxportError
from support import operators, parse, save, weights


@pytest.fixture
def export(tmp_path, out):
    def run(path, shape=(1, 8, 6, 6), dtype=np.float32, **options):
        np.save(tmp_path / "x.npy", weights(240, *shape, seed=5).astype(dtype))
        return onnxport.export(path, to="onnx", out=out, samples=tmp_path / "x.npy", **options)

    return run


def weight_types(folder):
    return {tensor.data_type for tensor in onnx.load(folder / "model.onnx").graph.initializer if len(tensor.dims) > 1}


@pytest.mark.parametrize(("group", "each"), [(1, 8), (2, 4), (2, 2), (8, 1), (8, 2)])
def test_int8_of_a_grouped_conv_transpose(export, tmp_path, out, group, each):
    text = f"g (float[1,8,6,6] x) => (float[1,?,7,7] y) {{ y = ConvTranspose<group={group}>(x, w, b) }}"
    path = save(tmp_path / "m.onnx", text, w=weights(8, each, 2, 2), b=weights(group * each))
    result = export(path, precision="int8", min_agreement=0.95)
    assert result.verdict == "passed", result.reason
    assert weight_types(out) == {onnx.TensorProto.INT8}


@pytest.mark.parametrize(
    ("ends", "body"),
    [
        ("float16", "a = Conv(x, w) k = Constant<value = float16[1] {15360}>() s = Add(a, k) y = Relu(s)"),
        ("float", "h = Cast<to=10>(x) a = Conv(h, w) r = Relu(a) y = Cast<to=1>(r)"),
        ("float", "f = Cast<to=1>(w) a = Conv(x, f) y = Relu(a)"),
    ],
    ids=["throughout", "inside", "only the weights"],
)
@pytest.mark.parametrize("opset", [11, 17])
def test_int8_of_a_source_in_fp16(export, tmp_path, out, ends, body, opset):
    text = f"g ({ends}[1,8,6,6] x) => ({ends}[1,64,4,4] y) {{ {body} }}"
    path = save(tmp_path / "m.onnx", text, opset, w=weights(64, 8, 3, 3).astype(np.float16))
    dtype = "float16" if ends == "float16" else "float32"
    result = export(path, dtype=dtype, precision="int8", min_agreement=0.95, simplify=opset == 17)
    assert result.verdict == "passed", result.reason
    assert (result.inputs[0].dtype, result.outputs[0].dtype) == (dtype, dtype)
    assert weight_types(out) == {onnx.TensorProto.INT8}
    onnx.checker.check_model(out / "model.onnx", full_check=True)


@pytest.mark.parametrize("recipe", ["int8", "int8-dynamic"])
def test_a_source_that_is_already_quantised_is_told_so(export, tmp_path, out, recipe):
    path = save(tmp_path / "m.onnx", "g (float[1,96] x) => (float[1,96] y) { y = MatMul(x, w) }", w=weights(96, 96))
    assert export(path, (1, 96), recipe=recipe).verdict == "passed"
    small = (out / "model.onnx").rename(tmp_path / "small.onnx")
    with pytest.raises(OnnxportError, match=r"already quantised \(.*\n.*Leave out --precision and --min-agreement to"):
        onnxport.export(small, to="onnx", out=out, precision="int8", min_agreement=0.9)
    assert export(small, (1, 96)).verdict == "passed"
    assert any("already quantised" in warning for warning in export(small, (1, 96), precision="fp16").warnings)
    failed = export(small, (1, 96), precision="auto", min_agreement=1 - 1e-9, measure=lambda expected, actual: 0.5)
    assert failed.reason.startswith("The source is already quantised")


def test_a_recipe_that_does_not_suit_names_one_that_does(export, tmp_path):
    text = "g (float[1,8,6,6] x) => (float[1,8,4,4] y) { y = Conv(x, w) }"
    path = save(tmp_path / "m.onnx", text, w=weights(8, 8, 3, 3))
    with pytest.raises(OnnxportError, match="--recipe: int8, fp16"):
        export(path, recipe="int8-dynamic")
    assert export(path, recipe="fp16").verdict == "passed"


def fused(folder, node, **constants):
    model = parse(f"g (float[1,8,6,6] x) => (float[?,?,?,?] y) {{ {node} }}", **constants)
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", ""), ("Clip", "0.0, 6.0"), ("LeakyRelu", "0.3"), ("HardSigmoid", "0.1, 0.4")],
)
def test_fp16_of_a_file_that_onnxruntime_has_optimised(export, tmp_path, out, activation, parameters):
    attributes = f'activation="{activation}"' + f", activation_params=[{parameters}]" * bool(parameters)
    node = f"y = com.microsoft.FusedConv<{attributes}, pads=[1,1,1,1]>(x, w, b, x)"
    result = export(fused(tmp_path, node, w=weights(8, 8, 3, 3), b=weights(8)), precision="fp16")
    assert (result.verdict, result.warnings, weight_types(out)) == ("passed", [], {onnx.TensorProto.FLOAT16})


def test_a_fused_gemm_becomes_standard(export, tmp_path, out):
    node = 'f = Flatten(x) g = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(f, w)'
    path = fused(tmp_path, f"{node} y = Unsqueeze(g, axes)", w=weights(8, 288), axes=np.array([2, 3]))
    assert export(path).verdict == "passed"
    assert operators(out / "model.onnx")[1:3] == ["Gemm", "LeakyRelu"]


def test_an_fp16_build_that_is_still_fp32_says_so(export, tmp_path):
    path = fused(tmp_path, 'y = com.microsoft.FusedConv<activation="Relu">(x, w)', w=weights(64, 8, 3, 3))
    (warning,) = export(path, precision="fp16", simplify=False).warnings
    assert warning.startswith("None of the 18,432 bytes")
    assert "FusedConv" in warning
