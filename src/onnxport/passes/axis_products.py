"""A linear operation along one axis, such as a pool or a resize, as a product with a constant matrix."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.editor import Editor
from onnxport.processing import Array


def averaging_matrix(length: int, bins: int) -> Array:
    """Return the matrix [length, bins] of an adaptive average pool.

    Bin i spans floor(i * length / bins) to ceil((i + 1) * length / bins).
    """
    position, index = np.arange(length)[:, None], np.arange(bins)
    inside = ((position + 1) * bins > index * length) & (position * bins < (index + 1) * length)
    return np.asarray(inside / inside.sum(0))


def multiply_along(node: ir.Node, editor: Editor, x: ir.Value, axis: int, rank: int, matrix: Array) -> ir.Value:
    """Add nodes in front of `node` that multiply `x`, which has `rank` axes, by `matrix` along `axis`.

    The matrix is the second operand, the only constant one that NPUs take.
    """
    if axis == rank - 1:
        return editor.add(node, "MatMul", x, matrix)
    swap = list(range(rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    product = editor.add(node, "MatMul", editor.add(node, "Transpose", x, perm=swap), matrix)
    return editor.add(node, "Transpose", product, perm=swap)
