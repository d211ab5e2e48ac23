"""A simulation of int8 in libspconv."""

import numpy as np

from onnxport.formats.sparse import CONVOLUTION, Layer
from onnxport.processing import Array

_LEVELS = 127


def round_to_int8(layer: Layer, operands: list[Array]) -> list[Array]:
    """Return a layer's operands as an int8 engine of libspconv would hold them, by the ranges that the file gives."""
    attributes = layer.attributes
    if attributes.get("precision") != "int8":
        return operands
    if layer.op == CONVOLUTION:
        x, weight, bias = operands
        ranges = np.reshape(attributes["weight_dynamic_ranges"], (-1, 1, 1, 1, 1))
        return [_on_levels(x, attributes["input_dynamic_range"]), _on_levels(weight, ranges), bias]
    return [_on_levels(x, attributes[f"input{index}_dynamic_range"]) for index, x in enumerate(operands)]


def _on_levels(values: Array, largest: Array | float) -> Array:
    step = np.asarray(largest, np.float32) / _LEVELS
    return np.asarray(np.clip(np.rint(values / step), -_LEVELS, _LEVELS) * step, np.float32)
