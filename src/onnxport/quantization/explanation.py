"""What the quantiser found, for the manifest and the report."""

import math

import numpy as np
import onnx_ir as ir

from onnxport.core.names import source_name, source_names
from onnxport.core.records import ChannelRanges, Quantization, TensorEffect
from onnxport.quantization.draft import Draft

_WORST_TENSORS = 3
_MAX_CHANNELS = 64


def worst_tensors(draft: Draft) -> list[ChannelRanges]:
    # The channels of an input would show the user's data.
    inputs = {value.name for value in draft.model.onnx.graph.inputs}
    inner = [name for name in draft.effects if name not in inputs]
    worst = sorted(inner, key=lambda name: -draft.effects[name])[:_WORST_TENSORS]
    return [_channel_ranges(name, draft) for name in worst if draft.effects[name]]


def tensor_effects(draft: Draft) -> list[TensorEffect]:
    return [
        TensorEffect(tensor=name, error=_short(math.sqrt(effect / draft.statistics.samples)))
        for name, effect in draft.effects.items()
    ]


def with_source_names(record: Quantization, graph: ir.Graph) -> Quantization:
    """Return a copy of the record that calls tensors and layers as the source does."""
    named = record.model_copy(deep=True)
    named.wide_layers = source_names(named.wide_layers, graph)
    for repair in named.repairs:
        repair.tensors = source_names(repair.tensors, graph)
    for effect in (*named.effects_before, *named.effects_after):
        effect.tensor = source_name(effect.tensor, graph) or effect.tensor
    for ranges in named.worst_tensors:
        ranges.tensor = source_name(ranges.tensor, graph) or ranges.tensor
    return named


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
