import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxport
from onnxport.passes.precision import dequantize as module
from onnxport.passes.precision.dequantize import as_qdq, dequantize
from onnxport.passes.precision.formats import quantized_operators
from quantized import float_model, quantized_model
from support import relative_l2, run_onnx, weights

X = weights(1, 3, 16, 16, seed=3)


@pytest.mark.parametrize(("signed", "per_channel"), [(True, True), (False, False)])
def test_integer_operators_become_qdq_with_the_same_answer(tmp_path, signed, per_channel):
    path = quantized_model(tmp_path, "QOperator", signed=signed, per_channel=per_channel)
    model = ir.load(path)
    assert as_qdq(model) >= 12
    assert quantized_operators(model).keys() == {"DequantizeLinear"}
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert np.array_equal(run_onnx(ir.to_proto(model), X)[0], run_onnx(path, X)[0])


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_every_form_gives_the_float_model_back(tmp_path, form, per_channel):
    model = ir.load(quantized_model(tmp_path, form, per_channel=per_channel))
    dequantize(model)
    assert not quantized_operators(model)
    assert relative_l2(run_onnx(ir.to_proto(model), X)[0], run_onnx(float_model(tmp_path), X)[0]) < 0.05


def test_the_float_graph_is_held_against_the_quantised_source(tmp_path, out, monkeypatch):
    path = quantized_model(tmp_path, "dynamic")
    options = {"to": "onnx", "out": out, "dequantize": True, "task": "embedding"}
    result = onnxport.export(path, **options)
    assert [(check.file, check.verdict) for check in result.checks][-1] == ("the dequantised graph", "passed")
    right = module._factors
    monkeypatch.setattr(module, "_factors", lambda *given: [right(*given)[0], right(*given)[1] + 30])
    assert onnxport.export(path, **options).verdict == "failed"


def test_a_float_model_has_nothing_to_dequantize(tmp_path, out):
    with pytest.raises(onnxport.OnnxportError, match="is not quantised"):
        onnxport.export(float_model(tmp_path), to="onnx", out=out, dequantize=True)
