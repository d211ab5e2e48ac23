"""The dense parts of a LiDAR detector as ONNX graphs, with BatchNorm folded in."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxport.passes.tape import OpTape, start_graph
from onnxport.sources.lidar.layers import DenseNetwork, Layer

_OPSET = 17
"""The newest that TensorRT 8.5 reads."""
_WIDEST_POOL = 7


def map_graph(network: DenseNetwork) -> ir.Model:
    """For an input of [1, channels, height, width]."""
    op = _start(network, [1, *network.shapes[network.input]])
    return _finish(network, op, _layers(network, op, op.graph.inputs[0]), None)


def open_pillar_graph(network: DenseNetwork) -> ir.Model:
    """For any number of pillars, as [pillars, points, features]."""
    features, _, points = network.shapes[network.input]
    op = _start(network, ["N", points, features])
    first = op.Unsqueeze(op.Transpose(op.graph.inputs[0], perm=[2, 0, 1]), [0])
    # onnxruntime's Conv refuses a frame without pillars, so there is always one more.
    (padded,) = _layers(network, op, op.Pad(first, [0, 0, 0, 0, 0, 0, 1, 0]))
    return _finish(network, op, [op.Slice(padded, [0], [-1], [2])], ["N", 1])


def fixed_pillar_graph(network: DenseNetwork, rows: int, per_row: int) -> ir.Model:
    """For pillars side by side, as [1, features, rows, per_row * points]."""
    features, _, points = network.shapes[network.input]
    op = _start(network, [1, features, rows, per_row * points])
    return _finish(network, op, _layers(network, op, op.graph.inputs[0]), [rows, per_row])


def _start(network: DenseNetwork, shape: Sequence[int | str]) -> OpTape:
    given = ir.val(network.input, ir.DataType.FLOAT, ir.Shape(shape))
    return start_graph(f"from {network.input}", [given], _OPSET)


def _layers(network: DenseNetwork, op: OpTape, first: ir.Value) -> list[ir.Value]:
    values = {network.input: first}
    for layer in network.layers:
        op.scope = layer.name
        values[layer.name] = _layer(op, layer, [values[name] for name in layer.inputs], network)
    return [values[name] for name in network.outputs]


def _finish(network: DenseNetwork, op: OpTape, results: list[ir.Value], plane: Sequence[int | str] | None) -> ir.Model:
    """`plane` is that of the outputs, where it is not the network's own."""
    for name, value in zip(network.outputs, results, strict=True):
        channels, *own = network.shapes[name]
        value.name, value.type = name, ir.TensorType(ir.DataType.FLOAT)
        value.shape = ir.Shape([1, channels, *(plane or own)])
        op.graph.outputs.append(value)
    return ir.Model(op.graph, ir_version=8, producer_name="onnxport")


def _largest_of_each(op: OpTape, x: ir.Value, points: int) -> ir.Value:
    """In steps that an NPU takes as they are."""
    while points > 1:
        size = next((size for size in range(_WIDEST_POOL, 1, -1) if points % size == 0), points)
        x, points = op.MaxPool(x, kernel_shape=[1, size], strides=[1, size]), points // size
    return x


def _layer(op: OpTape, layer: Layer, inputs: list[ir.Value], network: DenseNetwork) -> ir.Value:
    x = inputs[0]
    if layer.op == "concat":
        return op.Concat(*inputs, axis=1)
    if layer.weight is None:
        points = network.shapes[layer.inputs[0]][2]
        largest = _largest_of_each(op, x, points)
        if layer.op == "max of a row":
            return largest
        no_region, scales = np.zeros(0, np.float32), np.array([1, 1, 1, points], np.float32)
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Concat(x, op.Resize(largest, no_region, scales, **modes), axis=1)
    is_transposed = layer.op == "deconvolution"
    weight = layer.weight.astype(np.float64)
    bias = np.zeros(weight.shape[is_transposed]) if layer.bias is None else layer.bias
    if layer.statistics:
        gain, shift, mean, variance = (each.astype(np.float64) for each in layer.statistics)
        scale = gain / np.sqrt(variance + layer.epsilon)
        weight, bias = weight * scale.reshape(-1, *[1] * (3 - is_transposed)), (bias - mean) * scale + shift
    geometry = {"kernel_shape": weight.shape[2:], "strides": [layer.stride] * 2, "pads": [layer.padding] * 4}
    convolution = op.ConvTranspose if is_transposed else op.Conv
    y = convolution(x, weight, bias, **geometry)
    return op.Relu(y) if layer.relu else y
