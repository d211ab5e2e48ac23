"""What the written file says of itself: its size, its output shapes and its IR version."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxport
from support import parse, save, weights


def test_a_constant_that_only_repeats_another_is_not_stored(tmp_path, out):
    text = "g (float[64,64] x) => (float[64,64] y) { e = Expand(row, shape) y = Max(x, e) }"
    path = save(tmp_path / "m.onnx", text, row=weights(64), shape=np.array([64, 64]))
    result = onnxport.export(path, to="onnx", out=out)
    assert result.verdict == "passed"
    assert result.files["model.onnx"].size < 2 * path.stat().st_size


def test_equal_results_of_folding_are_stored_once(tmp_path, out):
    blocks = " ".join(f"t{i} = Mul(row, column) x{i + 1} = MatMul(x{i}, t{i})" for i in range(4))
    text = f"g (float[1,64] x0) => (float[1,64] x4) {{ {blocks} }}"
    path = save(tmp_path / "m.onnx", text, row=weights(64), column=weights(64, 1, seed=1))
    assert onnxport.export(path, to="onnx", out=out).verdict == "passed"
    assert len(onnx.load(out / "model.onnx").graph.initializer) == 1


def test_a_file_that_more_than_doubles_gets_a_warning_and_a_way_out(tmp_path, out):
    text = "g (float[1,128] x) => (float[1,128] y) { s = Mul(a, b) t = Add(a, b) m = MatMul(x, s) y = MatMul(m, t) }"
    path = save(tmp_path / "m.onnx", text, a=weights(128), b=weights(128, 1, seed=1))
    (warning,) = onnxport.export(path, to="onnx", out=out).warnings
    assert "from 1,024 to 131,072 bytes" in warning
    assert "--no-simplify" in warning
    result = onnxport.export(path, to="onnx", out=out, simplify=False)
    assert (result.verdict, result.warnings) == ("passed", [])
    assert result.files["model.onnx"].size < 2 * path.stat().st_size


@pytest.mark.parametrize("options", [{}, {"simplify": False}, {"precision": "fp16"}], ids=str)
@pytest.mark.parametrize(
    ("given", "right"), [("1,3,h,w", [1, 2, None, None]), ("1,3,16,16", [1, 2, 16, 16])], ids=["open", "fixed"]
)
def test_a_declared_output_shape_that_the_samples_contradict_is_corrected(tmp_path, out, options, given, right):
    text = f"g (float[{given}] x) => (float[1,2,320,320] y) {{ y = Conv<pads=[1,1,1,1]>(x, k) }}"
    result = onnxport.export(save(tmp_path / "m.onnx", text, k=weights(2, 3, 3, 3)), to="onnx", out=out, **options)
    assert (result.verdict, result.outputs[0].shape) == ("passed", right)
    written = onnx.load(out / "model.onnx").graph.output[0].type.tensor_type.shape.dim
    assert [size.dim_value or None for size in written] == right


def test_int4_weights_get_an_ir_version_that_has_them(tmp_path, out):
    text = "g (float[1,64] x) => (float[1,64] y) { w = com.microsoft.DequantizeLinear(q, scale) y = MatMul(x, w) }"
    model = parse(text, scale=np.float32(0.1))
    model.opset_import.add(domain="com.microsoft", version=1)
    levels = np.clip(3 * weights(64, 64), -8, 7).astype(ir.DataType.INT4.numpy())
    model.graph.initializer.append(onnx.numpy_helper.from_array(levels, "q"))
    onnx.save(model, tmp_path / "m.onnx")
    assert onnxport.export(tmp_path / "m.onnx", to="onnx", out=out).verdict == "passed"
    assert onnx.load(out / "model.onnx").ir_version == 10


@pytest.mark.parametrize("mode", ["reflect", "edge", "constant"])
@pytest.mark.parametrize("kind", ["float", "double"])
@pytest.mark.parametrize("value", [0.0, 1.5])
def test_an_old_pad_keeps_its_value_only_where_that_counts(rewritten, mode, kind, value):
    text = f'g ({kind}[2,4] x) => ({kind}[2,7] y) {{ y = Pad<mode="{mode}", pads=[0,1,0,2], value={value}>(x) }}'
    assert rewritten(parse(text, 10), opset=19) == ["Pad"]
