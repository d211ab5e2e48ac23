"""The passes that bring a graph into the forms that pnnx converts. Each is exact."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.passes.constants import integers, operand, static_shape
from onnxport.passes.editor import Editor, Rule
from onnxport.passes.plain_inputs import FLOAT_INPUTS, SCALARS_AS_VECTORS
from onnxport.targets.shared.converting import converter_passes, refuse_quantized

NEWEST_OPSET = 19


def _strided_slice(node: ir.Node, editor: Editor) -> bool:
    """ncnn's Crop has no step. A pool of one pixel has, and YOLO's Focus layer needs it."""
    x, starts, steps = operand(node), integers(node, "starts", 1), integers(node, "steps", 4)
    shape = static_shape(x)
    if not starts or not steps or max(steps) == 1 or min(steps) < 1 or not shape or len(shape) != 4:
        return False
    axes = integers(node, "axes", 3, list(range(len(starts))))
    strides = dict(zip((axis % 4 for axis in axes or ()), steps, strict=False))
    if not strides or x.dtype != ir.DataType.FLOAT or max(strides.get(0, 1), strides.get(1, 1)) > 1:
        return False
    window = editor.add(node, "Slice", *node.inputs[:4], np.ones(len(steps), np.int64))
    return editor.become(node, "MaxPool", window, kernel_shape=[1, 1], strides=[strides.get(2, 1), strides.get(3, 1)])


QUIRKS = (Rule("strided-slices", ("Slice",), _strided_slice, "wrote {} Slice with a step as a crop and a pool"),)


def passes(job: Job) -> Iterator[Pass]:
    yield from (Pass("check-quantized", refuse_quantized), FLOAT_INPUTS)
    yield from converter_passes(job, NEWEST_OPSET)
    yield from (SCALARS_AS_VECTORS, *(rule.as_pass() for rule in QUIRKS))
