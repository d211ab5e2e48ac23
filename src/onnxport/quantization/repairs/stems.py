"""A stem that slices its input into a grid, as YOLOX's Focus does, as one convolution with a stride.

An NPU makes a convolution of every slice, and rounds after each.
"""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, integers, operand, static_shape
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op
from onnxport.quantization.draft import Draft


def fold_slices(onnx: ir.Model, draft: Draft) -> dict[str, float]:
    """Replace each Concat of such slices. See `Rewrite.apply`."""
    editor = Editor(onnx)
    joins = [node for node in onnx.graph if is_op(node, "Concat") and node.name not in draft.model.kept_in_float]
    return {str(node.outputs[0].name): 0 for node in joins if _fold(node, editor)}


def _fold(concat: ir.Node, editor: Editor) -> bool:
    grids = [_grid_of(part) for part in concat.inputs if part]
    source, _, steps = grids[0]
    shape = static_shape(source)
    if shape is None or steps == [1, 1] or any(grid[0] is not source or grid[2] != steps for grid in grids):
        return False
    if attribute(concat, "axis") not in (1, -3) or source.dtype != ir.DataType.FLOAT:
        return False
    weight = np.zeros((len(grids), shape[1], shape[1], *steps), np.float32)
    for part, (_, (top, left), _) in zip(weight, grids, strict=True):
        part[:, :, top, left] = np.eye(shape[1])
    weight = weight.reshape(-1, *weight.shape[2:])
    return editor.replace_op(concat, "Conv", source, weight, kernel_shape=steps, strides=steps)


def _grid_of(value: ir.Value) -> tuple[ir.Value, list[int], list[int]]:
    """Return the tensor of which `value` takes every nth row and column, the first of each, and the two steps."""
    firsts, steps = [0, 0], [1, 1]
    while (node := value.producer()) and is_op(node, "Slice"):
        before, after = static_shape(operand(node)), static_shape(value)
        starts, axes, strides = (integers(node, *each) for each in (("starts", 1), ("axes", 3), ("steps", 4)))
        if (
            not before
            or not after
            or not starts
            or not axes
            or not strides
            or len(before) != 4
            or before[:2] != after[:2]
        ):
            break
        slices = {axis % 4: (start, stride) for axis, start, stride in zip(axes, starts, strides, strict=True)}
        spatial = [slices.get(axis, (0, 1)) for axis in (2, 3)]
        sizes = zip(spatial, before[2:], after[2:], strict=True)
        if any(not 0 <= start < stride or kept * stride != whole for (start, stride), whole, kept in sizes):
            break
        firsts = [start + first * stride for (start, stride), first in zip(spatial, firsts, strict=True)]
        steps = [stride * step for (_, stride), step in zip(spatial, steps, strict=True)]
        value = operand(node)
    return value, firsts, steps
