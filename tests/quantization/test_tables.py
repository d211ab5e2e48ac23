"""int8 of a model with an embedding table."""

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
