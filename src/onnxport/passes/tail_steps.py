"""The last nodes before an output, as postprocessing steps that give the same tensor."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxport.core.model import dtype_of
from onnxport.passes.constants import array_of, attribute, operand, static_shape
from onnxport.passes.graph import is_op
from onnxport.passes.observe import evaluate
from onnxport.passes.simplify.merging import RESHAPERS, permutation
from onnxport.processing import Cast, PortStep, Reshape
from onnxport.processing.tensor import Greater, IndexOfMax, Interpolate, Sigmoid, Softmax, Transpose

_NUMPY_TYPES = ("float32", "int64", "int32", "uint8", "bool")


def tail_as_steps(output: ir.Value, opset: int) -> Iterator[tuple[ir.Node, PortStep]]:
    """Yield each node with the step that could take its place, from `output` backwards for as long as there is one."""
    while (node := output.producer()) and (step := _step_for(node, opset)):
        yield node, step
        output = operand(node)


def gives_the_same(node: ir.Node, step: PortStep, opset: int) -> bool:
    """Whether the node and the step agree on random values. Both are run, as an operator has more settings."""
    x = operand(node)
    shape = static_shape(x) or []
    values = np.random.default_rng(0).uniform(0, 4, shape).astype(str(dtype_of(x)))
    constants = {value: array for value in node.inputs[1:] if value and (array := array_of(value)) is not None}
    expected = evaluate([node], constants | {x: values}, opset)
    actual = step.apply(values)
    if expected is None or (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    # A resize rounds its positions, the more the longer the axis is.
    rounding = 8 * max(shape) * float(np.finfo(np.float32).eps) if is_op(node, "Resize") else 1e-6
    return bool(np.allclose(actual, expected, rtol=1e-5, atol=rounding))


def _step_for(node: ir.Node, opset: int) -> PortStep | None:
    if not is_op(node, node.op_type) or not node.inputs:
        return None
    before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    dtype = dtype_of(node.outputs[0])
    if not before or after is None or dtype not in _NUMPY_TYPES or dtype_of(operand(node)) not in _NUMPY_TYPES:
        return None
    step: PortStep | None = None
    match node.op_type:
        case "Softmax" | "LogSoftmax":
            axis = attribute(node, "axis", -1 if opset >= 13 else 1)
            step = Softmax(axis=axis % len(before), log=node.op_type == "LogSoftmax")
        case "Sigmoid":
            step = Sigmoid()
        case "ArgMax" if not attribute(node, "select_last_index", 0):
            step = IndexOfMax(axis=attribute(node, "axis", 0) % len(before), keepdims=attribute(node, "keepdims", 1))
        case "Greater" if (threshold := array_of(node.inputs[1], 1)) is not None and threshold.size:
            step = Greater(threshold=threshold.item())
        case "Resize" if len(after) == 4:
            aligned = attribute(node, "coordinate_transformation_mode") == "align_corners"
            step = Interpolate(height=after[2], width=after[3], align_corners=aligned)
        case "Transpose":
            step = Transpose(axes=permutation(node) or [])
        case "Cast":
            step = Cast(dtype=dtype)
        case name if name in RESHAPERS:
            step = Reshape(shape=after)
    return step
