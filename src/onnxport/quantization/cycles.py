"""A rough cost of each node, to weigh what a repair or a wider format gains against what it costs."""

import math

import onnx_ir as ir

from onnxport.passes.constants import static_shape
from onnxport.passes.macs import macs_of
from onnxport.quantization.activations import activation_after
from onnxport.quantization.layers import layer_of

_MACS_PER_CYCLE = 1024
_VALUES_PER_CYCLE = 16
"""These are about those of a small NPU. Only the ratios between layers matter."""


def cycles_of(node: ir.Node) -> float:
    """Estimate the cycles of a node: for its arithmetic, or for moving its tensors if that takes longer."""
    values = sum(math.prod(static_shape(value) or [1]) for value in (*node.inputs, *node.outputs))
    if layer_of(node):
        return max(macs_of(node) / _MACS_PER_CYCLE, values / _VALUES_PER_CYCLE)
    is_activation = any(value and activation_after(value) for value in node.inputs)
    return 0 if is_activation else values / _VALUES_PER_CYCLE
