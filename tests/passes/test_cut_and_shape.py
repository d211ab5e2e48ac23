import numpy as np
import onnx
import pytest

import onnxport
from onnxport import OnnxportError
from support import EXAMPLE, operators, run_onnx, save, weights


def test_a_cut_keeps_what_lies_between_the_tensors(out):
    result = onnxport.export(EXAMPLE, to="onnx", out=out, inputs="relu1", outputs=["features", "relu2"])
    assert result.verdict == "passed"
    assert [(p.name, p.shape) for p in result.inputs] == [("relu1", ["batch", 16, 8, 8])]
    assert [(p.name, p.shape) for p in result.outputs] == [("features", ["batch", 32]), ("relu2", ["batch", 16, 4, 4])]
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    assert onnxport.verify(EXAMPLE, out).verdict == "passed"

    whole = onnx.load(EXAMPLE)
    whole.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("relu1", "features"))
    _, middle, features = run_onnx(whole, weights(2, 3, 32, 32))
    np.testing.assert_allclose(run_onnx(out / "model.onnx", middle)[0], features, atol=1e-5)


def test_a_cut_keeps_what_a_subgraph_captures_and_frees_the_rest(tmp_path, out):
    text = """g (float[4] x, bool c) => (float[4] z) {
        a = Sin(x)  b = Cos(x)
        y = If(c) <then_branch = t () => (float[4] p) { p = Neg(a) }, else_branch = e () => (float[4] q) { q = Abs(a) }>
        z = Add(y, b) }"""
    path = save(tmp_path / "m.onnx", text)
    assert onnxport.export(path, to="onnx", out=out, outputs="y").verdict == "passed"
    assert operators(out / "model.onnx") == ["Sin", "If"]
    assert [port.name for port in onnxport.export(path, to="onnx", out=out, outputs="b").inputs] == ["x"]
    assert operators(out / "model.onnx") == ["Cos"]


def test_a_rank_that_inference_cannot_find_is_observed(tmp_path, out):
    text = "g (float[N,T,1] x) => (float[?,?] y) { s = Squeeze(x) a = Sin(s) y = Abs(a) }"
    result = onnxport.export(save(tmp_path / "m.onnx", text), to="onnx", out=out, outputs="a")
    assert result.verdict == "passed"
    onnx.checker.check_model(out / "model.onnx")


@pytest.mark.parametrize("shape", ["24x40", "1x3x24x40", "x=1x3x24x40", (24, 40), {"x": [1, 3, 24, 40]}])
def test_shape_fixes_dynamic_dimensions(tmp_path, out, shape):
    path = save(
        tmp_path / "m.onnx", "g (float[1,3,H,W] x) => (float[1,2,a,b] y) { y = Conv(x, w) }", w=weights(2, 3, 3, 3)
    )
    result = onnxport.export(path, to="onnx", out=out, shape=shape)
    assert (result.verdict, result.inputs[0].shape, result.outputs[0].shape) == (
        "passed",
        [1, 3, 24, 40],
        [1, 2, 22, 38],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "featurs"}, "nearest names are: features"),
        ({"inputs": "relu"}, "nearest names are: relu"),
        ({"inputs": "relu2", "outputs": "relu1"}, "no output depends"),
        ({"shape": "64x64"}, "does not fit"),
        ({"shape": "img=1x3x32x32"}, "nearest names are: image"),
        ({"shape": "1x0"}, "--shape"),
    ],
)
def test_a_wrong_name_or_shape_is_explained(out, options, message):
    with pytest.raises(OnnxportError, match=message):
        onnxport.export(EXAMPLE, to="onnx", out=out, **options)
