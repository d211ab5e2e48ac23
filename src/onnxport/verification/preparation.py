"""Whether the pictures are prepared as in training: the usual other ways are tried against the labels.

No comparison with the source can show such a mistake, since both sides are fed alike.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxport.core.messages import counted, log
from onnxport.core.records import Score
from onnxport.core.running import Run, Runner, Sample
from onnxport.errors import OnnxportError
from onnxport.options.dense import ResizeMode
from onnxport.processing import Array, ChannelOrder, Normalize, Tensors
from onnxport.processing.image import order_channels
from onnxport.program.answers import answer_of
from onnxport.program.images import as_image, before_steps, channel_count, fit_step, fitting, normalization
from onnxport.program.ports import Interface
from onnxport.program.statements import feed_for
from onnxport.tasks import find_task
from onnxport.tasks.choice import task_of_interface
from onnxport.tasks.parts import DecodedMeasure
from onnxport.verification.accuracy import Grades, GroundTruth

_IMAGENET_MEAN = (123.675, 116.28, 103.53)
_IMAGENET_STD = (58.395, 57.12, 57.375)
_SCALES: list[tuple[tuple[float, ...], tuple[float, ...]]] = [
    ((0,), (1,)),
    ((0,), (255,)),
    ((127.5,), (127.5,)),
    (_IMAGENET_MEAN, _IMAGENET_STD),
    (_IMAGENET_MEAN, (1,)),
]
"""Means and stds, in RGB order."""
Order = Literal["rgb", "bgr"]

_ROUNDS = (12, 48, 256)
"""How many samples another preparation is tried on, as long as it keeps up."""
_MIN_GAIN = 0.02
_STANDARD_ERRORS = 2.5
_HALVINGS = 12
_FAR_BEHIND = 0.75
_MAX_PER_GROUP = 10
_RESIZE_MODES: tuple[ResizeMode, ...] = ("stretch", "center-crop", "letterbox", "letterbox-corner")
_FEW_PICTURES = 4
_SURE_SCORE = 0.5
_MORE_BOXES = 1.5


@dataclass(frozen=True)
class Preparation:
    """A way to preprocess a picture, by how it differs from the model's own. None is no change."""

    scale: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The mean and the std, in RGB order."""
    order: Order | None = None
    resize: ResizeMode | None = None

    def normalization(self, own_order: Order) -> Normalize | None:
        """Return the mean and std in the order in which the network takes its channels, or None for no change."""
        if self.scale is None:
            return None
        step = -1 if (self.order or own_order) == "bgr" else 1
        return Normalize(mean=self.scale[0][::step], std=self.scale[1][::step])

    def options(self, own_order: Order) -> str:
        """Return the command-line options that ask for it."""
        scale = self.normalization(own_order)
        numbers = scale.model_dump(include={"mean", "std"}) if scale else {}
        flags = {name: ",".join(f"{value:g}" for value in values) for name, values in numbers.items()}
        flags |= {"channel-order": self.order or "", "resize": self.resize or ""}
        return " ".join(f"--{name} {value}" for name, value in flags.items() if value)


OWN = Preparation()


class Preparer:
    """Runs a model with another preprocessing than its own.

    `run` has the model's own steps inside, so it is given the pixels that those turn into the wanted tensor.
    """

    def __init__(self, run: Run, interface: Interface) -> None:
        self._run, self._interface = run, interface
        source = before_steps(interface.inputs[0])
        self._takes_pixels = source.kind == "image"
        self.port = source if self._takes_pixels else as_image(source)
        self._scale = self.port.baked or normalization(self.port) or Normalize(mean=[0], std=[1])
        self.order: Order = "bgr" if ChannelOrder(order="bgr") in self.port.preprocess else "rgb"

    @property
    def other_orders(self) -> list[Order]:
        return [] if channel_count(self.port) == 1 else ["rgb" if self.order == "bgr" else "bgr"]

    def other_scales(self, *, with_orders: bool) -> list[Preparation]:
        """Return the usual means and stds other than the model's own. `with_orders` adds each in the other order."""
        if self.port.dtype == "uint8":
            return []
        orders = [None, *self.other_orders] if with_orders else [None]
        found = []
        for scale in _SCALES:
            step = Preparation(scale).normalization(self.order)
            assert step is not None
            is_own = np.allclose(step.mean, self._scale.mean, 0.01) and np.allclose(step.std, self._scale.std, 0.01)
            if not is_own and len(scale[0]) <= channel_count(self.port):
                found += [Preparation(scale, order) for order in orders]
        return found

    def values(self, sample: Sample) -> Tensors:
        """Return the sample's pixels, as the input of a `prepared` run."""
        return {self.port.key: sample.values[self.port.key if self._takes_pixels else self.port.picture_key]}

    def prepared(self, preparation: Preparation) -> tuple[Run, Interface]:
        """Return the model's run and interface with this preprocessing. Both take the `values` of a sample."""
        port = self.port
        own_fit = fitting(self.port)
        fit = fit_step(preparation.resize, own_fit.height, own_fit.width) if preparation.resize and own_fit else own_fit
        port = port.model_copy(update={"preprocess": [fit if step is own_fit else step for step in port.preprocess]})

        def run(values: Tensors) -> Tensors:
            pixels = self._disguised(fit.apply(values[port.key]) if fit else values[port.key], preparation)
            if not self._takes_pixels:
                pixels = feed_for([port], {port.key: pixels})[port.name]
            return self._run({port.key: pixels})

        return run, self._interface.model_copy(update={"inputs": [port]})

    def _disguised(self, pixels: Array, preparation: Preparation) -> Array:
        """Return the pixels that the model's own steps turn into the tensor of `preparation`."""
        ordered = order_channels(pixels, preparation.order or self.order)
        if scale := preparation.normalization(self.order):
            ordered = (scale.apply(ordered) * self._scale.std + self._scale.mean).astype(np.float32)
        return order_channels(ordered, self.order)


