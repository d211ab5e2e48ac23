"""A module's weights, and the torch layers that use them. Channels are the last axis."""

from collections.abc import Mapping

import numpy as np

from onnxport.formats.checkpoint import StoredTensor
from onnxport.processing import Array

EPSILON = 1e-5


class Weights:
    """The weights whose keys begin with `prefix`, in float32. Each is read when it is first used."""

    def __init__(self, stored: Mapping[str, StoredTensor], prefix: str, read: dict[str, Array] | None = None) -> None:
        self._stored, self._prefix = stored, prefix
        self._read = {} if read is None else read

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._stored

    def __getitem__(self, name: str) -> Array:
        key = self._prefix + name
        if key not in self._read:
            self._read[key] = self._stored[key].numpy().astype(np.float32, copy=False)
        return self._read[key]

    def under(self, name: str) -> "Weights":
        return Weights(self._stored, f"{self._prefix}{name}.", self._read)

    def linear(self, name: str, x: Array) -> Array:
        """Apply a linear layer, or a convolution with a kernel of one."""
        weight = self[f"{name}.weight"]
        return self.plus_bias(name, x @ weight.reshape(len(weight), -1).T)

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
