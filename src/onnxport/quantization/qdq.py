"""Writing a quantised graph as ONNX, with a QuantizeLinear and a DequantizeLinear wherever the runtime rounds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxport.core.arrays import finite
from onnxport.passes.constants import tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op
from onnxport.processing import Array
from onnxport.quantization.kernels import layer_norm_readers
from onnxport.quantization.layers import LAYERS, Layer, set_input
from onnxport.quantization.placement import place
from onnxport.quantization.rules import QuantizationRules, Rounding

Range = tuple[float, float]
_MAX_BIAS = 1 << 30
_MIN_SCALE = 1e-12
_WEIGHS_ITS_INPUT = (*LAYERS, "BatchNormalization", "InstanceNormalization", "LayerNormalization")
"""The first two inputs of these are multiplied, and the third is a bias."""
_FIRST_SETTING = {"BatchNormalization": 3, "Clip": 1, "Dropout": 1, "NonMaxSuppression": 2, "Pad": 1, "Resize": 1}
"""From this input on, the constants of an operator are settings, which stay floats."""


@dataclass(frozen=True)
class RoundedWeights:
    levels: Array
    """int8, in the shape of the weight."""
    scales: Array
    """One for each output channel, in a shape that broadcasts to the weight's."""
    bias: Array | None
    """In float."""


@dataclass(frozen=True)
class Parameters:
    """All that calibration decides."""

    owners: Mapping[str, str]
    """`Placement.owners`, by name."""
    ranges: Mapping[str, Range]
    """By the name of the owner."""
    weights: Mapping[str, RoundedWeights] = field(default_factory=dict)
    """By the name of the layer. The weights of other layers are rounded to the nearest integer."""

    def range_of(self, value: ir.Value) -> Range:
        return self.ranges[self.owners[str(value.name)]]


def scale_and_zero_point(low: Array | float, high: Array | float, rules: QuantizationRules) -> tuple[Array, Array]:
    """Return the grid for a range, which must hold 0. The arguments may be arrays of many ranges."""
    lowest, highest = rules.levels
    if rules.symmetric:
        high = np.maximum(high, np.negative(low))
        low = -high
    width = np.subtract(high, low)
    scale = np.where(width > 0, np.maximum(width / (highest - lowest), _MIN_SCALE), 1.0)
    return scale, np.zeros_like(scale) if rules.symmetric else np.rint(lowest - low / scale)


