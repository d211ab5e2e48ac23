import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from onnxport.core.job import temporary_job
from onnxport.core.model import Model
from onnxport.formats.onnx.tensors import swap_tensors
from onnxport.passes.precision.magnitudes import SCALE_MAGNITUDES
from onnxport.passes.shapes import infer_shapes
from support import parse, run_onnx


def rewritten(second_square):
    text = f"""g (float[N] a, float[N] b) => (float[N] y) {{
        aa = Pow(a, two)
        bb = {second_square}
        total = Add(aa, bb)
        y = Sqrt(total)
    }}"""
    model = Model.of(ir.from_proto(parse(text, two=np.float32(2), three=np.float32(3))))
    infer_shapes(model.onnx)
    with temporary_job() as job:
        return SCALE_MAGNITUDES.run(model, job), model


@pytest.mark.parametrize("square", ["Pow(b, two)", "Mul(b, b)"])
def test_a_magnitude_is_the_same_in_fp32_and_keeps_its_digits_in_fp16(square):
    change, model = rewritten(square)
    a, b = np.float32([[0, 1e-4, -3e-4, 0.5, -300, 0], [0, -1e-4, 0, 0.2, 400, 2e4]])
    assert change
    np.testing.assert_allclose(run_onnx(ir.to_proto(model.onnx), a, b)[0], np.hypot(a, b), rtol=1e-6)
    swap_tensors(model.onnx, lambda tensor: ir.tensor(tensor.numpy().astype(np.float16), name=tensor.name))
    (half,) = ReferenceEvaluator(ir.to_proto(model.onnx)).run(None, {"a": np.float16(a), "b": np.float16(b)})
    assert half.dtype == np.float16
    np.testing.assert_allclose(half, np.hypot(a, b), rtol=2e-3)


def test_another_power_is_left_alone():
    assert rewritten("Pow(b, three)")[0] is None
