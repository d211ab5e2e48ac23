"""Weights in int8 that are used as floats. They need no calibration."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, operand, tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op, remove_dead, varying_values
from onnxport.processing import Array

_MIN_ROW_LENGTH = 16
_MIN_VALUES = 1 << 14
"""A smaller matrix saves little, and often holds anchors or other constants that must stay exact."""
Readers = dict[ir.Value, list[ir.Node]]


def embedding_tables(model: ir.Model) -> Readers:
    """Return the large matrices of which an input picks rows, each with the nodes that read it."""
    varying = varying_values(model.graph)
    gathers = [node for node in model.graph if is_op(node, "Gather") and attribute(node, "axis", 0) == 0]
    return _matrices([node for node in gathers if operand(node, 1) in varying], 0)


def quantize_tables(model: ir.Model) -> None:
    """Store the embedding tables in int8, with a scale for each row.

    In a small text model, the table is half of all weights. Only the rows that are read become floats, so it is small
    in memory too.
    """
    editor = Editor(model)
    for table, readers in embedding_tables(model).items():
        levels, scales = (editor.constant(readers[0], each) for each in _in_int8(table, across=1))
        for node in readers:
            indices = operand(node, 1)
            rows = editor.add(node, "Cast", editor.add(node, "Gather", levels, indices), to=ir.DataType.FLOAT)
            editor.replace_op(node, "Mul", rows, editor.add(node, "Gather", scales, indices))
    remove_dead(model.graph)


def quantize_matrices(model: ir.Model) -> None:
    """Store the weights of the matrix products in int8, with a scale for each column. Activations stay floats."""
    editor = Editor(model)
    for matrix, readers in _matrices([node for node in model.graph if is_op(node, "MatMul")], 1).items():
        levels, scales = _in_int8(matrix, across=0)
        matrix.replace_all_uses_with(editor.add(readers[0], "DequantizeLinear", levels, scales[0], axis=1))
    remove_dead(model.graph)


def _matrices(nodes: list[ir.Node], position: int) -> Readers:
    """Return the large matrices that these nodes read as input `position`, and that nothing else reads."""
    found: Readers = {}
    for node in nodes:
        found.setdefault(operand(node, position), []).append(node)
    return {
        value: readers for value, readers in found.items() if len(value.uses()) == len(readers) and _is_large(value)
    }


def _is_large(value: ir.Value) -> bool:
    tensor = tensor_of(value)
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) != 2 or value.is_graph_output():
        return False
    is_large = tensor.shape.numpy()[1] >= _MIN_ROW_LENGTH and tensor.size >= _MIN_VALUES
    return is_large and bool(np.isfinite(tensor.numpy()).all())


def _in_int8(value: ir.Value, across: int) -> tuple[Array, Array]:
    """Return the int8 values of a matrix and their scales. The values along axis `across` share a scale."""
    tensor = tensor_of(value)
    assert tensor is not None
    matrix = tensor.numpy()
    scales = np.maximum(np.abs(matrix).max(across, keepdims=True) / 127, np.finfo(np.float32).tiny)
    return np.rint(matrix / scales).astype(np.int8), scales
