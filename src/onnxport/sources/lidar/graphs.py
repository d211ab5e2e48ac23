"""The dense parts of a LiDAR detector as ONNX graphs, with BatchNorm folded in."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxport.passes.sparse.builder import Builder, empty_graph
from onnxport.sources.lidar.layers import DenseNetwork, Layer

_OPSET = 17
"""The newest that TensorRT 8.5 reads."""


def map_graph(network: DenseNetwork) -> ir.Model:
    """For an input of [1, channels, height, width]."""
    given = _value(network.input, [1, *network.shapes[network.input]])
    return _graph(network, Builder(empty_graph([given], f"from {network.input}", _OPSET)), given)


def open_pillar_graph(network: DenseNetwork) -> ir.Model:
    """For any number of pillars, as [pillars, points, features]."""
    features, _, points = network.shapes[network.input]
    given = _value(network.input, ["N", points, features])
    op = Builder(empty_graph([given], f"from {network.input}", _OPSET))
    model = _graph(network, op, op("Unsqueeze", op("Transpose", given, perm=[2, 0, 1]), op.constant([0])))
    model.graph.outputs[0].shape = ir.Shape([1, network.shapes[network.outputs[0]][0], "N", 1])
    return model


def _value(name: str, shape: Sequence[int | str]) -> ir.Value:
    return ir.val(name, ir.DataType.FLOAT, ir.Shape(shape))


def _graph(network: DenseNetwork, op: Builder, first: ir.Value) -> ir.Model:
    values = {network.input: first}
    for layer in network.layers:
        op.scope = layer.name
        values[layer.name] = _layer(op, layer, [values[name] for name in layer.inputs], network)
    for name in network.outputs:
        value = values[name]
        value.name, value.type, value.shape = (
            name,
            ir.TensorType(ir.DataType.FLOAT),
            ir.Shape([1, *network.shapes[name]]),
        )
        op.graph.outputs.append(value)
    return ir.Model(op.graph, ir_version=8, producer_name="onnxport")


def _layer(op: Builder, layer: Layer, inputs: list[ir.Value], network: DenseNetwork) -> ir.Value:
    x = inputs[0]
    if layer.op == "concat":
        return op("Concat", *inputs, axis=1)
    if layer.weight is None:
        points = network.shapes[layer.inputs[0]][2]
        largest = op("MaxPool", x, kernel_shape=[1, points], strides=[1, points])
        if layer.op == "max of a row":
            return largest
        return op("Concat", x, op("Tile", largest, op.constant([1, 1, 1, points])), axis=1)
    is_transposed = layer.op == "deconvolution"
    weight = layer.weight.astype(np.float64)
    bias = np.zeros(weight.shape[is_transposed]) if layer.bias is None else layer.bias
    if layer.statistics:
        gain, shift, mean, variance = (each.astype(np.float64) for each in layer.statistics)
        scale = gain / np.sqrt(variance + layer.epsilon)
        weight, bias = weight * scale.reshape(-1, *[1] * (3 - is_transposed)), (bias - mean) * scale + shift
    geometry = {"kernel_shape": weight.shape[2:], "strides": [layer.stride] * 2, "pads": [layer.padding] * 4}
    constants = (op.constant(each, np.float32) for each in (weight, bias))
    y = op("ConvTranspose" if is_transposed else "Conv", x, *constants, **geometry)
    return op("Relu", y) if layer.relu else y
