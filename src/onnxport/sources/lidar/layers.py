"""The dense parts of a LiDAR detector: a list of layers, its forward pass in NumPy, and its ONNX graph."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxport.errors import OnnxportError
from onnxport.passes.tape import OpTape, start_graph
from onnxport.processing import Array, Tensors
from onnxport.sources.lidar.weights import NORM, Weights

Shape = tuple[int, int, int]
"""Channels, height and width. Pillars have one row each, with their points along it."""
_OPSET = 17
"""The newest that TensorRT 8.5 reads."""
_MAX_POOL_WIDTH = 7


@dataclass(frozen=True)
class Norm:
    """A BatchNorm behind a layer."""

    key: str
    epsilon: float


@dataclass(frozen=True, eq=False)
class Layer:
    op: Literal["convolution", "deconvolution", "concat", "max of a row", "append the max"]
    name: str
    """The name of the layer, and of its output."""
    inputs: tuple[str, ...]
    weight: Array | None = None
    """[out, in, k, k], or [in, out, k, k] for a deconvolution, whose stride is its kernel."""
    bias: Array | None = None
    statistics: tuple[Array, ...] = ()
    """A BatchNorm's scale, shift, mean and variance."""
    epsilon: float = 0
    relu: bool = False
    stride: int = 1
    padding: int = 0


