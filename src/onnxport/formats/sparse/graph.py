"""A sparse network as an onnx-ir graph: libspconv's dialect, plus the operators that it lacks."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnxport.formats.sparse.geometry import Grid, Window
from onnxport.formats.sparse.network import CONVOLUTION, FEATURES, Dense, Kind, Layer, Network, Rows
from onnxport.processing import Array

DOMAIN = "com.nvidia.libspconv"
"""NVIDIA's parser ignores the domain, and with one of its own the file passes onnx's checker."""
WINDOW = ("kernel_size", "stride", "padding", "dilation")
_WEIGHT_NAMES = ("weight", "bias", "mean", "variance")


def to_graph(network: Network, metadata: Mapping[str, str], dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Model:
    """Return the network as a model with this metadata, whose weights and tensors have `dtype`."""

    def typed(name: str) -> ir.Value:
        return ir.val(name, dtype, ir.Shape(port_shape(network, name)))

    values = {FEATURES: typed(FEATURES)}
    nodes = []
    initializers = []
    for layer in network.layers:
        weights = [
            ir.val(f"{layer.name}.{role}", const_value=ir.tensor(weight.astype(dtype.numpy(), order="C")))
            for role, weight in zip(_WEIGHT_NAMES, layer.weights, strict=False)
        ]
        initializers += weights
        values[layer.name] = typed(layer.name)
        inputs = [values[name] for name in layer.inputs] + weights
        attributes = _attributes(layer, network)
        nodes.append(
            ir.node(layer.op, inputs, attributes, domain=DOMAIN, outputs=[values[layer.name]], name=layer.name)
        )
    outputs = [values[name] for name in network.outputs]
    opsets = {"": 11, DOMAIN: 1}
    graph = ir.Graph(
        [values[FEATURES]], outputs, nodes=nodes, initializers=initializers, opset_imports=opsets, name="backbone"
    )
    return ir.Model(
        graph, ir_version=6, producer_name="onnxport", metadata_props={**metadata, **grid_metadata(network)}
    )


def grid_metadata(network: Network) -> dict[str, str]:
    """Return the metadata from which `from_graph` learns the grid and the input."""
    return {
        "grid": ",".join(map(str, network.grid)),
        "coordinate_order": network.order,
        "input_channels": str(network.channels),
    }


def port_shape(network: Network, name: str) -> list[int | str]:
    """Return the ONNX shape of a tensor. The number of rows of a sparse one is a dynamic dimension."""
    shape = network.shapes[name]
    if isinstance(shape, Dense):
        return list(shape.shape)
    return [f"{name}_sites" if shape.sites.parent else "N", shape.channels]


def _attributes(layer: Layer, network: Network) -> dict[str, Any]:
    before, after = network.shapes[layer.inputs[0]], network.shapes[layer.name]
    derived: dict[str, Any] = {}
    if isinstance(before, Rows) and isinstance(after, Dense):
        derived = {"input_spatial_shape": before.sites.grid, "output_shape": after.shape, "format": network.order}
    elif layer.op == CONVOLUTION and isinstance(before, Rows) and isinstance(after, Rows):
        window = layer.window
        derived = dict(zip(WINDOW, (window.kernel, window.stride, window.padding, window.dilation), strict=True))
        derived |= {"subm": int(layer.kind == "submanifold"), "inverse": int(layer.kind == "inverse")}
        # NVIDIA's parser ignores the rest, but the open reimplementations of libspconv read some.
        derived |= {"ndim": 3, "groups": 1, "transposed": 0, "output_padding": [0, 0, 0]}
        derived |= {"in_channels": before.channels, "out_channels": after.channels}
        derived |= {"input_spatial_shape": before.sites.grid, "output_spatial_shape": after.sites.grid}
    return layer.attributes | derived


def from_graph(model: ir.Model) -> Network:
    """The inverse of `to_graph`. The metadata gives the grid."""
    metadata = model.metadata_props
    grid: Grid = tuple(map(int, metadata["grid"].split(",")))
    network = Network(grid, "xyz" if metadata["coordinate_order"] == "xyz" else "zyx", int(metadata["input_channels"]))
    for node in model.graph:
        values = [value for value in node.inputs if value]
        inputs = tuple(FEATURES if v.is_graph_input() else str(v.name) for v in values if v.const_value is None)
        weights = tuple(v.const_value.numpy().astype("float32") for v in values if v.const_value is not None)
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        network.add(layer_of(node.op_type, str(node.outputs[0].name), inputs, weights, attributes))
    network.outputs = [str(value.name) for value in model.graph.outputs]
    return network


def layer_of(
    op: str, name: str, inputs: tuple[str, ...], weights: tuple[Array, ...], attributes: dict[str, Any]
) -> Layer:
    """Make a layer from a node's parts. A convolution gets its kind and its window from the attributes."""
    if op != CONVOLUTION:
        return Layer(op, name, inputs, weights, attributes)
    kind: Kind = "strided"
    if attributes.get("inverse"):
        kind = "inverse"
    elif attributes.get("subm"):
        kind = "submanifold"
    return Layer(op, name, inputs, weights, attributes, kind, Window(*(tuple(attributes[key]) for key in WINDOW)))
