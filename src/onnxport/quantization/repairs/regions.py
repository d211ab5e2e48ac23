"""Tensors whose channels can be scaled without changing what the graph computes.

The convolutions that write them take the factors, and those that read them the inverse. That is exact where only
operators with f(s * x) = s * f(x) lie in between.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, integers, operand, rank_of, size_along, tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op
from onnxport.processing import Array
from onnxport.quantization.draft import Draft
from onnxport.quantization.layers import Layer, layer_of

MAX_FACTOR = 256
_KEEPS_SCALE = ("Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize")
_POWERS = (1, 0.75, 0.5, 0.25)
_PEAK_TO_RMS = 6


@dataclass
class Region:
    tensors: list[ir.Value] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    products: list[ir.Node] = field(default_factory=list)
    """Products with a gate for each channel, as in squeeze-and-excitation, whose gates take the inverse."""

    def tempered(self, factors: Array, draft: Draft) -> Array:
        """Return the power of the factors that does least harm at the outputs of the readers.

        A dense convolution pays with its weights, which share a scale across its input channels.
        """
        readers = [each for each in self.readers if each.is_dense_conv and each.input.name in draft.effects]
        weights = [np.abs(each.weight).reshape(*each.shape[:2], -1) for each in readers]

        def noise(factors: Array) -> float:
            total = 0.0
            for layer, weight in zip(readers, weights, strict=True):
                tensor = draft.statistics.tensors[str(layer.input.name)]
                peaks = (tensor.high - tensor.low) * factors
                weight = weight / factors[:, None]
                of_inputs = np.square(weight).sum() * np.square(peaks.max() / 255)
                steps = weight.max((1, 2)) / draft.rules.max_weight
                of_weights = np.square(steps).sum() * weight.shape[2] * np.square(peaks / _PEAK_TO_RMS).sum()
                total += np.log(of_inputs + of_weights + 1e-30)
            return total

        return min((factors**power for power in _POWERS), key=noise)

    def scale(self, factors: Array, editor: Editor) -> None:
        """Multiply each channel of the tensors by its factor."""
        for layer in self.writers:
            assert layer.bias is not None
            layer.set_weights(editor, (layer.weight.T * factors).T, layer.bias * factors)
        for layer in self.readers:
            by_group = layer.weight.reshape(layer.groups, -1, layer.shape[1], int(np.prod(layer.shape[2:])))
            layer.set_weights(editor, (by_group / factors.reshape(layer.groups, 1, -1, 1)).reshape(layer.shape))
        for node in self.products:
            index = 1 if node.inputs[0] in self.tensors else 0
            # As a depthwise convolution, so that each factor has a scale of its own.
            kernel = [1] * ((rank_of(node.outputs[0]) or 0) - 2)
            inverse = (1 / factors).astype(np.float32).reshape(-1, 1, *kernel)
            gate = editor.add(node, "Conv", node.inputs[index], inverse, group=len(factors), kernel_shape=kernel)
            node.replace_input_with(index, gate)


def region_around(start: ir.Value, *, is_written: bool = False, ends_at_gates: bool = False) -> Region | None:
    """Return the region of this tensor, or None if it reaches a node that cannot take the factors.

    With `is_written`, the caller takes care of the node that writes `start`.
    """
    region, pending, channels = Region(), [start], size_along(start, 1)
    while pending:
        value = pending.pop()
        if value in region.tensors:
            continue
        producer = value.producer()
        if producer is None or value.is_graph_output() or not channels or size_along(value, 1) != channels:
            return None
        region.tensors.append(value)
        if value is not start or not is_written:
            if (layer := layer_of(producer)) and is_op(producer, "Conv") and layer.bias is not None:
                region.writers.append(layer)
            elif inputs := _scaled_inputs(producer):
                pending += inputs
            else:
                return None
        for reader in value.consumers():
            if reader.graph is not value.graph:
                return None
            if (layer := layer_of(reader)) and is_op(reader, "Conv"):
                region.readers.append(layer)
            elif value not in _scaled_inputs(reader):
                return None
            elif ends_at_gates and _has_channel_gate(reader, channels):
                region.products.append(reader)
            else:
                pending.append(reader.outputs[0])
    return None if any(node.outputs[0] in region.tensors for node in region.products) else region


def _has_channel_gate(node: ir.Node, channels: int) -> bool:
    one_each = [channels, *[1] * ((rank_of(node.outputs[0]) or 0) - 2)]
    gates = [value for value in node.inputs if value and value.shape is not None and _is_gate(value)]
    return is_op(node, "Mul") and any(list(value.shape or ())[1:] == one_each for value in gates)


def _is_gate(value: ir.Value) -> bool:
    return is_op(value.producer(), "Sigmoid", "HardSigmoid")


def _scaled_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs whose channels must be scaled to scale the output's. None of them means that it cannot be."""
    if is_op(node, "PRelu") and tensor_of(node.inputs[1]) is None:
        return []
    if (is_op(node, *_KEEPS_SCALE) and len(node.outputs) == 1) or _is_spatial_mean(node):
        return [operand(node)]
    if not is_op(node, "Add", "Mul"):
        return []
    inputs = [operand(node), operand(node, 1)]
    if is_op(node, "Mul"):
        inputs = [value for value in inputs if not _is_gate(value)]
        if len(inputs) != 1:
            return []
    return inputs if all(rank_of(value) == rank_of(node.outputs[0]) for value in inputs) else []


def _is_spatial_mean(node: ir.Node) -> bool:
    if not is_op(node, "ReduceMean") or not attribute(node, "keepdims", 1) or not (rank := rank_of(operand(node))):
        return False
    return min((axis % rank for axis in integers(node, "axes", 1) or []), default=0) > 1
