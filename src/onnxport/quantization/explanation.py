"""What the quantiser found and did, for the manifest and the report."""

import math

import numpy as np

from onnxport.core.records import ChannelRanges, Quantization, TensorEffect
from onnxport.quantization.draft import Draft
from onnxport.quantization.quantizer import Quantizer

_WORST_TENSORS = 3
_MAX_CHANNELS = 64


def explain(quantizer: Quantizer) -> Quantization:
    plain = quantizer.plain
    worst = sorted(plain.effects, key=lambda name: -plain.effects[name])[:_WORST_TENSORS]
    return Quantization(
        held_back=quantizer.held_back_count,
        error_before=plain.error,
        error_after=quantizer.draft.error,
        repairs=quantizer.repairs,
        effects_before=_effects(plain),
        effects_after=_effects(quantizer.draft),
        worst_tensors=[_channel_ranges(name, plain) for name in worst if plain.effects[name]],
    )


def _effects(draft: Draft) -> list[TensorEffect]:
    tensors = draft.statistics.tensors
    return [
        TensorEffect(tensor=name, error=_short(math.sqrt(effect / tensors[name].histograms.samples)))
        for name, effect in draft.effects.items()
    ]


def _channel_ranges(name: str, draft: Draft) -> ChannelRanges:
    tensor = draft.statistics.tensors[name]
    by_width = np.argsort(tensor.high - tensor.low, kind="stable")
    shown = by_width[np.linspace(0, len(by_width) - 1, min(len(by_width), _MAX_CHANNELS)).astype(int)]
    return ChannelRanges(
        tensor=name,
        share=_short(draft.effects[name] / sum(draft.effects.values())),
        channels=len(by_width),
        ranges=[(_short(tensor.low[channel]), _short(tensor.high[channel])) for channel in shown],
    )


def _short(number: float) -> float:
    return float(f"{number:.3g}")
