"""Resizes and average pools work on rows and on columns independently, so each is one matrix for either axis."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import operand, static_shape
from onnxport.processing import Array

ROWS, COLUMNS = 2, 3
AlongAxes = Callable[[Array, Sequence[int]], Array | None]
"""Runs a node on one channel, along the given axes only."""


def axis_matrices(node: ir.Node, run: AlongAxes) -> dict[int, Array] | None:
    """[size before, size after] for each axis that the node changes. None if it is not their product.

    They are measured in onnxruntime, so they hold its rounding and its treatment of the edges.
    """
    before, after = static_shape(operand(node)), static_shape(node.outputs[0])
    if not before or not after or len(before) != 4 or before[:2] != after[:2] or 0 in (*before, *after):
        return None
    if operand(node).dtype != ir.DataType.FLOAT:
        return None
    rows, columns = (matrix_along(run, axis, before[axis]) for axis in (ROWS, COLUMNS))
    x = np.random.default_rng(0).random((1, 1, *before[2:]), np.float32)
    whole = run(x, (ROWS, COLUMNS))
    if rows is None or columns is None or whole is None:
        return None
    product = rows.T @ x @ columns
    if not (product.shape == whole.shape == (1, 1, *after[2:]) and np.allclose(product, whole, rtol=1e-5, atol=1e-5)):
        return None
    # The axis that leaves the smaller tensor comes first.
    matrices = sorted({COLUMNS: columns, ROWS: rows}.items(), key=lambda each: each[1].shape[1] / len(each[1]))
    return {axis: matrix for axis, matrix in matrices if not np.array_equal(matrix, np.eye(len(matrix)))}


def matrix_along(run: AlongAxes, axis: int, length: int) -> Array | None:
    result = run(np.eye(length, dtype=np.float32)[None, None], (axis,))
    if result is None:
        return None
    return np.ascontiguousarray(result[0, 0].T if axis == ROWS else result[0, 0])
