"""Scaling a tensor's small channels up in the convolutions that write it, and down again in those that read it."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.editor import Editor
from onnxport.processing import Array
from onnxport.quantization.draft import Draft
from onnxport.quantization.layers import layers_of
from onnxport.quantization.repairs.regions import MAX_FACTOR, Region, region_around

_MIN_GAIN = 0.002
"""As a share of the whole squared error."""
_PRICE_OF_A_NODE = 0.02


def equalize(onnx: ir.Model, draft: Draft) -> dict[str, float]:
    """Equalise wherever that promises a gain. See `Rewrite.apply`."""
    editor = Editor(onnx)
    total = sum(draft.effects.values())
    seen: set[ir.Value] = set()
    gains = {}
    for layer in layers_of(onnx.graph):
        best_gain, best = _MIN_GAIN * total, None
        for ends_at_gates in (False, True):
            if layer.output in seen or (region := region_around(layer.output, ends_at_gates=ends_at_gates)) is None:
                continue
            names = [str(value.name) for value in region.tensors if value.name in draft.effects]
            if not names or _is_kept_in_float(region, draft):
                continue
            factors = region.tempered(_headroom(names, draft), draft)
            gain = sum(draft.gain_from_scaling(name, factors) for name in names)
            if (gain := gain - _PRICE_OF_A_NODE * total * len(region.products)) > best_gain:
                best_gain, best = gain, (region, factors, max(names, key=lambda name: draft.effects[name]))
        if best:
            region, factors, name = best
            region.scale(factors, editor)
            seen.update(region.tensors)
            gains[name] = best_gain
    return gains


def _is_kept_in_float(region: Region, draft: Draft) -> bool:
    return any(layer.name in draft.model.kept_in_float for layer in region.writers + region.readers)


def _headroom(names: list[str], draft: Draft) -> Array:
    """Return how far each channel can be scaled up before it leaves the range of one of these tensors."""
    used = []
    for name in names:
        tensor, (low, high) = draft.statistics.tensors[name], draft.parameters.ranges[name]
        # A range with little below zero can grow there at a small cost.
        low, high = min(low, -high / 8), max(high, -low / 8)
        used += [tensor.low / (low or -np.inf), tensor.high / (high or np.inf)]
    share = np.max(np.broadcast_arrays(*used), 0).astype(np.float64)
    return np.where(share > 0, 1 / share.clip(1 / MAX_FACTOR, 1), 1)
