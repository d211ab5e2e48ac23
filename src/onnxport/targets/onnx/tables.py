"""Embedding tables in int8, with a scale for each row. In a small text model they are half of the weights."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, operand, tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op, remove_dead, varying_values

_SHORTEST_ROW, _FEWEST_VALUES = 16, 1 << 14
"""A smaller table saves little, and often holds anchors or other constants that must stay exact."""


def quantize_tables(model: ir.Model) -> None:
    """Only the rows that are read are turned back into floats, so a table stays small in memory too."""
    editor, varying = Editor(model), varying_values(model.graph)
    lookups = [node for node in model.graph if _is_lookup(node) and operand(node, 1) in varying]
    for table in dict.fromkeys(operand(node, 0) for node in lookups):
        readers, tensor = [use.node for use in table.uses()], tensor_of(table)
        if tensor is None or not _is_large_table(tensor) or not set(readers) <= set(lookups):
            continue
        rows = tensor.numpy()
        if not np.isfinite(rows).all():
            continue
        scales = np.maximum(np.abs(rows).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
        first = next(node for node in lookups if node in readers)
        whole, scale = (editor.constant(first, each) for each in (np.rint(rows / scales).astype(np.int8), scales))
        for node in readers:
            indices = operand(node, 1)
            values = editor.add(node, "Cast", editor.add(node, "Gather", whole, indices), to=ir.DataType.FLOAT)
            editor.become(node, "Mul", values, editor.add(node, "Gather", scale, indices))
    remove_dead(model.graph)


def _is_lookup(node: ir.Node) -> bool:
    return is_op(node, "Gather") and attribute(node, "axis", 0) == 0


def _is_large_table(tensor: ir.TensorProtocol) -> bool:
    shape = tensor.shape.numpy()
    is_large = len(shape) == 2 and shape[1] >= _SHORTEST_ROW and tensor.size >= _FEWEST_VALUES
    return is_large and tensor.dtype == ir.DataType.FLOAT
