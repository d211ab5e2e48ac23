"""Two label maps side by side: how far they agree, and the picture of it."""

from collections import Counter

import numpy as np

from onnxport.core.panels import Gallery, Panel
from onnxport.labels.classes import class_name
from onnxport.processing import Array
from onnxport.processing.segmentation import ClassesFirst
from onnxport.program.images import fitting
from onnxport.program.ports import Input, Output
from onnxport.tasks.class_scores import top_importance
from onnxport.tasks.drawing import backdrop, colour_of, differing, overlay
from onnxport.tasks.parts import (
    Accumulator,
    Agreement,
    Comparison,
    Measure,
    OutputPair,
)

_MAX_PICTURES = 3
_MAX_CLASSES = 12
_SMALLEST_SHARE, _MIN_PIXELS = 1e-3, 64
"""A smaller class can be lost to a few ties."""
_MIN_KAPPA, _KAPPA_PER_AGREEMENT = 0.88, 3


class LabelAgreement(Measure):
    """The share of the pixels that have the same class."""

    key = "labels"
    title = "label agreement"
    default_threshold = 0.96
    answers_decide = True
    min_axes = 2

    def agreement(self, expected: Array, actual: Array, limit: float) -> Agreement:
        expected, actual = _as_labels(expected, actual)
        wrong = int(np.count_nonzero(expected != actual))
        ties = min(3, expected.size // 1000)  # Among thousands of labels, rounding decides a few.
        return Agreement(1 - wrong / expected.size, wrong > limit * expected.size + ties)

    def importance(self, output: Array, port: Output) -> Array:
        axis = -1 if any(isinstance(step, ClassesFirst) for step in port.label_steps) else 1
        if output.shape[axis] == 1:
            return super().importance(output, port)
        return np.moveaxis(top_importance(np.moveaxis(output, axis, -1), 2), -1, axis)

    def accumulator(self) -> Accumulator:
        return _ClassByClass()

    def panel(self, comparison: Comparison) -> Panel | None:
        return _overlays_panel(comparison)


def _as_labels(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Return both outputs as labels. Floats are scores with the classes along axis 1, unless they are cast labels."""
    if (
        expected.dtype.kind == "f"
        and expected.ndim > 1
        and expected.shape[1] > 1
        and (expected != np.rint(expected)).any()
    ):
        return expected.argmax(1), actual.argmax(1)
    return expected, actual


class _ClassByClass(Accumulator):
    """Counts the pixels that each class keeps, since a small class can vanish while nearly all pixels agree.

    For every class that covers at least 0.1% of the pixels, recall must be at least half the threshold. Where one
    class covers most pixels, any build agrees well. So Cohen's kappa, which takes that into account, has a limit too.
    """

    def __init__(self) -> None:
        self._pixels, self._given, self._kept = Counter[float](), Counter[float](), Counter[float]()

    def add(self, expected: Array, actual: Array) -> None:
        expected, actual = _as_labels(expected, actual)
        kept = expected[expected == actual]
        for counter, labels in ((self._pixels, expected), (self._given, actual), (self._kept, kept)):
            present, counts = np.unique(labels, return_counts=True)
            counter.update(dict(zip(present.tolist(), counts.tolist(), strict=True)))

    def _worst(self) -> tuple[float, float] | None:
        """Return the lowest recall of a class that is large enough, and that class."""
        min_pixels = max(_SMALLEST_SHARE * self._pixels.total(), _MIN_PIXELS)
        return min(
            ((self._kept[label] / n, label) for label, n in self._pixels.items() if n >= min_pixels), default=None
        )

    def _kappa(self) -> float | None:
        """None if too few pixels lie outside the largest class."""
        total = self._pixels.total()
        if total - max(self._pixels.values(), default=0) < max(_SMALLEST_SHARE * total, _MIN_PIXELS):
            return None
        by_chance = sum(n * self._given[label] for label, n in self._pixels.items()) / total
        return (self._kept.total() - by_chance) / (total - by_chance)

    def metrics(self) -> dict[str, float]:
        found = {"agreement of the worst class": worst[0]} if (worst := self._worst()) else {}
        return found if (kappa := self._kappa()) is None else found | {"kappa": kappa}

    def problem(self, threshold: float) -> str | None:
        worst = self._worst()
        if worst and worst[0] < threshold / 2:
            return f"class {worst[1]:g} keeps only {worst[0]:.0%} of its {self._pixels[worst[1]]:,} pixels"
        limit = min(_MIN_KAPPA, 1 - _KAPPA_PER_AGREEMENT * (1 - threshold))
        if (kappa := self._kappa()) is not None and kappa < limit:
            return f"the smaller classes change too much: Cohen's kappa is {kappa:.3f}, and the limit is {limit:.3g}"
        return None


def _label_map(array: Array) -> Array:
    """Return the labels of the first picture in the batch. Floats are scores, with the classes along axis 1."""
    if array.dtype.kind == "f":
        return np.asarray(array[0].argmax(0))
    return np.asarray(array[0, ..., 0] if array.shape[3:] == (1,) else array[(0,) * (array.ndim - 2)])


def _seen_by_the_model(pair: OutputPair, source: Input) -> Array | None:
    given = pair.sample.values.get(source.key if source.kind == "image" else source.picture_key, np.empty(0))
    if given.ndim != 4 or not given.size or given.shape[3] not in (1, 3):
        return None
    step = fitting(source)
    return np.asarray((step.apply(given[:1]) if step else given)[0])


def _overlays_panel(comparison: Comparison) -> Panel | None:
    pairs = comparison.pairs
    port = comparison.port
    axes = {pair.expected.ndim for pair in pairs}
    whole = all(array.dtype.kind != "f" for pair in pairs for array in (pair.expected, pair.actual))
    if not pairs or not (axes == {4} or (whole and min(axes) >= 3)):
        return None
    real = [pair for pair in pairs if pair.failed or not pair.sample.generated]
    rows = []
    areas = Counter[int]()
    for pair in (real or pairs)[:_MAX_PICTURES]:
        expected, actual = _label_map(pair.expected), _label_map(pair.actual)
        if expected.shape != actual.shape:
            return None
        under = backdrop(_seen_by_the_model(pair, comparison.source), expected)
        wrong = expected != actual
        count = int(np.count_nonzero(wrong))
        views = [
            ("Source", overlay(under, expected, port.palette)),
            ("Export", overlay(under, actual, port.palette)),
            (f"{count:,} of {wrong.size:,} pixels differ" if count else "No pixel differs", differing(under, wrong)),
        ]
        rows.append((pair.sample.name, views))
        for label, area in zip(*np.unique([expected[::2, ::2], actual[::2, ::2]], return_counts=True), strict=True):
            areas[int(label)] += int(area)
    legend = [(class_name(label, port), colour_of(label, port.palette)) for label, _ in areas.most_common(_MAX_CLASSES)]
    return Panel(f"Labels from {port.key}", Gallery(rows, legend, len(areas) - len(legend)))
