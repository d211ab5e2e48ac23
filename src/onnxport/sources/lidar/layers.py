"""The dense parts of a LiDAR detector as a list of layers, and their forward pass in NumPy with nothing fused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxport.errors import OnnxportError
from onnxport.processing import Array, Tensors
from onnxport.sources.lidar.weights import NORM, Weights

Shape = tuple[int, int, int]
"""Channels, height and width. Pillars have one row each, with their points along it."""


@dataclass(frozen=True)
class Norm:
    """A BatchNorm behind a layer."""

    key: str
    epsilon: float


@dataclass(frozen=True, eq=False)
class Layer:
    op: Literal["convolution", "deconvolution", "concat", "max of a row", "append the max"]
    name: str
    """Also that of its output."""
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
    """Takes each layer's weights from the checkpoint as it is added, and holds them to the shape that it needs."""

    def __init__(self, weights: Weights, source: str, shape: Shape) -> None:
        self.weights, self.input = weights, source
        self.layers: list[Layer] = []
        self.shapes = {source: shape}
        self.outputs: list[str] = []

    def convolution(
        self, key: str, x: str, width: int, norm: Norm, *, kernel: int = 3, stride: int = 1, bias: bool = False
    ) -> str:
        """With its BatchNorm and ReLU, as the next three."""
        weight = self.weights.take(f"{key}.weight", (width, self.shapes[x][0], kernel, kernel))
        layer = Layer("convolution", key, (x,), weight, stride=stride, padding=kernel // 2)
        return self._unit(layer, width, norm, bias=bias)

    def downsampling(self, key: str, x: str, width: int, norm: Norm, stride: int) -> str:
        weight = self.weights.take(f"{key}.weight", (width, self.shapes[x][0], stride, stride))
        return self._unit(Layer("convolution", key, (x,), weight, stride=stride), width, norm, bias=False)

    def deconvolution(self, key: str, x: str, width: int, norm: Norm, stride: int) -> str:
        weight = self.weights.take(f"{key}.weight", (self.shapes[x][0], width, stride, stride))
        return self._unit(Layer("deconvolution", key, (x,), weight, stride=stride), width, norm, bias=False)

    def linear(self, key: str, x: str, width: int, norm: Norm | None) -> str:
        weight = self.weights.take(f"{key}.weight", (width, self.shapes[x][0]))
        return self._unit(Layer("convolution", key, (x,), weight[..., None, None]), width, norm, bias=norm is None)

    def output(self, name: str, key: str, x: str, width: int, kernel: int, why: str = "", *, flip: bool = False) -> str:
        """The last convolution of a branch. `why` says where its width comes from, and `flip` reverses its channels."""
        weight = self.weights.take(f"{key}.weight", (width, self.shapes[x][0], kernel, kernel), why and f" ({why})")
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
        return self.add(Layer("concat", name, tuple(parts))) if parts[1:] else parts[0]

    def add(self, layer: Layer) -> str:
        channels, *plane = self.shapes[layer.inputs[0]]
        if layer.weight is None:
            channels = sum(self.shapes[name][0] for name in layer.inputs) * (1 + (layer.op == "append the max"))
            plane[1] = 1 if layer.op == "max of a row" else plane[1]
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
        """Tensors are [1, channels, height, width] outside, and have their channels last in here."""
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
    """One product for each tap."""
    x, kernel = np.pad(x, ((layer.padding,) * 2, (layer.padding,) * 2, (0, 0))), weight.shape[2]
    windows = np.lib.stride_tricks.sliding_window_view(x, (kernel, kernel), (0, 1))[:: layer.stride, :: layer.stride]
    y = np.zeros((windows.shape[0] * windows.shape[1], len(weight)), np.float32)
    for row, column in np.ndindex(kernel, kernel):
        y += windows[..., row, column].reshape(-1, x.shape[2]) @ np.ascontiguousarray(weight[..., row, column].T)
    return y.reshape(*windows.shape[:2], len(weight))


def _deconvolve(x: Array, weight: Array) -> Array:
    patches = np.tensordot(x, weight, 1)  # [height, width, out, k, k]
    return patches.transpose(0, 3, 1, 4, 2).reshape(len(x) * weight.shape[2], -1, weight.shape[1])