class DenseNetwork:
    """A list of layers that is built from a checkpoint, and that runs in NumPy with nothing fused.

    Each method adds a layer after the tensor `x`, and returns the name of its output. It takes the weights under `key`,
    and holds them to the shape that `width` output channels need.
    """

    def __init__(self, weights: Weights, source: str, shape: Shape) -> None:
        self.weights, self.input = weights, source
        self.layers: list[Layer] = []
        self.shapes = {source: shape}
        self.outputs: list[str] = []

    def convolution(
        self, key: str, x: str, width: int, norm: Norm, *, kernel: int = 3, stride: int = 1, bias: bool = False
    ) -> str:
        """Add a padded convolution with its BatchNorm and ReLU."""
        weight = self.weights.take(f"{key}.weight", (width, self.shapes[x][0], kernel, kernel))
        layer = Layer("convolution", key, (x,), weight, stride=stride, padding=kernel // 2)
        return self._unit(layer, width, norm, bias=bias)

    def downsampling(self, key: str, x: str, width: int, norm: Norm, stride: int) -> str:
        """Add a convolution whose kernel is its stride, with its BatchNorm and ReLU."""
        weight = self.weights.take(f"{key}.weight", (width, self.shapes[x][0], stride, stride))
        return self._unit(Layer("convolution", key, (x,), weight, stride=stride), width, norm, bias=False)

    def deconvolution(self, key: str, x: str, width: int, norm: Norm, stride: int) -> str:
        """Add a transposed convolution whose kernel is its stride, with its BatchNorm and ReLU."""
        weight = self.weights.take(f"{key}.weight", (self.shapes[x][0], width, stride, stride))
        return self._unit(Layer("deconvolution", key, (x,), weight, stride=stride), width, norm, bias=False)

    def linear(self, key: str, x: str, width: int, norm: Norm | None) -> str:
        """Add a linear layer over the channels, with its BatchNorm or else a bias, and its ReLU."""
        weight = self.weights.take(f"{key}.weight", (width, self.shapes[x][0]))
        return self._unit(Layer("convolution", key, (x,), weight[..., None, None]), width, norm, bias=norm is None)

    def output(self, name: str, key: str, x: str, width: int, kernel: int, why: str = "", *, flip: bool = False) -> str:
        """Add the last convolution of a branch.

        `why` says where its width comes from, and `flip` reverses its channels.
        """
        reason = f" ({why})" if why else ""
        weight = self.weights.take(f"{key}.weight", (width, self.shapes[x][0], kernel, kernel), reason)
        order = slice(None, None, -1 if flip else 1)
        bias = self.weights.take(f"{key}.bias", (width,))[order]
        self.outputs.append(name)
        return self.add(Layer("convolution", name, (x,), weight[order], bias, padding=kernel // 2))

    def concat(self, name: str, parts: Sequence[str]) -> str:
        if len({self.shapes[part][1:] for part in parts}) > 1:
            sizes = ", ".join("{}x{}".format(*self.shapes[part][1:]) for part in parts)
            raise OnnxportError(
                f"The levels of the neck have the sizes {sizes}, which cannot be joined.",
                "Check the config's strides, and that its range is a whole number of the coarsest cells.",
            )
        return self.add(Layer("concat", name, tuple(parts))) if len(parts) > 1 else parts[0]

    def add(self, layer: Layer) -> str:
        channels, *plane = self.shapes[layer.inputs[0]]
        if layer.weight is None:
            channels = sum(self.shapes[name][0] for name in layer.inputs)
            if layer.op == "append the max":
                channels *= 2
            elif layer.op == "max of a row":
                plane[1] = 1
        elif layer.op == "deconvolution":
            channels, plane = layer.weight.shape[1], [size * layer.stride for size in plane]
        else:
            reach = 2 * layer.padding - layer.weight.shape[2]
            channels, plane = len(layer.weight), [(size + reach) // layer.stride + 1 for size in plane]
        self.layers.append(layer)
        self.shapes[layer.name] = (channels, plane[0], plane[1])
        return layer.name

    def _unit(self, layer: Layer, width: int, norm: Norm | None, *, bias: bool) -> str:
        layer = replace(layer, relu=True, bias=self.weights.take(f"{layer.name}.bias", (width,)) if bias else None)
        if norm:
            statistics = tuple(self.weights.take(f"{norm.key}.{part}", (width,)) for part in NORM)
            layer = replace(layer, statistics=statistics, epsilon=norm.epsilon)
        return self.add(layer)

    def __call__(self, inputs: Tensors) -> Tensors:
        """Run the layers. Tensors are [1, channels, height, width] outside, and have their channels last in here."""
        known = {self.input: np.moveaxis(inputs[self.input][0], 0, -1).astype(np.float32, order="C")}
        readers = Counter([*self.outputs, *(name for layer in self.layers for name in layer.inputs)])
        with np.errstate(all="ignore"):
            for layer in self.layers:
                known[layer.name] = _forward(layer, [known[name] for name in layer.inputs])
                readers.subtract(layer.inputs)
                known = {name: value for name, value in known.items() if readers[name] > 0}
        return {name: np.ascontiguousarray(np.moveaxis(known[name], -1, 0)[None]) for name in self.outputs}


def _forward(layer: Layer, inputs: list[Array]) -> Array:
    x = inputs[0]
    if layer.weight is None:
        if layer.op == "concat":
            return np.concatenate(inputs, -1)
        largest: Array = x.max(1, keepdims=True)
        return largest if layer.op == "max of a row" else np.concatenate([x, np.broadcast_to(largest, x.shape)], -1)
    y = _deconvolve(x, layer.weight) if layer.op == "deconvolution" else _convolve(x, layer.weight, layer)
    if layer.bias is not None:
        y += layer.bias
    if layer.statistics:
        scale, shift, mean, variance = layer.statistics
        y -= mean
        y *= scale / np.sqrt(variance + np.float32(layer.epsilon))
        y += shift
    return np.maximum(y, 0, out=y) if layer.relu else y


def _convolve(x: Array, weight: Array, layer: Layer) -> Array:
    """Convolve [height, width, channels], with one matrix product for each tap."""
    kernel = weight.shape[2]
    x = np.pad(x, ((layer.padding,) * 2, (layer.padding,) * 2, (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(x, (kernel, kernel), (0, 1))[:: layer.stride, :: layer.stride]
    y = np.zeros((windows.shape[0] * windows.shape[1], len(weight)), np.float32)
    for row, column in np.ndindex(kernel, kernel):
        y += windows[..., row, column].reshape(-1, x.shape[2]) @ np.ascontiguousarray(weight[..., row, column].T)
    return y.reshape(*windows.shape[:2], len(weight))


def _deconvolve(x: Array, weight: Array) -> Array:
    patches = np.tensordot(x, weight, 1)  # [height, width, out, k, k]
    return patches.transpose(0, 3, 1, 4, 2).reshape(len(x) * weight.shape[2], -1, weight.shape[1])


def map_graph(network: DenseNetwork) -> ir.Model:
    """Build the graph of a neck and a head, for an input of [1, channels, height, width]. BatchNorm is folded in."""
    op = _start(network, [1, *network.shapes[network.input]])
    return _finish(network, op, _add_layers(network, op, op.graph.inputs[0]), None)


def dynamic_pillar_graph(network: DenseNetwork) -> ir.Model:
    """Build the graph of a pillar encoder for any number of pillars, as [pillars, points, features]."""
    features, _, points = network.shapes[network.input]
    op = _start(network, ["N", points, features])
    first = op.Unsqueeze(op.Transpose(op.graph.inputs[0], perm=[2, 0, 1]), [0])
    # onnxruntime's Conv refuses a frame without pillars, so there is always one more.
    (padded,) = _add_layers(network, op, op.Pad(first, [0, 0, 0, 0, 0, 0, 1, 0]))
    return _finish(network, op, [op.Slice(padded, [0], [-1], [2])], ["N", 1])


def fixed_pillar_graph(network: DenseNetwork, rows: int, per_row: int) -> ir.Model:
    """Build the graph of a pillar encoder for pillars side by side, as [1, features, rows, per_row * points]."""
    features, _, points = network.shapes[network.input]
    op = _start(network, [1, features, rows, per_row * points])
    return _finish(network, op, _add_layers(network, op, op.graph.inputs[0]), [rows, per_row])


def _start(network: DenseNetwork, shape: Sequence[int | str]) -> OpTape:
    given = ir.val(network.input, ir.DataType.FLOAT, ir.Shape(shape))
    return start_graph(f"from {network.input}", [given], _OPSET)


def _add_layers(network: DenseNetwork, op: OpTape, first: ir.Value) -> list[ir.Value]:
    values = {network.input: first}
    for layer in network.layers:
        op.scope = layer.name
        values[layer.name] = _add_layer(op, layer, [values[name] for name in layer.inputs], network)
    return [values[name] for name in network.outputs]


def _finish(network: DenseNetwork, op: OpTape, results: list[ir.Value], plane: Sequence[int | str] | None) -> ir.Model:
    """Make `results` the outputs. `plane` is their height and width, where those are not the network's own."""
    for name, value in zip(network.outputs, results, strict=True):
        channels, *own = network.shapes[name]
        value.name, value.type = name, ir.TensorType(ir.DataType.FLOAT)
        value.shape = ir.Shape([1, channels, *(plane or own)])
        op.graph.outputs.append(value)
    return ir.Model(op.graph, ir_version=8, producer_name="onnxport")


def _max_over_points(op: OpTape, x: ir.Value, points: int) -> ir.Value:
    """Take the maximum over each pillar's points, in pools that an NPU takes as they are."""
    while points > 1:
        size = next((size for size in range(_MAX_POOL_WIDTH, 1, -1) if points % size == 0), points)
        x = op.MaxPool(x, kernel_shape=[1, size], strides=[1, size])
        points //= size
    return x


def _add_layer(op: OpTape, layer: Layer, inputs: list[ir.Value], network: DenseNetwork) -> ir.Value:
    x = inputs[0]
    if layer.op == "concat":
        return op.Concat(*inputs, axis=1)
    if layer.weight is None:
        points = network.shapes[layer.inputs[0]][2]
        largest = _max_over_points(op, x, points)
        if layer.op == "max of a row":
            return largest
        no_region, scales = np.zeros(0, np.float32), np.array([1, 1, 1, points], np.float32)
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Concat(x, op.Resize(largest, no_region, scales, **modes), axis=1)
    is_transposed = layer.op == "deconvolution"
    weight = layer.weight.astype(np.float64)
    output_axis = 1 if is_transposed else 0
    bias = np.zeros(weight.shape[output_axis]) if layer.bias is None else layer.bias
    if layer.statistics:
        gain, shift, mean, variance = (each.astype(np.float64) for each in layer.statistics)
        scale = gain / np.sqrt(variance + layer.epsilon)
        weight = weight * scale.reshape((1, -1, 1, 1) if is_transposed else (-1, 1, 1, 1))
        bias = (bias - mean) * scale + shift
    geometry = {"kernel_shape": weight.shape[2:], "strides": [layer.stride] * 2, "pads": [layer.padding] * 4}
    convolution = op.ConvTranspose if is_transposed else op.Conv
    y = convolution(x, weight, bias, **geometry)
    return op.Relu(y) if layer.relu else y