def weight_scales(layer: Layer, input_scale: float, rules: QuantizationRules) -> Array:
    """Return the scale of each output channel, in a shape that broadcasts to the weight's."""
    others = tuple(axis for axis in range(len(layer.shape)) if axis != layer.output_axis)
    scales = np.abs(layer.weight).max(others, keepdims=True) / rules.max_weight
    if (bias := layer.bias) is not None:  # The bias has the product of both scales, and must fit into 32 bits.
        scales = np.maximum(scales, np.abs(bias).reshape(scales.shape) / (input_scale * _MAX_BIAS))
    if rules.scale_for_each_group and layer.groups > 1 and layer.output_axis == 0:
        scales = scales.reshape(layer.groups, -1).max(1).repeat(len(scales) // layer.groups).reshape(scales.shape)
    # A channel of zeros takes any scale, and a usual one upsets no compiler.
    return np.where(scales > 0, np.maximum(scales, _MIN_SCALE), scales.max() or 1).astype(np.float32)


def nearest_weights(layer: Layer, input_scale: float, rules: QuantizationRules) -> RoundedWeights:
    scales = weight_scales(layer, input_scale, rules)
    return RoundedWeights(np.rint(layer.weight / scales).astype(np.int8), scales, layer.bias)


def write_qdq(
    onnx: ir.Model, rules: QuantizationRules, parameters: Parameters, in_float: Collection[str] = ()
) -> ir.Model:
    """Return a copy of the float graph in the QDQ form. The nodes named in `in_float` stay as they are."""
    onnx = onnx.clone()
    graph, editor = onnx.graph, Editor(onnx)
    placement = place(graph, rules, in_float)
    grids = {value: _grid_of(value, owner, parameters, rules) for value, owner in placement.owners.items()}
    if rules.rounds_constants:
        quantized = {layer.node for layer in placement.layers}
        for node in list(graph):
            is_rounded = node.name not in in_float and any(value in grids for value in (*node.inputs, *node.outputs))
            if is_rounded and node not in quantized:
                _write_constants(node, grids, rules, editor)
    wide = set(in_float)
    if "LayerNorm" in rules.single_kernels:  # That kernel computes in floats.
        wide.update(str(reader.name) for node in graph for reader in layer_norm_readers(node))
    readers: dict[ir.Value, list[ir.Node]] = {}
    for layer in placement.layers:
        readers.setdefault(layer.input, []).append(layer.node)
        input_scale = float(np.float32(grids[layer.input][0])) if layer.input in grids else None
        rounded = parameters.weights.get(layer.name) or nearest_weights(layer, input_scale or 1, rules)
        _write_weights(layer, rounded, input_scale, editor)
    for value, (scale, zero_point) in grids.items():
        grid = (scale.astype(np.float32), zero_point.astype(rules.activation_type.numpy()))
        pair = _write_pair(value, grid, readers[value] if rules.rounding is Rounding.INSIDE_LAYERS else None, editor)
        if rules.separate_readers:
            _separate_readers(pair, wide, editor)
    return onnx


def _grid_of(value: ir.Value, owner: ir.Value, parameters: Parameters, rules: QuantizationRules) -> tuple[Array, Array]:
    if fixed := rules.fixed_range(owner):
        return scale_and_zero_point(*fixed, rules)
    low, high = parameters.range_of(value)
    if is_op(owner.producer(), "Clip"):  # It has limits of its own.
        return scale_and_zero_point(low, high, rules)
    return scale_and_zero_point(rules.headroom * low, rules.headroom * high, rules)


def _write_weights(layer: Layer, rounded: RoundedWeights, input_scale: float | None, editor: Editor) -> None:
    node, axis = layer.node, layer.output_axis
    scales = rounded.scales.reshape(() if axis is None else -1)
    along = {} if axis is None else {"axis": axis}
    weight = editor.add(node, "DequantizeLinear", rounded.levels, scales, np.zeros(scales.shape, np.int8), **along)
    set_input(node, 1, weight)
    if rounded.bias is not None and input_scale:
        scales = scales * np.float32(input_scale)
        levels = np.rint(rounded.bias / scales.astype(np.float64)).clip(-2 * _MAX_BIAS + 1, 2 * _MAX_BIAS - 1)
        zeros = np.zeros(scales.shape, np.int32)
        set_input(node, 2, editor.add(node, "DequantizeLinear", levels.astype(np.int32), scales, zeros, axis=0))


def _write_constants(
    node: ir.Node, grids: Mapping[ir.Value, tuple[Array, Array]], rules: QuantizationRules, editor: Editor
) -> None:
    """Round the float constants of a node that is no layer. Each has one scale."""
    scales = [grids[value][0] if value and value in grids else None for value in node.inputs]
    weight_rules = replace(rules, activation_type=ir.DataType.UINT8)
    for index, value in enumerate(node.inputs[: _FIRST_SETTING.get(node.op_type)]):
        if (tensor := tensor_of(value)) is None or tensor.dtype != ir.DataType.FLOAT:
            continue
        array = tensor.numpy()
        own = weight_rules if is_op(node, *_WEIGHS_ITS_INPUT) else rules
        scale, zero_point = scale_and_zero_point(finite(array).min(initial=0), finite(array).max(initial=0), own)
        if own is weight_rules and index == 2 and scales[0] and scales[1]:
            own = replace(own, activation_type=ir.DataType.INT32)
            scale = np.asarray(np.float32(scales[0]) * np.float32(scales[1]), np.float64)
            zero_point = np.zeros(())
        scales[index] = scale
        levels = (np.rint(array / scale) + zero_point).clip(*own.levels)
        integers = [np.asarray(each, own.activation_type.numpy()) for each in (levels, zero_point)]
        set_input(node, index, editor.add(node, "DequantizeLinear", integers[0], scale.astype(np.float32), integers[1]))


def _write_pair(value: ir.Value, grid: tuple[Array, Array], readers: list[ir.Node] | None, editor: Editor) -> ir.Node:
    """Round `value` for these readers, or with None for all. Return the DequantizeLinear."""
    graph, producer = editor.model.graph, value.producer()
    uses = [use for use in value.uses() if readers is None or use.node in readers]
    constants = [editor.constant(producer or graph[0], each) for each in grid]
    integers = ir.val(editor.name(f"{value.name}_integers"), ir.DataType.from_numpy(grid[1].dtype), value.shape)
    rounded = ir.val(editor.name(f"{value.name}_rounded"), ir.DataType.FLOAT, value.shape)
    pair = [
        ir.node("QuantizeLinear", [value, *constants], outputs=[integers], name=editor.name(f"{value.name}_Q")),
        ir.node("DequantizeLinear", [integers, *constants], outputs=[rounded], name=editor.name(f"{value.name}_DQ")),
    ]
    if producer:
        graph.insert_after(producer, pair)
    else:
        graph.insert_before(graph[0], pair)
    for node, index in uses:
        node.replace_input_with(index, rounded)
    if readers is None and producer:
        take_over_output(value, rounded, editor)
    return pair[1]


def _separate_readers(dequantize: ir.Node, in_float: Collection[str], editor: Editor) -> None:
    """Copy the node, until no copy has both wide and integer readers, or both readers and an output of the graph."""
    rounded = dequantize.outputs[0]
    wide = [use for use in rounded.uses() if use.node.name in in_float]
    groups = [group for group in ([use for use in rounded.uses() if use not in wide], wide) if group]
    for uses in groups if rounded.is_graph_output() else groups[1:]:
        copy = ir.val(editor.name(f"{rounded.name}_copy"), rounded.dtype, rounded.shape)
        name = editor.name(f"{dequantize.name}_copy")
        dequantize.append(ir.node("DequantizeLinear", dequantize.inputs, outputs=[copy], name=name))
        for node, index in uses:
            node.replace_input_with(index, copy)


def take_over_output(value: ir.Value, rounded: ir.Value, editor: Editor) -> None:
    """If `value` is an output of the graph, put `rounded` in its place, under its name."""
    outputs = editor.model.graph.outputs
    if value.is_graph_output():
        value.name, rounded.name = editor.name(f"{value.name}_float"), value.name
        for index, output in enumerate(outputs):
            if output is value:
                outputs[index] = rounded
