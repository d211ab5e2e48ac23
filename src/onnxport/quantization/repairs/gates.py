"""Equalising channels across a SiLU or a HardSwish, which do not commute with a scale.

Both are x * gate(x). So a copy of the convolution computes s * x, and the first one only feeds the gate. That is
exact, and costs a product, and a convolution unless the first has room for twice its channels.
"""

import numpy as np
import onnx_ir as ir

from onnxport.passes.editor import Editor, attributes_of
from onnxport.passes.graph import is_op
from onnxport.processing import Array
from onnxport.quantization.activations import Activation, activation_after
from onnxport.quantization.cycles import cycles_of
from onnxport.quantization.draft import Draft
from onnxport.quantization.layers import Layer, layer_of, layers_of
from onnxport.quantization.repairs.regions import MAX_FACTOR, Region, region_around
from onnxport.quantization.rules import QuantizationRules

_CLOSED_AT = {"HardSwish": 3, "SiLU": 4}
"""Below minus this, the gate lets almost nothing through, so s * x may be clipped."""
_BELOW_ZERO = 0.5
"""The range of s * x below zero, as a share of that above."""
_MIN_GAIN = 0.01
"""What each copy must save, as a share of the whole squared error. Its share of the cycles comes on top."""


def separate_gates(onnx: ir.Model, draft: Draft) -> dict[str, float]:
    """Separate and equalise wherever that promises a gain. See `Rewrite.apply`."""
    editor = Editor(onnx)
    cycles = sum(map(cycles_of, onnx.graph)) or 1
    gains = {}
    for layer in layers_of(onnx.graph):
        activation = activation_after(layer.output)
        if not is_op(layer.node, "Conv") or layer.bias is None or not activation or activation.name not in _CLOSED_AT:
            continue
        name = str(activation.output.name)
        region = region_around(activation.output, is_written=True)
        if region is None or region.writers or name not in draft.effects or layer.name in draft.model.kept_in_float:
            continue
        factors = region.tempered(_headroom(layer, activation, draft), draft)
        is_joined = _has_room_for_a_copy(layer, draft.rules)
        price = _MIN_GAIN + (0 if is_joined else cycles_of(layer.node) / cycles)
        if (gain := _gain(layer, region, factors, draft)) > price * sum(draft.effects.values()):
            copy = _separate(layer, activation, editor)
            region.writers.append(copy)
            if is_joined:
                # Both halves get one scale, so s * x must have about the range that the gate needs.
                factors = factors * _CLOSED_AT[activation.name] / _BELOW_ZERO / (draft.parameters.ranges[name][1] or 1)
            region.scale(factors, editor)
            if is_joined:
                _join(layer, copy, editor)
            gains[name] = gain
    return gains


def _has_room_for_a_copy(layer: Layer, rules: QuantizationRules) -> bool:
    channels = layer.shape[0]
    return layer.is_dense_conv and 2 * channels <= rules.channels_at_once and channels % rules.channel_multiple == 0


def _join(layer: Layer, copy: Layer, editor: Editor) -> None:
    """Compute the layer and its copy in one convolution, and let each of the two nodes take its half."""
    assert layer.bias is not None
    assert copy.bias is not None
    weight, bias = np.concatenate([layer.weight, copy.weight]), np.concatenate([layer.bias, copy.bias])
    both = editor.add(layer.node, "Conv", layer.input, weight, bias, **attributes_of(layer.node))
    half = len(weight) // 2
    for start, node in ((0, layer.node), (half, copy.node)):
        editor.replace_op(node, "Slice", both, np.array([start]), np.array([start + half]), np.array([1]))


def _headroom(layer: Layer, activation: Activation, draft: Draft) -> Array:
    """Return how far each channel of x can be scaled up."""
    name = str(activation.output.name)
    before = draft.statistics.tensors.get(str(layer.output.name))
    after = draft.statistics.tensors[name]
    closed_at = _CLOSED_AT[activation.name]
    below = np.minimum(-before.low, closed_at) if before else np.where(after.low < 0, closed_at, 0)
    needed = np.maximum(before.high if before else after.high, below / _BELOW_ZERO).astype(np.float64)
    return np.asarray(1 / (needed / (draft.parameters.ranges[name][1] or 1)).clip(1 / MAX_FACTOR, 1))


def _gain(layer: Layer, region: Region, factors: Array, draft: Draft) -> float:
    """Estimate what is saved. s * x takes the place of x, and needs the same range."""
    names = [str(value.name) for value in (layer.output, *region.tensors) if value.name in draft.effects]
    return sum(draft.gain_from_scaling(name, factors) for name in names)


def _separate(layer: Layer, activation: Activation, editor: Editor) -> Layer:
    """Write the activation as a product of its gate and a copy of the convolution. Return that copy."""
    last = activation.nodes[-1]
    if len(activation.nodes) == 1:
        gate = editor.add(last, "HardSigmoid", layer.output, alpha=1 / 6, beta=0.5)
    else:
        gate = activation.nodes[0].outputs[0]
    linear = editor.add(last, "Conv", *layer.node.inputs, **attributes_of(layer.node))
    editor.replace_op(last, "Mul", linear, gate)
    copy = layer_of(linear.producer())
    assert copy is not None
    return copy