def better_preparation(
    truth: GroundTruth, grades: Grades, runner: Runner, interface: Interface, samples: Sequence[Sample]
) -> str | None:
    """Return a message with the options under which `runner` is clearly more accurate, if there are any.

    `grades` are those of its own preprocessing.
    """
    labelled = [sample for sample in samples if sample.name in grades]
    if len(interface.inputs) != 1 or not labelled or truth.skill(truth.score(grades)) > 1 - _MIN_GAIN:
        return None
    source = before_steps(interface.inputs[0])
    if source.kind != "image" and not (source.kind == "tensor" and source.picture_key in labelled[0].values):
        return None
    log.info("Trying other common preprocessing")
    with runner.open() as run:
        preparer = Preparer(run, interface)
        trials = _PreparationTrials(truth, preparer, labelled, grades)
        best = trials.best()
        if best == OWN or not trials.is_clearly_better(best):
            return None
        own, better = trials.scores(OWN, best, _ROUNDS[-1])
    return (
        f"The preprocessing is probably wrong. On {counted(own.samples, 'sample')}, the {truth.metric.title} "
        f"goes from {own.value:.3g} to {better.value:.3g} with: {best.options(preparer.order)}"
    )


def near_chance_warning(truth: GroundTruth, score: Score) -> str:
    return (
        f"The {truth.metric.title} is {score.value:.3g}, which is near random guessing ({score.metrics.chance:.3g}). "
        "The model may need unusual preprocessing, or the labels may not fit the model."
    )


