"""Which tensors of a graph a runtime rounds, and which of them share a scale."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, operand
from onnxport.passes.graph import is_op, varying_values
from onnxport.quantization.activations import activation_after
from onnxport.quantization.kernels import inside_gelu, inside_layer_norm
from onnxport.quantization.layers import Layer, layer_of, layers_of
from onnxport.quantization.rules import QuantizationRules, Rounding

_MOVES_VALUES = (
    "DepthToSpace",
    "Expand",
    "Flatten",
    "Gather",
    "GlobalMaxPool",
    "Identity",
    "MaxPool",
    "Reshape",
    "Slice",
    "SpaceToDepth",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
)


@dataclass(frozen=True)
class Placement:
    layers: list[Layer]
    """Those whose weights become integers."""
    owners: dict[ir.Value, ir.Value]
    """For each tensor that is rounded, in graph order: the one whose range gives its scale."""

    @property
    def scaled(self) -> list[ir.Value]:
        """The tensors that have a range of their own. Rounding the others adds no error."""
        return [value for value, owner in self.owners.items() if value is owner]


def place(graph: ir.Graph, rules: QuantizationRules, in_float: Collection[str] = ()) -> Placement:
    """Apply a runtime's rules to a graph with inferred types. The nodes named in `in_float` are not quantised."""
    layers = [layer for layer in layers_of(graph) if layer.name not in in_float]
    varying = varying_values(graph)
    floats = [
        value
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs))
        if value in varying and value.dtype == ir.DataType.FLOAT and value.name
    ]
    if rules.rounding is Rounding.EVERY_TENSOR:
        wanted = {value for value in floats if _touches_integers(value, in_float)} - _inside_kernels(floats, rules)
    else:
        wanted = {layer.input for layer in layers}
        if rules.rounding is Rounding.AROUND_LAYERS:
            wanted.update(result_of(layer, rules) for layer in layers)
    rounded = [value for value in floats if value in wanted]
    if rules.rounding is Rounding.INSIDE_LAYERS:
        return Placement(layers, {value: value for value in rounded})
    return Placement(layers, _owners(rounded, rules))


def result_of(layer: Layer, rules: QuantizationRules) -> ir.Value:
    """Return the first tensor after the layer that the runtime stores: its output, or that of a fused activation."""
    activation = activation_after(layer.output)
    return activation.output if activation and activation.name in rules.fused else layer.output


def _touches_integers(value: ir.Value, in_float: Collection[str]) -> bool:
    """Whether a quantised node writes or reads the value."""
    return any(node is not None and node.name not in in_float for node in (value.producer(), *value.consumers()))


def _inside_kernels(values: list[ir.Value], rules: QuantizationRules) -> set[ir.Value]:
    inside: set[ir.Value] = set()
    for value in values:
        if activation := activation_after(value):
            if activation.name in rules.single_kernels:
                inside.update(node.outputs[0] for node in activation.nodes[:-1])
            if activation.name in rules.fused and layer_of(value.producer()):
                inside.add(value)
        if (node := value.producer()) and "Gelu" in rules.single_kernels:
            inside.update(inside_gelu(node))
        if node and "LayerNorm" in rules.single_kernels:
            inside.update(inside_layer_norm(node))
    return inside


def _owners(rounded: list[ir.Value], rules: QuantizationRules) -> dict[ir.Value, ir.Value]:
    """Give a tensor that only moves values the scale of its input, and a part of a Concat that of the whole."""
    owners: dict[ir.Value, ir.Value] = {}
    for value in rounded:
        owners[value] = value
        sources = {owners.get(source) for source in _moved_from(value, rules)}
        if len(sources) == 1 and (source := sources.pop()):
            owners[value] = source
    # A part that only the Concat reads would be rounded twice with a scale of its own.
    for value in reversed(rounded):
        if rules.fixed_range(value):
            continue
        readers = value.consumers()
        if owners[value] is value and len(readers) == 1 and is_op(readers[0], "Concat") and not value.is_graph_output():
            owners[value] = owners.get(readers[0].outputs[0], value)
    return owners


def _moved_from(value: ir.Value, rules: QuantizationRules) -> list[ir.Value]:
    """Return the tensors whose values this one holds unchanged. The list is empty if it is computed."""
    node = value.producer()
    if node is None:
        return []
    if is_op(node, "Concat"):
        return [part for part in node.inputs if part]
    if is_op(node, *rules.keeps_scale):
        return [operand(node)]
    is_nearest = is_op(node, "Resize") and attribute(node, "mode", "nearest") == "nearest"
    return (
        [operand(node)] if is_op(node, *_MOVES_VALUES) or is_nearest or _pads_with_zeros(node) or _selects(node) else []
    )


def _selects(node: ir.Node) -> bool:
    """Whether the node is a convolution in which each output is one of the inputs."""
    weight = array_of(node.inputs[1]) if is_op(node, "Conv") and input_of(node, 2) is None else None
    if weight is None:
        return False
    rows = weight.reshape(len(weight), -1)
    return bool((np.count_nonzero(rows, 1) == 1).all() and (rows.sum(1) == 1).all())


def _pads_with_zeros(node: ir.Node) -> bool:
    if not is_op(node, "Pad"):
        return False
    filling = array_of(input_of(node, 2))
    return input_of(node, 2) is None or (filling is not None and not filling.any())
