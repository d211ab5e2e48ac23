"""Calibrating a sparse network for int8. The file keeps fp16 weights, which the engine quantises by their ranges."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from onnxport.formats.sparse import CONVOLUTION, Layer, Network
from onnxport.processing import Array, Tensors
from onnxport.runners.sparse import Executor

_QUANTIZED = (CONVOLUTION, "Add")
_SMALLEST_RANGE = 1e-6
"""The engine divides by a range."""


def with_int8(network: Network, frames: Iterable[Tensors], leading: int) -> Network:
    """Everything up to convolution number `leading` stays in fp16, and so does each last convolution."""
    largest = _largest_inputs(network, frames)
    first = [layer.name for layer in network.layers].index([*network.convolutions()][:leading][-1].name)
    readers = {layer.name: _computing_readers(network, layer) for layer in network.layers}
    narrow = {layer.name for layer in network.layers[first + 1 :] if layer.op in _QUANTIZED and readers[layer.name]}
    layers = []
    for layer in network.layers:
        if layer.op in _QUANTIZED:
            feeds_int8 = (
                readers[layer.name] and narrow.issuperset(readers[layer.name]) and layer.name not in network.outputs
            )
            layer = layer.with_attributes(
                precision="int8" if layer.name in narrow else "fp16",
                output_precision="int8" if feeds_int8 else "fp16",
                **_ranges(layer, largest[layer.name]),
            )
        layers.append(layer)
    return network.with_layers(layers)


def _ranges(layer: Layer, largest: float) -> dict[str, float | list[float]]:
    if layer.op != CONVOLUTION:
        return {"input0_dynamic_range": largest, "input1_dynamic_range": largest}
    weight = layer.weights[0].astype(np.float16)
    per_channel = np.abs(weight).reshape(len(weight), -1).max(1).astype(float)
    return {"input_dynamic_range": largest, "weight_dynamic_ranges": np.maximum(per_channel, _SMALLEST_RANGE).tolist()}


def _largest_inputs(network: Network, frames: Iterable[Tensors]) -> dict[str, float]:
    largest: dict[str, float] = defaultdict(lambda: _SMALLEST_RANGE)

    def observe(layer: Layer, operands: list[Array]) -> list[Array]:
        for tensor in operands[: len(layer.inputs)] if layer.op in _QUANTIZED else ():
            largest[layer.name] = max(largest[layer.name], float(np.abs(tensor).max(initial=0)))
        return operands

    for frame in frames:
        Executor(network, half=True, before=observe)(frame)
    return largest


def _computing_readers(network: Network, layer: Layer) -> list[str]:
    """The convolutions and sums that read the layer, perhaps through a Relu. Empty if anything else does."""
    found = []
    for reader in (each for each in network.layers if layer.name in each.inputs):
        names = (
            _computing_readers(network, reader) if reader.op == "Relu" else [reader.name] * (reader.op in _QUANTIZED)
        )
        if not names:
            return []
        found += names
    return found