def preparation_with_more_boxes(
    answers: Sequence[Array], runner: Runner, interface: Interface, samples: Sequence[Sample]
) -> str | None:
    """Return a message with the options under which a detector finds clearly more boxes, if there are any.

    It needs no labels, and is for a detector that finds nothing or whose family is a guess. `answers` are its boxes
    with its own preprocessing.
    """
    port = interface.inputs[0]
    measure = find_task(task_of_interface(interface).name).measure
    column = measure.score_column if isinstance(measure, DecodedMeasure) else None
    finds_nothing = not any(map(len, answers))
    if port.kind != "image" or column is None or not samples or not (finds_nothing or port.preparation_assumed):
        return None
    log.info("Trying other common preprocessing")
    with runner.open() as run:
        preparer = Preparer(run, interface)
        step = math.ceil(len(samples) / _FEW_PICTURES)
        pictures = [preparer.values(sample) for sample in samples[::step]]
        noise: Tensors = {port.key: np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)}

        def sure_boxes(preparation: Preparation, given: Sequence[Tensors]) -> int:
            prepared, _ = preparer.prepared(preparation)
            found = [answer_of(prepared(values), interface, values) for values in given]
            return sum(int((boxes[:, column] > _SURE_SCORE).sum()) for boxes in found)

        others = [
            *(Preparation(order=order) for order in preparer.other_orders),
            *preparer.other_scales(with_orders=True),
        ]
        # A scale that is far too large finds boxes everywhere.
        counts = {each: sure_boxes(each, pictures) for each in others if not sure_boxes(each, [noise])}
        own = sure_boxes(OWN, pictures)
        best = max(counts, key=counts.__getitem__, default=None)
    # Among a dozen preparations, one finds a stray box by chance.
    if best is None or counts[best] <= (_MORE_BOXES * own + 2 if own else len(pictures) // 4):
        return None
    return (
        "The preprocessing is probably wrong. With --labels, onnxport could be sure. "
        f"In {counted(len(pictures), 'sample')}, the confident boxes go from {own} to {counts[best]} "
        f"with: {best.options(preparer.order)}"
    )


class _PreparationTrials:
    """Scores other preparations on as few samples as it takes. `own` are the grades with the model's own."""

    def __init__(self, truth: GroundTruth, preparer: Preparer, samples: Sequence[Sample], own: Grades) -> None:
        self._truth, self._preparer = truth, preparer
        self._grades: dict[Preparation, Grades] = {OWN: dict(own)}
        self._is_near_chance = truth.is_near_chance(truth.score(own))
        groups = [group[:_MAX_PER_GROUP] for group in truth.groups(samples)]
        groups = [group for group in groups if len(group) > 1] or groups
        # At random: an even step can keep meeting one class of a list whose classes take turns.
        self._groups = [groups[at] for at in np.random.default_rng(0).permutation(len(groups))]

    def best(self) -> Preparation:
        """Return the most accurate preparation. One thing is changed at a time, except near chance."""
        port = self._preparer.port
        best = self._best_of(OWN, self._preparer.other_scales(with_orders=self._is_near_chance))
        for other in self._preparer.other_orders:
            best = self._best_of(best, [replace(best, order=None if best.order else other), Preparation(order=other)])
        # A detector's family says how it is resized, and another way changes its accuracy little.
        is_known = self._truth.task.head.prepares_pictures and not self._is_near_chance
        if (fit := fitting(port)) and not port.window and not is_known:
            modes = [mode for mode in _RESIZE_MODES if fit_step(mode, fit.height, fit.width) != fit]
            starts = dict.fromkeys([OWN, best] if self._is_near_chance else [best])
            best = self._best_of(best, [replace(start, resize=mode) for start in starts for mode in modes])
        return best

    def _best_of(self, best: Preparation, others: Sequence[Preparation]) -> Preparation:
        """Return the best one. An earlier one is the smaller change, and stays unless a later one gains on it."""
        for other in others:
            if self._gains(other, best):
                best = other
        return best

    def _gains(self, challenger: Preparation, holder: Preparation) -> bool:
        """Whether `challenger` is more accurate than `holder`. Most wrong ones stop after a few samples."""
        for count in _ROUNDS:
            try:
                old, new = map(self._truth.skill, self.scores(holder, challenger, count))
            except OnnxportError:  # Too few of these have a label that counts, or the task refuses such a resize.
                continue
            is_behind = new < _FAR_BEHIND * old if count == _ROUNDS[0] else new < old
            # Where both are perfect so far, only more samples can tell them apart.
            if is_behind or (count != _ROUNDS[0] and new == old < 1):
                return False
            if count == _ROUNDS[-1]:
                return new > old + _MIN_GAIN / 2
        return False

    def is_clearly_better(self, preparation: Preparation) -> bool:
        """Whether it beats the model's own by more than the choice of samples explains.

        The gains on random halves of the samples vary by one standard error.
        """
        groups = self._first(_ROUNDS[-1])
        random = np.random.default_rng(0)
        gains = []
        own, better = self.scores(OWN, preparation, _ROUNDS[-1])
        for _ in range(_HALVINGS):
            half = [groups[at] for at in random.permutation(len(groups))[: max(len(groups) // 2, 2)]]
            try:
                old, new = (self._truth.skill(self._score(each, half)) for each in (OWN, preparation))
                gains.append(new - old)
            except OnnxportError:
                continue
        gain = self._truth.skill(better) - self._truth.skill(own)
        # A few samples, which may be views of one scene, say little about their own spread.
        least = _MIN_GAIN * max(_ROUNDS[0] / own.samples, 1)
        is_sure = len(gains) > 1 and gain > max(least, _STANDARD_ERRORS * float(np.std(gains, ddof=1)))
        return is_sure and not self._truth.is_near_chance(better)

    def scores(self, first: Preparation, second: Preparation, count: int) -> tuple[Score, Score]:
        """Return the scores of two preparations, on about the first `count` samples."""
        return self._score(first, self._first(count)), self._score(second, self._first(count))

    def _first(self, count: int) -> list[list[Sample]]:
        enough = int(np.searchsorted(np.cumsum([len(group) for group in self._groups]), count)) + 1
        return self._groups[: max(enough, 2)]

    def _score(self, preparation: Preparation, groups: Sequence[Sequence[Sample]]) -> Score:
        run, interface = self._preparer.prepared(preparation)
        self._truth.task.head.check_inputs(interface)
        samples = [sample for group in groups for sample in group]
        grades = self._grades.setdefault(preparation, {})
        for sample in samples:
            if sample.name not in grades:
                grades |= self._truth.grades(sample, self._preparer.values(sample), run, interface)
        return self._truth.score({sample.name: grades[sample.name] for sample in samples})
