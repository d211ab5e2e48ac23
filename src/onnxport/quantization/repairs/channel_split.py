"""Splitting a convolution, its activation and the depthwise convolution after it into branches by channel range.

Each branch gets scales of its own. It is exact for any activation function. A depthwise convolution sums only a few
values, so it does not average away the rounding of a small channel.
"""

import math
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import operand
from onnxport.passes.editor import Editor, attributes_of
from onnxport.processing import Array
from onnxport.quantization.activations import Activation, activation_after
from onnxport.quantization.draft import Draft
from onnxport.quantization.layers import Layer, layer_of, layers_of

_NOT_SCALABLE = ("Clip", "SiLU", "HardSwish", "Gelu")
_MAX_BRANCHES = 4
_MAX_CUTS = 24
_MIN_GAIN = 0.04
"""What each further branch must save, as a share of the whole squared error. It costs cycles."""


@dataclass(frozen=True)
class _Block:
    conv: Layer
    activation: Activation
    depthwise: Layer


def split_channels(onnx: ir.Model, draft: Draft) -> dict[str, float]:
    """Split wherever that promises a gain. See `Rewrite.apply`."""
    editor = Editor(onnx)
    gains = {}
    for layer in layers_of(onnx.graph):
        if layer.node.graph is None or layer.name in draft.model.kept_in_float or (block := _block_at(layer)) is None:
            continue
        groups, gain = _groups(block, draft)
        if len(groups) > 1:
            gains[str(block.activation.output.name)] = gain
            _split(block, groups, draft.rules.channel_multiple, editor)
    return gains


def _block_at(conv: Layer) -> _Block | None:
    activation = activation_after(conv.output)
    if not conv.is_dense_conv or conv.bias is None or activation is None or activation.name not in _NOT_SCALABLE:
        return None
    readers = activation.output.consumers()
    depthwise = layer_of(readers[0]) if len(readers) == 1 and not activation.output.is_graph_output() else None
    if depthwise is None or not depthwise.is_depthwise or depthwise.bias is None:
        return None
    return _Block(conv, activation, depthwise) if depthwise.node.graph is conv.node.graph else None


def _groups(block: _Block, draft: Draft) -> tuple[list[Array], float]:
    """Return the channels of each branch, and the estimated fall of the effects."""
    names = [str(value.name) for value in (block.conv.output, block.activation.output) if value.name in draft.effects]
    if not names or len((last := draft.statistics.tensors[names[-1]]).high) != block.conv.shape[0]:
        return [], 0
    order = np.argsort(last.high - last.low, kind="stable")

    def effect(channels: Array) -> float:
        total = 0.0
        for name in names:
            tensor, (low, high) = draft.statistics.tensors[name], draft.parameters.ranges[name]
            width = min(tensor.high[channels].max(), high) - max(tensor.low[channels].min(), low)
            share = tensor.sensitivity[channels].sum() / (tensor.sensitivity.sum() or 1)
            total += draft.effects[name] * share * (width / (high - low or 1)) ** 2
        return total

    ends = np.unique(np.linspace(0, len(order), _MAX_CUTS + 1).astype(int)).tolist()
    effects = {(start, end): effect(order[start:end]) for start, end in combinations(ends, 2)}
    price = _MIN_GAIN * sum(draft.effects.values())
    choices = [(0, *cuts, len(order)) for count in range(_MAX_BRANCHES) for cuts in combinations(ends[1:-1], count)]
    best = min(choices, key=lambda bounds: sum(effects[span] + price for span in pairwise(bounds)))
    gain = effects[0, len(order)] - sum(effects[span] for span in pairwise(best))
    return [order[start:end] for start, end in pairwise(best)], gain


def _split(block: _Block, groups: list[Array], multiple: int, editor: Editor) -> None:
    """Add the branches, join them, and put the channels back in their order."""
    # A layer's activation is rounded only after it, and needs no range for what it cuts off.
    after = activation_after(block.depthwise.output)
    after = after if after and after.function else None
    last = after.nodes[-1] if after else block.depthwise.node
    branches, places = [], np.zeros(block.conv.shape[0], int)
    width = 0
    for channels in groups:
        count = multiple * math.ceil(len(channels) / multiple)
        value = _part_of(block.conv, block.conv.input, channels, count, last, editor)
        value = _repeated(block.activation, value, last, editor)
        value = _part_of(block.depthwise, value, channels, count, last, editor)
        branches.append(_repeated(after, value, last, editor) if after else value)
        places[channels] = width + np.arange(len(channels))
        width += count
    joined = editor.add(last, "Concat", *branches, axis=1)
    selection = np.eye(width, dtype=np.float32)[places]
    result = last.outputs[0]
    readers = [layer_of(node) for node in result.consumers()]
    if result.is_graph_output() or not all(layer and layer.is_dense_conv for layer in readers):
        kernel = [1] * (len(block.conv.shape) - 2)
        editor.replace_op(last, "Conv", joined, selection.reshape(*selection.shape, *kernel), kernel_shape=kernel)
        return
    for layer in filter(None, readers):
        layer.set_weights(editor, np.einsum("oc...,cw->ow...", layer.weight, selection))
    editor.replace_with_producer(last, joined)


def _part_of(layer: Layer, data: ir.Value, channels: Array, count: int, before: ir.Node, editor: Editor) -> ir.Value:
    """Add a copy of the convolution that computes only these output channels, and zeros up to `count` channels."""
    assert layer.bias is not None
    weight, bias = np.zeros((count, *layer.shape[1:]), np.float32), np.zeros(count, np.float32)
    weight[: len(channels)], bias[: len(channels)] = layer.weight[channels], layer.bias[channels]
    others = attributes_of(layer.node, without=["group"])
    return editor.add(before, "Conv", data, weight, bias, group=count if layer.is_depthwise else 1, **others)


def _repeated(activation: Activation, data: ir.Value, before: ir.Node, editor: Editor) -> ir.Value:
    """Add a copy of the activation function on `data`."""
    copies: dict[ir.Value | None, ir.Value] = {operand(activation.nodes[0]): data}
    for node in activation.nodes:
        inputs = [copies.get(value, value) for value in node.inputs]
        copies[node.outputs[0]] = editor.add(before, node.op_type, *inputs, **attributes_of(node))
    return copies[activation.output]
