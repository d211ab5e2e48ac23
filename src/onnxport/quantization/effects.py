"""What rounding one tensor does to the answers, for any range."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.graph import is_op
from onnxport.processing import Array
from onnxport.quantization.activations import activation_after
from onnxport.quantization.qdq import Range, scale_and_zero_point
from onnxport.quantization.rules import QuantizationRules
from onnxport.quantization.statistics import TensorStatistics

_EVEN_SHARE = 0.01
"""This much sensitivity is spread over all values. What did not matter in a few dozen samples may in the next."""
_SHARES = np.geomspace(1, 1 / 64, 97)
"""The ends that are tried, as shares of the extremes."""
_WIDTHS_PER_OCTAVE = 16
_FINALISTS = 32


class Effects:
    """Estimates the squared error of the answers, summed over the samples, if only one tensor is rounded."""

    def __init__(self, value: ir.Value, tensor: TensorStatistics, rules: QuantizationRules) -> None:
        self._tensor, self._rules = tensor, rules
        activation = activation_after(value)
        # Clipping moves a value too far for the slope of the activation function to say what happens.
        self._function = activation.function if activation and activation.function else np.positive
        # A gate saturates, so its large inputs never matter. Neither do those of a product whose gate is closed.
        self._even_share = 0 if _holds_a_gate(value) else _EVEN_SHARE
        self._values = tensor.histograms.values
        self._results = self._function(self._values)

    def of_range(self, limits: Range) -> float:
        scale, zero_point = scale_and_zero_point(np.array(limits[:1]), np.array(limits[1:]), self._rules)
        return float(self._as_noise(scale)[0] + self._measured(scale, zero_point)[0]) / 2

    def best_range(self) -> Range:
        """Find the best ends for each width by a quick estimate, and measure the most promising widths."""
        ends = np.meshgrid(*(end * _SHARES if end else 0 for end in self._tensor.extremes))
        lows, highs = (each.ravel() for each in ends)
        scale, zero_point = scale_and_zero_point(lows, highs, self._rules)
        seen, unseen = self._clipping(scale, zero_point)
        estimates = self._as_noise(scale) + unseen
        order = np.argsort(estimates + seen, kind="stable")
        firsts = np.unique(np.rint(_WIDTHS_PER_OCTAVE * np.log2(scale[order])), return_index=True)[1]
        finalists = order[np.sort(firsts)[:_FINALISTS]]
        # The measurement alone would favour a range whose errors cancel in these samples by chance.
        best = finalists[
            ((estimates + seen)[finalists] + self._measured(scale[finalists], zero_point[finalists])).argmin()
        ]
        return float(lows[best]), float(highs[best])

    def _as_noise(self, scale: Array) -> Array:
        return np.asarray(self._tensor.sensitivity.sum() * scale**2 / 12)

    def _measured(self, scale: Array, zero_point: Array) -> Array:
        scale, zero_point = scale[:, None], zero_point[:, None]
        rounded = ((np.rint(self._values.ravel() / scale) + zero_point).clip(*self._rules.levels) - zero_point) * scale
        errors = (self._function(rounded) - self._results.ravel()).astype(np.float32)
        gradients = self._tensor.histograms.gradients
        return _sum_of_squares(gradients.reshape(len(gradients), -1) @ errors.T)

    def _clipping(self, scale: Array, zero_point: Array) -> tuple[Array, Array]:
        """Return the effect of clipping alone: on the samples, and if all values mattered a little."""
        histograms, results = self._tensor.histograms, self._results
        # Every eighth bin is fine enough for a limit.
        coarse, limits = results[:, 7::8], self._values[0, 7::8]
        errors = _beyond(histograms.gradients * results) - coarse * _beyond(histograms.gradients)
        seen = np.maximum.accumulate(_sum_of_squares(errors)[:, ::-1], 1)[:, ::-1]
        squares, sums, shares = (_beyond(histograms.shares * results**power) for power in (2, 1, 0))
        unseen = np.maximum(squares - 2 * coarse * sums + coarse**2 * shares, 0)
        unseen *= self._even_share * self._tensor.sensitivity.sum() / histograms.samples
        low, high = ((level - zero_point) * scale for level in self._rules.levels)
        found = [np.interp(high, limits, each[0]) + np.interp(-low, limits, each[1]) for each in (seen, unseen)]
        return found[0], found[1]


def _holds_a_gate(value: ir.Value) -> bool:
    """Whether the tensor is the input of a gate and what that gate multiplies, side by side."""
    halves = [node.outputs[0] for node in value.consumers() if is_op(node, "Slice")]
    readers = [reader for half in halves for reader in half.consumers()]
    gates = [node.outputs[0] for node in readers if is_op(node, "Sigmoid", "HardSigmoid")]
    return len(readers) == 2 and any(is_op(node, "Mul") and gate in node.inputs for node in readers for gate in gates)


def _beyond(histogram: Array) -> Array:
    """Return, for every eighth bin, the sum of the bins that are further from 0 on its side."""
    sums = histogram.reshape(*histogram.shape[:-1], -1, 8).sum(-1, np.float64)
    return np.asarray(np.cumsum(sums[..., ::-1], -1)[..., ::-1] - sums)


def _sum_of_squares(errors: Array) -> Array:
    """Estimate the sum of squares along the first axis from the mean magnitude, so that no one sample decides."""
    return np.asarray(np.pi / 2 * len(errors) * np.abs(errors).mean(0, np.float64) ** 2)
