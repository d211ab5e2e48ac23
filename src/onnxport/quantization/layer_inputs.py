"""The mean and the covariance of what each layer's weights are multiplied by. They say what rounding a weight does."""

import math
from typing import Any

import numpy as np

from onnxport.passes.constants import attribute
from onnxport.passes.graph import is_op
from onnxport.processing import Array
from onnxport.quantization.layers import Layer
from onnxport.quantization.windows import Windows

_MAX_BLOCK = 288
"""Inputs are correlated only within blocks of this size, so that time and memory grow like the weights."""
_MAX_VALUE = 1e15
"""Larger values, as of an attention mask, have no square in float32."""


class InputMoments:
    """Sums over rows of a layer's input. A row is what one output position sees, cut into blocks."""

    def __init__(self) -> None:
        self._weight = 0.0
        self._sum: Array = np.zeros(())
        self._products: Array = np.zeros((), np.float32)
        self._offset: Array | None = None
        """The mean of the first rows. It is taken off all rows, so that float32 keeps the covariance."""
        self.sensitivity: Array = np.zeros(())
        """The sum of the squared gradients of each output channel."""

    def add(self, rows: Array, weights: Array, sensitivity: Array) -> None:
        """Take in rows of [groups, blocks, block size, positions], with a weight for each position."""
        if self._offset is None:
            self._offset = rows.mean(-1)
        rows = rows - self._offset[..., None]
        self._weight += float(weights.sum())
        self._sum = self._sum + rows @ weights
        rows *= np.sqrt(weights)
        self._products = self._products + rows @ rows.mT
        self.sensitivity = self.sensitivity + sensitivity

    @property
    def mean(self) -> Array:
        """[groups, blocks, block size]"""
        assert self._offset is not None
        return np.asarray(self._offset + self._sum / self._weight)

    def second_moment(self, *, centered: bool) -> Array:
        """Return [groups, blocks, block size, block size]: the covariance if `centered`, or else the mean products."""
        shift = self._sum / self._weight
        moment: Array = self._products / self._weight - shift[..., None] * shift[..., None, :]
        return moment if centered else moment + self.mean[..., None] * self.mean[..., None, :]


def in_blocks(values: Array) -> Array:
    """Cut [groups, inputs, n] into [groups, blocks, block size, n]. Zeros fill the last block."""
    groups, inputs, count = values.shape
    blocks = math.ceil(inputs / _MAX_BLOCK)
    if missing := -inputs % blocks:
        values = np.pad(values, ((0, 0), (0, missing), (0, 0)))
    return values.reshape(groups, blocks, -1, count)


def input_rows(
    layer: Layer, data: Array, squares: Array, count: int, random: np.random.Generator
) -> tuple[Array, Array, Array] | None:
    """Return the arguments of `InputMoments.add` for up to `count` output positions of one sample.

    `data` is the layer's input, and `squares` are the squared gradients of its output. None means that the layer is
    not measured.
    """
    if is_op(layer.node, "ConvTranspose") or attribute(layer.node, "transA") or not data.size:
        return None
    is_conv = is_op(layer.node, "Conv")
    by_channel = np.moveaxis(squares, 1 if is_conv else -1, 0)
    by_channel = by_channel.reshape(len(by_channel), -1)
    energy = by_channel.sum(0)
    if not np.isfinite(energy.sum()):
        return None
    chosen, factors = _pick_positions(energy, count, random)
    if is_conv:
        windows = Windows.of(layer.node, layer.shape[2:], data.shape, squares.shape)
        batch, *place = np.unravel_index(chosen, (len(data), *squares.shape[2:]))
        index: Any = (batch, slice(None), *place)
        padded = windows.padded(data)
        rows = np.stack([padded[tap][index].T for tap in windows.taps()], 1)
    else:
        rows = data.reshape(-1, data.shape[-1])[chosen].T
    if not np.abs(rows).max() < _MAX_VALUE:
        return None
    # Each sample counts the same. Within it, half of the weight goes by the gradient.
    weights = factors * (energy[chosen] / (energy.sum() or 1) + 1 / len(energy))
    return in_blocks(rows.reshape(layer.groups, -1, len(chosen))), weights.astype(np.float32), by_channel.sum(1)


def _pick_positions(energy: Array, count: int, random: np.random.Generator) -> tuple[Array, Array]:
    """Draw about `count` positions, half of them by their `energy`. Return them, and how many each stands for.

    A detector's answer depends on a few positions, which an even draw would miss.
    """
    if len(energy) <= count:
        return np.arange(len(energy)), np.ones(len(energy), np.float32)
    chances = energy.astype(np.float64) / (energy.sum() or 1) + 1 / len(energy)
    chances *= count / chances.sum()
    chosen = np.flatnonzero(random.random(len(energy)) < chances)
    if not chosen.size:
        chosen = np.array([chances.argmax()])
    return chosen, (1 / np.minimum(chances[chosen], 1)).astype(np.float32)
