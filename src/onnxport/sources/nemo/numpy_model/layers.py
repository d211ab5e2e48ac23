"""A module's weights, and the torch layers that use them. Channels are the last axis."""

import mmap
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from onnxport.formats.checkpoint import StoredTensor
from onnxport.processing import Array

EPSILON = 1e-5
Multiply = Callable[[Array, Array], Array]
"""Gives `x @ weight.T`."""


class Checkpoint:
    """All the weights in float32, each read when it is first used.

    They lie in memory maps, which go back to the system with this object. The heap would keep what was freed.
    """

    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self._stored = stored
        self._files: dict[Path, Array] = {}
        self._read: dict[str, Array] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._stored

    def __getitem__(self, key: str) -> Array:
        if key not in self._read:
            values = self._as_stored(self._stored[key])
            if values.dtype != np.float32 or not values.flags.aligned or not values.flags.c_contiguous:
                copy = np.ndarray(values.shape, np.float32, mmap.mmap(-1, max(4 * values.size, 1)))
                copy[...] = values
                values = copy
            self._read[key] = values
        return self._read[key]

    def _as_stored(self, tensor: StoredTensor) -> Array:
        storage, dtype = tensor.storage, tensor.dtype.numpy()
        if storage.content is not None or dtype != np.float32:
            return tensor.numpy()
        if storage.path not in self._files:
            self._files[storage.path] = np.memmap(storage.path, mode="r")
        offset, strides = storage.offset + 4 * tensor.start, [4 * stride for stride in tensor.strides]
        return np.ndarray(tensor.shape, dtype, self._files[storage.path], offset, strides)


class Weights:
    """The weights whose keys begin with `prefix`."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, multiply: Multiply) -> None:
        self._checkpoint, self._prefix, self._multiply = checkpoint, prefix, multiply

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._checkpoint

    def __getitem__(self, name: str) -> Array:
        return self._checkpoint[self._prefix + name]

    def under(self, name: str) -> "Weights":
        return Weights(self._checkpoint, f"{self._prefix}{name}.", self._multiply)

    def product(self, name: str, x: Array) -> Array:
        """Multiply by a matrix that is stored as [outputs, inputs]."""
        weight = self[name]
        return self._multiply(x, weight.reshape(len(weight), -1))

    def linear(self, name: str, x: Array) -> Array:
        """Apply a linear layer, or a convolution with a kernel of one."""
        return self.plus_bias(name, self.product(f"{name}.weight", x))

    def plus_bias(self, name: str, x: Array) -> Array:
        return x + self[f"{name}.bias"] if f"{name}.bias" in self else x

    def layer_norm(self, name: str, x: Array) -> Array:
        return self._normalized(name, x, x.mean(-1, keepdims=True), x.var(-1, keepdims=True))

    def batch_norm(self, name: str, x: Array) -> Array:
        return self._normalized(name, x, self[f"{name}.running_mean"], self[f"{name}.running_var"])

    def _normalized(self, name: str, x: Array, mean: Array, variance: Array) -> Array:
        return self.plus_bias(name, (x - mean) / np.sqrt(variance + EPSILON) * self[f"{name}.weight"])


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-np.maximum(x, -80))))


def swish(x: Array) -> Array:
    return x * sigmoid(x)


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def log_softmax(x: Array) -> Array:
    x = x - x.max(-1, keepdims=True)
    return np.asarray(x - np.log(np.exp(x).sum(-1, keepdims=True)))
