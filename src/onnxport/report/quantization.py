"""What the quantiser found and did, as sentences and plots."""

import math
from dataclasses import dataclass

from onnxport.core.messages import counted
from onnxport.core.records import ChannelRanges, Quantization, TensorEffect
from onnxport.report.charts import Axis, Chart, Mark, crowd, linear_axis, peaks_of, percentage

REPAIRS = {
    "ranges": "Chooses each tensor's clipping range for the lowest output error. Other values get finer steps.",
    "stem": "Replaces the slices at the start of the network with one convolution, which rounds only once.",
    "equalization": "Scales small channels up in one layer, and down again in the next (cross-layer equalisation).",
    "gates": "Gives the gate of a SiLU or HardSwish its own convolution, so that small channels can be scaled up.",
    "channel-split": "Splits a layer into branches of channels with similar ranges, and gives each its own scale.",
    "weight-rounding": "Rounds the weights so that their errors cancel, and corrects the bias for the rest.",
}
"""What each repair does, by its name in the manifest."""

_DECADES = 4
_HINTS = 10
"""How many of a plot's highest points show their tensor's name."""
_LARGEST = 1e38


@dataclass(frozen=True)
class Plots:
    effects: list[tuple[str, Chart]]
    """The error along the network, under the titles of its two sides."""
    channels: list[tuple[ChannelRanges, str, Chart]]
    """Each of the worst tensors, with a sentence and a plot."""


def gain_text(before: float, after: float) -> str:
    """Return how an error changed, such as "75% less"."""
    if not (0 < before < math.inf and 0 <= after < math.inf):
        return "no change" if before == after else "not comparable"
    change = after / before - 1
    if abs(change) < 0.005:
        return "no change"
    # An error that is left must not read as 100% less.
    return f"{change:.0%} more" if change > 0 else f"{min(-change, 0.99 if after else 1):.0%} less"


def quantization_text(record: Quantization) -> str:
    """Return the line for the terminal's summary."""
    kept = sum(repair.kept for repair in record.repairs)
    text = f"kept {kept} of {counted(len(record.repairs), 'repair')}"
    if kept:
        text += f"; error against plain rounding: {gain_text(record.error_before, record.error_after)}"
    if record.wide_layers:
        text += f"; {counted(len(record.wide_layers), 'layer')} kept in higher precision"
    return text


def plots_of(record: Quantization) -> Plots:
    sides = {"Before the repairs": record.effects_before, "After the repairs": record.effects_after}
    errors = [each.error for effects in sides.values() for each in effects if 0 < each.error < _LARGEST]
    effects = []
    if errors:
        top = math.floor(math.log10(max(errors))) + 1
        numbers = {each.tensor: str(number) for number, each in enumerate(record.worst_tensors, 1)}
        for title, side in sides.items():
            effects.append((title, _effects_chart(side, top, numbers if side is record.effects_before else {})))
    channels = []
    for tensor in record.worst_tensors:
        if ranges := [(low, high) for low, high in tensor.ranges if -_LARGEST < low <= high < _LARGEST]:
            channels.append((tensor, _narrowest_text(ranges), _channels_chart(tensor.channels, ranges)))
    return Plots(effects, channels)


def _effects_chart(effects: list[TensorEffect], top: int, labels: dict[str, str]) -> Chart:
    """Plot each tensor's error on a logarithmic axis that ends at `10 ** top`. `labels` mark tensors by name."""
    floor = top - _DECADES
    end = max(len(effects), 4) + 1
    counts = [tick for tick in linear_axis("", 0, end, "{:,.0f}".format).ticks if tick[0] <= end]
    x = Axis("tensors, in the order of the graph", lambda value: percentage(value, 0, end), counts)
    ticks = [(float(power), f"{10.0**power:g}") for power in range(floor, top + 1)]
    y = Axis("estimated error", lambda value: percentage(value, floor, top), ticks)
    heights = [math.log10(max(each.error, 10.0**floor)) if each.error < _LARGEST else top for each in effects]
    peaks = sorted(peaks_of(heights))
    highest = sorted(peaks, key=heights.__getitem__)[-_HINTS:]
    hinted, labelled = list[Mark](), list[Mark]()
    for index, effect in enumerate(effects):
        place, hint = (index + 1, heights[index]), f"{effect.tensor}: {effect.error:.3g}"
        if label := labels.get(effect.tensor):
            labelled.append(Mark(*place, "bad", label, hint, crowd(labelled, x, y, *place)))
        elif index in highest:
            hinted.append(Mark(*place, "small", hint=hint))
    return Chart(x, y, hinted + labelled, bars=[(index + 1, floor, heights[index]) for index in peaks])


def _channels_chart(channels: int, ranges: list[tuple[float, float]]) -> Chart:
    """Plot a bar for each range. `channels` is how many the tensor has."""
    lows, highs = zip(*ranges, strict=True)
    title = counted(channels, "channel") if channels == len(ranges) else f"{len(ranges)} of {channels:,} channels"
    x = Axis(title, lambda value: percentage(value, -0.5, len(ranges) - 0.5), [])
    y = linear_axis("values", min(0, *lows), max(0, *highs))
    return Chart(x, y, [], bars=[(index, low, high) for index, (low, high) in enumerate(ranges)])


def _narrowest_text(ranges: list[tuple[float, float]]) -> str:
    lows, highs = zip(*ranges, strict=True)
    whole = max(highs) - min(lows)
    if len(ranges) == 1 or not whole:
        return ""
    return f"Its narrowest channel spans {min(high - low for low, high in ranges) / whole:.1%} of its range."
