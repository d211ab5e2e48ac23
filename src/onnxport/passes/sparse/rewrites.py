"""Rewrites from one sparse network to another: fusing layers, and reversing the order of the coordinates."""

from collections import Counter
from dataclasses import replace

import numpy as np

from onnxport.errors import OnnxportError
from onnxport.formats.sparse import CONVOLUTION, Layer, Network
from onnxport.processing import Array


def scale_and_shift(norm: Layer) -> tuple[Array, Array]:
    """Return what a BatchNormalization multiplies each channel by, and then adds."""
    gain, shift, mean, variance = (weight.astype(np.float64) for weight in norm.weights)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + norm.attributes["epsilon"])
        return scale, shift - mean * scale


def fuse(network: Network) -> tuple[Network, str | None]:
    """Fold BatchNormalization, then Relu, into the convolution before it, where nothing else reads that."""
    layers: dict[str, Layer] = {}
    readers = network.readers()
    fused: Counter[str] = Counter()
    renamed: dict[str, str] = {}
    for layer in network.layers:
        before = layers.get(layer.inputs[0])
        is_linear_convolution = before and before.op == CONVOLUTION and before.attributes.get("activation") != "ReLU"
        if not (
            before
            and is_linear_convolution
            and readers[before.name] == 1
            and layer.op in ("BatchNormalization", "Relu")
        ):
            layers[layer.name] = layer
            continue
        if layer.op == "Relu":
            merged = before.with_attributes(activation="ReLU")
        else:
            scale, shift = scale_and_shift(layer)
            weight, bias = before.weights
            merged = replace(before, weights=(weight * scale.reshape(-1, 1, 1, 1, 1), bias * scale + shift))
        del layers[before.name]
        layers[layer.name] = replace(merged, name=layer.name)
        fused[layer.op] += 1
        original = renamed.pop(before.name, before.name)
        if layer.name not in network.outputs:  # The convolution's name says more.
            renamed[layer.name] = original
    counts = " and ".join(f"{count} {op}" for op, count in fused.items())
    return network.with_layers(list(layers.values()), renamed), f"folded {counts} into convolutions" if fused else None


_REVERSE = [0, 1, 4, 3, 2]


def reverse_axes(network: Network) -> Network:
    """Turn a network that takes z, y, x into one that takes x, y, z, or back. Its outputs stay as they were."""
    for name in network.outputs:
        if network.has_own_coords(name):
            raise OnnxportError(
                f"--coordinate-order would change the rows of the sparse output {name!r}.", "Leave it out."
            )
    result = Network(network.grid[::-1], "xyz" if network.order == "zyx" else "zyx", network.channels)
    scattered: dict[str, str] = {}
    for layer in network.layers:
        if layer.op == CONVOLUTION:
            weight, bias = layer.weights
            result.add(replace(layer, weights=(weight.transpose(0, 3, 2, 1, 4), bias), window=layer.window.reversed()))
        elif layer.op == "ScatterDense":
            scattered[layer.name] = result.add(replace(layer, name=network.unused_name(f"{layer.name}.reversed")))
            result.new("Transpose", layer.name, scattered[layer.name], dims=_REVERSE)
        elif layer.op == "Transpose" and layer.inputs[0] in scattered:
            dims = [_REVERSE[axis] for axis in layer.attributes["dims"]]
            result.add(Layer("Transpose", layer.name, (scattered[layer.inputs[0]],), attributes={"dims": dims}))
        else:
            result.add(layer)
    result.outputs = network.outputs
    return result.with_layers(result.layers)
