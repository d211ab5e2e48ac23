"""Where the marks of a plot go. Places are percentages, so that a plot fits any width while its text keeps its size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from onnxport.core.manifest import Budget, Divergence
from onnxport.core.messages import agreement_text
from onnxport.core.panels import Scatter
from onnxport.core.records import AcceptRates
from onnxport.report.wording import size_text

_MAX_POINTS = 240
_SMALLEST_ERROR = 1e-9
_LARGEST_ERROR = 1e3


@dataclass(frozen=True)
class Axis:
    title: str
    place: Callable[[float], float]
    """Maps a value to a percentage of the axis."""
    ticks: list[tuple[float, str]]
    """Values, with their labels."""


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    kind: str = ""
    """A class in the style sheet."""
    label: str = ""
    hint: str = ""
    shift: int = 0
    """How many labels beside it are in the way."""


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    marks: list[Mark]
    line: list[tuple[float, float]] = field(default_factory=list)
    limit: tuple[float, str] | None = None
    bars: list[tuple[float, float, float]] = field(default_factory=list)
    """Each has its x, and its lowest and highest y."""


def percentage(value: float, low: float, high: float) -> float:
    """Return a value's place on an axis that runs from `low` to `high`."""
    return round(100 * min(max((value - low) / (high - low), 0), 1), 2) if high > low else 50.0


def linear_axis(title: str, low: float, high: float, label: Callable[[float], str] = "{:.4g}".format) -> Axis:
    """Return an axis that covers `low` to `high`, with ticks at round numbers. `label` formats a tick."""
    span = max(high - low, 1e-2 * abs(high), 1e-30)
    unit = 10 ** math.floor(math.log10(span / 4))
    step = next(each * unit for each in (1, 2, 5, 10, 20) if each * unit >= span / 4)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    ticks = [(index * step, label(index * step)) for index in range(first, last + 1)]
    return Axis(title, lambda value: percentage(value, first * step, last * step), ticks)


def _decades(error: float | None) -> float:
    """Return the logarithm of an error, within the plot's range. One that could not be computed is the largest."""
    if error is None or not error < _LARGEST_ERROR:
        return math.log10(_LARGEST_ERROR)
    return math.log10(max(error, _SMALLEST_ERROR))


def error_place(error: float) -> float:
    """Return an error's place on the bar beside a check, which runs from 1e-9 to 1."""
    return percentage(_decades(error), _decades(0), 0)


def peaks_of(heights: Sequence[float]) -> set[int]:
    """Return the indices to draw. Of too many heights, each run of neighbours gives its highest."""
    run = max(math.ceil(len(heights) / _MAX_POINTS), 1)
    return {max(range(at, min(at + run, len(heights))), key=heights.__getitem__) for at in range(0, len(heights), run)}


