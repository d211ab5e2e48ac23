"""int8 of what transformers have: an embedding table, and a bias that layers share."""

import numpy as np
import pytest

import onnxport
from support import save, weights


@pytest.mark.parametrize("recipe", ["int8", "int8-dynamic", "int8-weights"])
def test_the_table_is_quantised_row_by_row(tmp_path, out, recipe):
    table = weights(2000, 128) * np.logspace(-2, 0, 2000, dtype=np.float32)[:, None]
    graph = """g (int64[1, 1] ids) => (float[1, 128] y) {
        rows = Gather(table, ids)
        row = Flatten(rows)
        unit = LpNormalization(row)
        y = MatMul(unit, w)
    }"""
    source = save(tmp_path / "m.onnx", graph, table=table, w=weights(128, 128, seed=1))
    np.save(tmp_path / "ids.npy", np.arange(0, 2000, 50).reshape(-1, 1, 1))
    result = onnxport.export(source, to="onnx", out=out, samples=tmp_path / "ids.npy", task="embedding", recipe=recipe)
    assert result.verdict == "passed", result.reason
    assert result.budget.trials[0].agreement > 0.999  # One scale for all would leave little of the small rows.
    assert result.files["model.onnx"].size < 0.28 * source.stat().st_size


def test_the_copy_of_a_shared_bias_does_not_take_another_tensors_name(tmp_path, out):
    graph = """g (float[1, 16] x) => (float[1, 16] y) {
        b0 = Gemm(x, v, b)
        b1 = Tanh(b0)
        y = Gemm(b1, w, b)
    }"""
    matrices = {"v": weights(16, 16, scale=0.1), "w": weights(16, 16, seed=1)}
    source = save(tmp_path / "m.onnx", graph, b=weights(16, seed=2, scale=0.1), **matrices)
    np.save(tmp_path / "x.npy", weights(40, 1, 16, seed=3))
    result = onnxport.export(source, to="onnx", out=out, samples=tmp_path / "x.npy", task="embedding", recipe="int8")
    assert result.verdict == "passed", result.reason
