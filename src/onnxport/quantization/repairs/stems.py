"""A stem that slices its input into a grid, as YOLOX's Focus does, as one convolution with a stride."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, integers, operand, static_shape
from onnxport.passes.editor import Editor, attributes_of, sole_producer
from onnxport.passes.graph import is_op
from onnxport.quantization.layers import Layer, layers_of


def fold_slices(onnx: ir.Model) -> list[str]:
    """Fold each grid of slices into the convolution that reads it. Return the names of those convolutions."""
    editor = Editor(onnx)
    return [layer.name for layer in layers_of(onnx.graph) if layer.is_dense_conv and _fold(layer, editor)]


def _fold(layer: Layer, editor: Editor) -> bool:
    conv = layer.node
    concat = sole_producer(conv, 0, "Concat")
    if concat is None or attribute(concat, "axis") not in (1, -3) or len(layer.shape) != 4:
        return False
    if attribute(conv, "auto_pad", "NOTSET") != "NOTSET" or attribute(conv, "dilations", [1, 1]) != [1, 1]:
        return False
    grids = [_grid_of(part) for part in concat.inputs if part]
    source, _, steps = grids[0]
    shape = static_shape(source)
    if shape is None or steps == [1, 1] or any(grid[0] is not source or grid[2] != steps for grid in grids):
        return False
    if any(size % step for size, step in zip(shape[2:], steps, strict=True)):
        return False
    weight = np.zeros((layer.shape[0], shape[1], *np.multiply(layer.shape[2:], steps)), np.float32)
    for part, (_, (top, left), _) in zip(np.split(layer.weight, len(grids), 1), grids, strict=True):
        weight[:, :, top :: steps[0], left :: steps[1]] += part
    return editor.replace_op(
        conv,
        "Conv",
        source,
        weight,
        *conv.inputs[2:],
        kernel_shape=list(weight.shape[2:]),
        strides=np.multiply(attribute(conv, "strides", [1, 1]), steps).tolist(),
        pads=np.multiply(attribute(conv, "pads", [0] * 4), steps * 2).tolist(),
        **attributes_of(conv, without=["kernel_shape", "strides", "pads"]),
    )


def _grid_of(value: ir.Value) -> tuple[ir.Value, list[int], list[int]]:
    """Return the tensor of which `value` takes every nth row and column, the first of each, and the two steps."""
    firsts, steps = [0, 0], [1, 1]
    while (node := value.producer()) and is_op(node, "Slice"):
        before, after = static_shape(operand(node)), static_shape(value)
        starts, axes, strides = (integers(node, *each) for each in (("starts", 1), ("axes", 3), ("steps", 4)))
        if not before or not after or not starts or not axes or not strides or before[:2] != after[:2]:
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