def layers_chart(divergence: Divergence, limit: float | None) -> Chart | None:
    """Plot the error of each tensor in the order of the graph, with the first divergence and the `limit` marked."""
    layers = divergence.layers
    if not layers:
        return None
    heights = [_decades(layer.relative_l2) for layer in layers]
    first = next((index for index, layer in enumerate(layers) if layer.tensor == divergence.tensor), None)
    peaks = peaks_of(heights)
    shown = sorted(peaks if first is None else peaks | {first})

    floor = round(_decades(0))
    top = math.floor(max(*heights, _decades(limit or 0))) + 1
    powers = range(floor, top + 1, 1 + (top - floor) // 6)
    ticks = [(float(power), "0" if power == floor else f"1e{power}" if power else "1") for power in powers]
    marks = []
    for index in shown:
        error = layers[index].relative_l2
        hint = f"{layers[index].tensor}: {'not comparable' if error is None else format(error, '.2g')}"
        if index == first:
            marks.append(Mark(index + 1, heights[index], "bad", "first divergence", hint))
        elif len(shown) <= 60:
            marks.append(Mark(index + 1, heights[index], "small", hint=hint))
    return Chart(
        linear_axis("tensors, in the order of the graph", 0, max(len(layers), 4), "{:,.0f}".format),
        Axis("relative L2 error", lambda value: percentage(value, floor, top), ticks),
        marks,
        [(index + 1, heights[index]) for index in shown],
        (_decades(limit), f"limit {limit:g}") if limit else None,
    )


def scatter_chart(scatter: Scatter) -> Chart:
    """Plot the export's values against the source's."""
    low = min(map(min, scatter.points))
    high = max(map(max, scatter.points))
    marks = [Mark(x, y, "small") for x, y in scatter.points]
    return Chart(linear_axis("source", low, high), linear_axis("export", low, high), marks, [(low, low), (high, high)])


def _nines(agreement: float) -> float:
    """Return the number of nines: 2 for 0.99, and 3 for 0.999. Schemes differ in how near to 1 they come."""
    return -math.log10(min(max(1 - agreement, 1e-12), 1))


def trials_chart(budget: Budget) -> Chart | None:
    """Plot the agreement of each scheme that was tried against the size of its files."""
    points = [
        (number, trial, trial.size, _nines(trial.agreement))
        for number, trial in enumerate(budget.trials, 1)
        if trial.size is not None and trial.agreement is not None and math.isfinite(trial.agreement)
    ]
    if not points:
        return None
    needed = _nines(budget.min_agreement)
    heights = [needed, *(height for *_, height in points)]
    low = min(math.floor(min(heights)), 4)
    top = min(math.floor(max(heights) + 1e-6) + 1, max(math.ceil(needed) + 2, 5), 7)
    ticks = [(float(nines), f"0.{'9' * nines}" if nines else "0") for nines in range(low, top)] + [(float(top), "1")]
    sizes = [size for _, _, size, _ in points]
    x = linear_axis("size of the model files", 0.95 * min(sizes), 1.05 * max(*sizes, 4), _round_size)
    y = Axis(budget.measure, lambda value: percentage(value, low, top), ticks)
    marks: list[Mark] = []
    for number, trial, size, height in points:
        kind = "good" if trial.kept else "hollow" if height < needed else ""
        hint = f"{trial.recipe}: {size_text(size)}, {agreement_text(trial.agreement)}"
        marks.append(Mark(size, height, kind, str(number), hint, crowd(marks, x, y, size, height)))
    return Chart(x, y, marks, limit=(needed, f"needed: {budget.min_agreement:g}") if budget.max_drop is None else None)


def accept_rates_chart(rates: AcceptRates) -> Chart | None:
    """Plot the true accept rate against the false one, which has a logarithmic axis."""
    if len(rates.curve) < 2:
        return None
    first = math.floor(math.log10(rates.curve[0].far))
    ticks = [(float(power), f"{10.0 ** (power + 2):g}%") for power in range(first, 1)]
    x = Axis("false accept rate", lambda value: percentage(value, first, 0), ticks)
    y = linear_axis("true accept rate", min(rates.curve[0].tar, 0.99), 1, lambda rate: f"{100 * rate:.4g}%")
    marks = [
        Mark(math.log10(each.far), each.tar, "good", f"cosine {each.threshold:.9g}", f"{each.tar:.2%}")
        for each in rates.points
    ]
    return Chart(x, y, marks, [(math.log10(each.far), each.tar) for each in rates.curve])


def _round_size(size: float) -> str:
    power = min(int(math.log10(max(size, 1)) / 3), 3)
    return f"{size / 1000**power:.4g} {('B', 'kB', 'MB', 'GB')[power]}"


def crowd(marks: Sequence[Mark], x: Axis, y: Axis, across: float, up: float) -> int:
    """Return how many marks lie so close to this point that their labels are in the way."""
    return sum(abs(x.place(m.x) - x.place(across)) < 4 and abs(y.place(m.y) - y.place(up)) < 5 for m in marks)
