"""Rounding weights with error compensation (GPTQ), and moving the mean error that is left into the bias."""

import numpy as np

from onnxport.core.messages import with_progress
from onnxport.processing import Array
from onnxport.quantization.draft import Draft
from onnxport.quantization.layer_inputs import InputMoments, in_blocks
from onnxport.quantization.layers import Layer
from onnxport.quantization.qdq import RoundedWeights, nearest_weights, scale_and_zero_point, weight_scales
from onnxport.quantization.rules import QuantizationRules

_DAMPING = 0.02
"""Added to the variances, as a share of each and of their mean. It keeps the rounding from fitting a few samples."""
_CHUNK = 32


def compensate_weights(draft: Draft) -> dict[str, RoundedWeights]:
    """Round the weights of each layer whose input was measured."""
    weights = {}
    for layer in with_progress("Rounding the weights", draft.placement.layers):
        if layer.input in draft.placement.owners and (moments := draft.statistics.moments.get(layer.name)):
            input_scale = float(scale_and_zero_point(*draft.parameters.range_of(layer.input), draft.rules)[0])
            weights[layer.name] = _compensated(layer, moments, input_scale, draft.rules)
    return weights


def _compensated(layer: Layer, moments: InputMoments, input_scale: float, rules: QuantizationRules) -> RoundedWeights:
    """Round one input's weights after the other, and let those of correlated inputs make up for each error."""
    scales, bias = weight_scales(layer, input_scale, rules), layer.bias
    exact = _as_blocks(layer, layer.weight / scales)
    moment = moments.second_moment(centered=bias is not None)
    variances = np.maximum(np.diagonal(moment, axis1=-2, axis2=-1), 0)
    damping = _DAMPING * (variances + variances.mean(-1, keepdims=True) / 8) + input_scale**2 / 12
    moment = moment + damping[..., None] * np.eye(moment.shape[-1])
    # The inputs that vary most go last here, and so are rounded first, while the others can still make up for them.
    order = np.argsort(variances, -1)[..., None]
    moment = np.take_along_axis(np.take_along_axis(moment, order, -2), order.mT, -1)
    levels = np.empty_like(exact)
    np.put_along_axis(levels, order, _round_in_turn(np.take_along_axis(exact, order, -2), moment, rules.max_weight), -2)
    if bias is not None:
        bias = bias + np.einsum("gbio,gbi->go", exact - levels, moments.mean).ravel() * scales.ravel()
    return RoundedWeights(_as_weight(layer, levels).astype(np.int8), scales, bias)


def effects_of_weights(draft: Draft) -> dict[str, float]:
    """Estimate, for each layer, the squared error of the answers if only its weights are rounded.

    It is summed over the samples, as the effect of a tensor is.
    """
    effects = {}
    for layer in draft.placement.layers:
        if moments := draft.statistics.moments.get(layer.name):
            compensated = draft.parameters.weights.get(layer.name)
            rounded = compensated or nearest_weights(layer, 1, draft.rules)
            errors = _as_blocks(layer, rounded.levels * rounded.scales - layer.weight)
            moment = moments.second_moment(centered=bool(compensated) and rounded.bias is not None).astype(np.float32)
            effects[layer.name] = max(float((errors * (moment @ errors)).sum((1, 2)).ravel() @ moments.sensitivity), 0)
    return effects


def _round_in_turn(exact: Array, moment: Array, limit: int) -> Array:
    """Round [groups, blocks, inputs, outputs] from the last input to the first. `moment` is that of the inputs."""
    factor = np.linalg.cholesky(moment)
    feedback = (factor / np.diagonal(factor, axis1=-2, axis2=-1)[..., None, :]).mT.astype(np.float32, order="C")
    levels, errors = np.empty_like(exact), np.zeros_like(exact)
    for end in range(exact.shape[2], 0, -_CHUNK):
        start = max(end - _CHUNK, 0)
        wanted = exact[:, :, start:end] + feedback[:, :, start:end, end:] @ errors[:, :, end:]
        for row in reversed(range(start, end)):
            made_up = feedback[:, :, row : row + 1, row + 1 : end] @ errors[:, :, row + 1 : end]
            levels[:, :, row] = np.rint(wanted[:, :, row - start] + made_up[:, :, 0]).clip(-limit, limit)
            errors[:, :, row] = exact[:, :, row] - levels[:, :, row]
    return levels


def _as_blocks(layer: Layer, weight: Array) -> Array:
    """Return [groups, blocks, block size, outputs of a group]."""
    by_output = weight if layer.output_axis == 0 else weight.T
    return in_blocks(by_output.reshape(layer.groups, len(by_output) // layer.groups, -1).mT.astype(np.float32))


def _as_weight(layer: Layer, blocks: Array) -> Array:
    groups, outputs = len(blocks), blocks.shape[-1]
    inputs = int(np.prod(layer.shape)) // (groups * outputs)
    by_output = blocks.reshape(groups, -1, outputs)[:, :inputs].mT.reshape(groups * outputs, inputs)
    return np.ascontiguousarray(by_output.reshape(layer.shape) if layer.output_axis == 0 else by_output.T)
