import numpy as np
import onnx_ir as ir
import pytest

from onnxport.passes.tape import start_graph
from support import run_onnx


def test_literals_become_shared_initializers_and_nodes_carry_their_scope(tmp_path):
    x = ir.val("x", ir.DataType.FLOAT, [2, 3])
    op = start_graph("test", [x], 17, scope="first")
    y = op.Mul(op.Add(x, 2.0), 2.0)
    op.scope = "second"
    y = op.Gather(op.Add(y, np.ones(3)), 2, axis=1)
    y.type = x.type
    op.graph.outputs.append(y)
    ir.save(ir.Model(op.graph, ir_version=8), tmp_path / "m.onnx")

    assert run_onnx(tmp_path / "m.onnx", np.arange(6, dtype=np.float32).reshape(2, 3))[0].tolist() == [9, 15]
    assert [value.dtype.name for value in op.graph.initializers.values()] == ["FLOAT", "FLOAT", "INT64"]
    assert [node.name.partition("/")[0] for node in op.graph] == ["first", "first", "second", "second"]


def test_a_misspelt_method_is_no_operator():
    with pytest.raises(AttributeError, match="constants"):
        start_graph("test", [], 17).constants([1])
