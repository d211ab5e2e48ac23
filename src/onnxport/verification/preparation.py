"""Why a source scores near chance: the usual mistakes in preparing a picture, tried on a few samples.

No comparison with the source can show them, since both sides are fed alike.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import numpy as np

from onnxport.core.accuracy import Score
from onnxport.core.errors import OnnxportError
from onnxport.core.images import as_image, before_steps, channel_count, fit_step, fitting, normalization
from onnxport.core.interface import Interface
from onnxport.core.options.graph import ResizeMode
from onnxport.core.progress import with_progress
from onnxport.core.running import Run, Runner, Sample, Tensors
from onnxport.core.stages import feed_for
from onnxport.core.text import counted
from onnxport.processing import Array, ChannelOrder, Normalize
from onnxport.processing.image import order_channels
from onnxport.verification.accuracy import Grades, GroundTruth

_FEW_SAMPLES, _CLEARLY_BETTER = 24, 0.1
_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_SCALES: list[tuple[tuple[float, ...], tuple[float, ...]]] = [
    ((0,), (1,)),
    ((0,), (255,)),
    ((127.5,), (127.5,)),
    (_IMAGENET_MEAN, _IMAGENET_STD),
    (_IMAGENET_MEAN, (1,)),
]
"""Means and stds, in RGB order."""
_RESIZE_MODES: tuple[ResizeMode, ...] = ("stretch", "center-crop", "letterbox", "letterbox-corner")


@dataclass(frozen=True)
class Preparation:
    """How it differs from the model's own. None is no change."""

    scale: Normalize | None = None
    order: Literal["rgb", "bgr"] | None = None
    resize: ResizeMode | None = None

    def __str__(self) -> str:
        scale = self.scale.model_dump(include={"mean", "std"}) if self.scale else {}
        flags = {name: ",".join(f"{value:g}" for value in values) for name, values in scale.items()}
        flags |= {"channel-order": self.order or "", "resize": self.resize or ""}
        return " ".join(f"--{name} {value}" for name, value in flags.items() if value)


def near_chance_warning(
    truth: GroundTruth, score: Score, runner: Runner, interface: Interface, samples: Sequence[Sample]
) -> str:
    warning = (
        f"The {truth.metric.title} is {score.value:.3g}, which is near chance ({score.metrics.chance:.3g}). "
        "The inputs are probably prepared wrongly, or the labels do not fit the model."
    )
    few = _few(truth, samples)
    source = before_steps(interface.inputs[0])
    is_picture = source.kind == "image" or all(source.picture_key in sample.values for sample in few)
    if len(interface.inputs) != 1 or not is_picture:
        return warning
    with runner.open() as run:
        trials = _Trials(truth, run, interface, few)
        own, better = trials.score(Preparation()), trials.best()
    if (
        own is None
        or better is None
        or truth.skill(better[1]) < truth.skill(own) + _CLEARLY_BETTER
        or truth.is_near_chance(better[1])
    ):
        return f"{warning} No other usual channel order, scale or resize did better."
    change = f"from {own.value:.3g} to {better[1].value:.3g}"
    return f"{warning} On {counted(own.samples, 'sample')}, it goes {change} with: {better[0]}"


def _few(truth: GroundTruth, samples: Sequence[Sample]) -> list[Sample]:
    groups = [group[:4] for group in truth.groups([sample for sample in samples if sample.name in truth.labels])]
    groups = [group for group in groups if group[1:]] or groups
    count = min(len(groups), max(2, _FEW_SAMPLES * len(groups) // sum(map(len, groups))))
    # At random: an even step can keep meeting one class of a list whose classes take turns.
    return [sample for at in np.random.default_rng(0).permutation(len(groups))[:count] for sample in groups[at]]


class _Trials:
    """The runner has the model's own steps inside, so it is given the pixels that those turn into the wanted tensor."""

    def __init__(self, truth: GroundTruth, run: Run, interface: Interface, samples: Sequence[Sample]) -> None:
        self._truth, self._run, self._interface, self._samples = truth, run, interface, samples
        source = before_steps(interface.inputs[0])
        self._takes_pixels = source.kind == "image"
        self._port = source if self._takes_pixels else as_image(source)
        self._scale = self._port.baked or normalization(self._port) or Normalize(mean=[0], std=[1])
        self._order: Literal["rgb", "bgr"] = "bgr" if ChannelOrder(order="bgr") in self._port.preprocess else "rgb"

    def best(self) -> tuple[Preparation, Score] | None:
        first = self._best_of(self._scales_and_orders())
        if first is None or not fitting(self._port) or self._port.window:
            return first
        starts = [Preparation()] if first[0] == Preparation() else [Preparation(), first[0]]
        return self._best_of(
            [first[0], *(replace(each, resize=mode) for each in starts for mode in _RESIZE_MODES)], 0.1
        )

    def _best_of(self, preparations: Iterable[Preparation], margin: float = 0.0) -> tuple[Preparation, Score] | None:
        """An earlier one is the smaller change, and stays unless a later one beats it by the margin."""
        best = None
        for preparation in with_progress("Trying the usual ways to prepare a picture", list(preparations)):
            score = self.score(preparation)
            if score and (best is None or self._truth.skill(score) > self._truth.skill(best[1]) + margin):
                best = preparation, score
        return best

    def _scales_and_orders(self) -> Iterator[Preparation]:
        is_grey = channel_count(self._port) == 1
        other: Literal["rgb", "bgr"] = "rgb" if self._order == "bgr" else "bgr"
        orders = [None] if is_grey else [None, other]
        yield from (Preparation(order=order) for order in orders)
        for (mean, std), order in product(_SCALES if self._port.dtype != "uint8" else (), orders):
            step = -1 if (order or self._order) == "bgr" else 1
            if len(mean) == 1 or not is_grey:
                yield Preparation(Normalize(mean=mean[::step], std=std[::step]), order)

    def score(self, preparation: Preparation) -> Score | None:
        port, own_fit = self._port, fitting(self._port)
        fit = fit_step(preparation.resize, own_fit.height, own_fit.width) if preparation.resize and own_fit else own_fit
        port = port.model_copy(update={"preprocess": [fit if step is own_fit else step for step in port.preprocess]})
        interface = self._interface.model_copy(update={"inputs": [port]})

        def run(values: Tensors) -> Tensors:
            pixels = self._disguised(fit.apply(values[port.key]) if fit else values[port.key], preparation)
            return self._run(
                {port.key: pixels if self._takes_pixels else feed_for([port], {port.key: pixels})[port.name]}
            )

        grades: Grades = {}
        try:
            self._truth.task.check_inputs(interface)
            for sample in self._samples:
                values = {port.key: sample.values[port.key if self._takes_pixels else port.picture_key]}
                grades |= self._truth.grades(sample, values, run, interface)
            return self._truth.score(grades)
        except OnnxportError:
            return None

    def _disguised(self, pixels: Array, preparation: Preparation) -> Array:
        ordered = order_channels(pixels, preparation.order or self._order)
        if preparation.scale:
            ordered = (preparation.scale.apply(ordered) * self._scale.std + self._scale.mean).astype(np.float32)
        return order_channels(ordered, self._order)
