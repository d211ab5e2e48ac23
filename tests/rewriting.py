"""A fixture for the tests of graph rewrites."""

import numpy as np
import onnx
import pytest

import onnxport
from support import operators, run_onnx


def inputs_for(model, scale, random, dynamic_size):
    weights = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for value in (value for value in model.graph.input if value.name not in weights):
        kind = value.type.tensor_type
        shape = [size.dim_value or dynamic_size + axis for axis, size in enumerate(kind.shape.dim)]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        values = np.asarray(scale * random.standard_normal(shape))
        feeds[value.name] = np.asarray(values > 0) if dtype.kind == "b" else values.astype(dtype)
    return feeds


@pytest.fixture
def rewritten(tmp_path):
    """Exports without verification, holds the result against the model itself, and returns its operators."""

    def run(model, to="onnx", **options):
        onnx.save(model, tmp_path / "source.onnx")
        result = onnxport.export(tmp_path / "source.onnx", to=to, out=tmp_path / "out", verify=False, **options)
        assert result.verdict == "unchecked", result.reason
        written = onnx.load(tmp_path / "out/model.onnx")
        onnx.checker.check_model(written)
        assert [value.name for value in written.graph.output] == [value.name for value in model.graph.output]
        if "opset" in options:
            assert {each.domain: each.version for each in written.opset_import}[""] == options["opset"]
        random = np.random.default_rng(0)
        for scale, dynamic_size in ((1, 2), (1, 3), (300, 5), (0, 2)):
            feeds = inputs_for(model, scale, random, dynamic_size)
            for actual, expected in zip(run_onnx(written, **feeds), run_onnx(model, **feeds), strict=True):
                size = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
                np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-5 * size, strict=True)
        return operators(tmp_path / "out/model.onnx")

    return run
