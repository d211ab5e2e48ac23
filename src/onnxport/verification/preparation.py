"""Whether the pictures are prepared as in training: the usual other ways are tried against the labels.

No comparison with the source can show such a mistake, since both sides are fed alike.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxport.core.accuracy import Score
from onnxport.core.progress import log
from onnxport.core.running import Runner, Sample
from onnxport.core.text import counted
from onnxport.errors import OnnxportError
from onnxport.options.dense import ResizeMode
from onnxport.processing import Array, Tensors
from onnxport.program.answers import answer_of
from onnxport.program.images import before_steps, fit_step, fitting
from onnxport.program.ports import Interface
from onnxport.verification.accuracy import Grades, GroundTruth
from onnxport.verification.other_preparations import OWN, Preparation, Preparer

_ROUNDS = (12, 48, 256)
"""How many samples another preparation is tried on, as long as it keeps up."""
_LEAST_GAIN, _STANDARD_ERRORS, _HALVINGS = 0.02, 2.5, 12
_FAR_BEHIND, _MOST_OF_A_GROUP = 0.75, 10
_RESIZE_MODES: tuple[ResizeMode, ...] = ("stretch", "center-crop", "letterbox", "letterbox-corner")
_FEW_PICTURES, _SURE_SCORE, _MORE_BOXES = 4, 0.5, 1.5


def better_preparation(
    truth: GroundTruth, grades: Grades, runner: Runner, interface: Interface, samples: Sequence[Sample]
) -> str | None:
    """Sentences that name the options under which `runner` is clearly more accurate. `grades` are its own."""
    labelled = [sample for sample in samples if sample.name in grades]
    if len(interface.inputs) != 1 or not labelled or truth.skill(truth.score(grades)) > 1 - _LEAST_GAIN:
        return None
    source = before_steps(interface.inputs[0])
    if source.kind != "image" and not (source.kind == "tensor" and source.picture_key in labelled[0].values):
        return None
    log.info("Trying the usual ways to prepare a picture")
    with runner.open() as run:
        preparer = Preparer(run, interface)
        trials = _Trials(truth, preparer, labelled, grades)
        best = trials.best()
        if best == OWN or not trials.is_clearly_better(best):
            return None
        own, better = trials.scores(OWN, best, _ROUNDS[-1])
    return (
        f"The pictures are probably prepared wrongly. On {counted(own.samples, 'sample')}, the {truth.metric.title} "
        f"goes from {own.value:.3g} to {better.value:.3g} with: {best.options(preparer.order)}"
    )


def near_chance_warning(truth: GroundTruth, score: Score) -> str:
    return (
        f"The {truth.metric.title} is {score.value:.3g}, which is near chance ({score.metrics.chance:.3g}). "
        "The inputs may be prepared in an unusual way, or the labels may not fit the model."
    )


def preparation_with_more_boxes(
    answers: Sequence[Array], runner: Runner, interface: Interface, samples: Sequence[Sample]
) -> str | None:
    """The same without labels, for a detector that finds nothing or whose family is a guess. `answers` are its own."""
    port, finds_nothing = interface.inputs[0], not any(map(len, answers))
    if port.kind != "image" or not samples or not (finds_nothing or port.preparation_assumed):
        return None
    log.info("Trying the usual ways to prepare a picture")
    with runner.open() as run:
        preparer = Preparer(run, interface)
        pictures = [preparer.values(sample) for sample in samples[:: -(-len(samples) // _FEW_PICTURES)]]
        noise: Tensors = {port.key: np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)}

        def sure_boxes(preparation: Preparation, given: Sequence[Tensors]) -> int:
            prepared, _ = preparer.prepared(preparation)
            found = [answer_of(prepared(values), interface, values) for values in given]
            return sum(int((boxes[:, 4] > _SURE_SCORE).sum()) for boxes in found)

        others = [
            *(Preparation(order=order) for order in preparer.other_orders),
            *preparer.other_scales(with_orders=True),
        ]
        # A scale that is far too large finds boxes everywhere.
        counts = {each: sure_boxes(each, pictures) for each in others if not sure_boxes(each, [noise])}
        own, best = sure_boxes(OWN, pictures), max(counts, key=counts.__getitem__, default=None)
    if best is None or counts[best] <= (_MORE_BOXES * own + 2 if own else 0):
        return None
    return (
        "The pictures are probably prepared wrongly, which --labels would settle. "
        f"In {counted(len(pictures), 'sample')}, the confident boxes go from {own} to {counts[best]} "
        f"with: {best.options(preparer.order)}"
    )


class _Trials:
    def __init__(self, truth: GroundTruth, preparer: Preparer, samples: Sequence[Sample], own: Grades) -> None:
        self._truth, self._preparer = truth, preparer
        self._grades: dict[Preparation, Grades] = {OWN: dict(own)}
        self._is_near_chance = truth.is_near_chance(truth.score(own))
        groups = [group[:_MOST_OF_A_GROUP] for group in truth.groups(samples)]
        groups = [group for group in groups if group[1:]] or groups
        # At random: an even step can keep meeting one class of a list whose classes take turns.
        self._groups = [groups[at] for at in np.random.default_rng(0).permutation(len(groups))]

    def best(self) -> Preparation:
        """One thing is changed at a time. Near chance, no single change need show a gain."""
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
        """An earlier one is the smaller change, and stays unless a later one gains on it."""
        for other in others:
            best = other if self._gains(other, best) else best
        return best

    def _gains(self, challenger: Preparation, holder: Preparation) -> bool:
        """Most wrong ones show it on a few samples, and are not run on more."""
        for count in _ROUNDS:
            try:
                theirs, ours = map(self._truth.skill, self.scores(holder, challenger, count))
            except OnnxportError:  # Too few of these have a label that counts, or the task refuses such a resize.
                continue
            is_behind = ours < _FAR_BEHIND * theirs if count == _ROUNDS[0] else ours < theirs
            # Where both are perfect so far, only more samples can tell them apart.
            if is_behind or (count != _ROUNDS[0] and ours == theirs < 1):
                return False
            if count == _ROUNDS[-1]:
                return ours > theirs + _LEAST_GAIN / 2
        return False

    def is_clearly_better(self, preparation: Preparation) -> bool:
        """By more than the choice of samples explains. The gains on random halves vary by one standard error."""
        groups, random, gains = self._first(_ROUNDS[-1]), np.random.default_rng(0), []
        own, better = self.scores(OWN, preparation, _ROUNDS[-1])
        for _ in range(_HALVINGS):
            half = [groups[at] for at in random.permutation(len(groups))[: max(len(groups) // 2, 2)]]
            try:
                theirs, ours = (self._truth.skill(self._score(each, half)) for each in (OWN, preparation))
                gains.append(ours - theirs)
            except OnnxportError:
                continue
        gain = self._truth.skill(better) - self._truth.skill(own)
        is_sure = len(gains) > 1 and gain > max(_LEAST_GAIN, _STANDARD_ERRORS * float(np.std(gains, ddof=1)))
        return is_sure and not self._truth.is_near_chance(better)

    def scores(self, first: Preparation, second: Preparation, count: int) -> tuple[Score, Score]:
        """Of both, on about the first `count` samples."""
        return self._score(first, self._first(count)), self._score(second, self._first(count))

    def _first(self, count: int) -> list[list[Sample]]:
        enough = int(np.searchsorted(np.cumsum([len(group) for group in self._groups]), count)) + 1
        return self._groups[: max(enough, 2)]

    def _score(self, preparation: Preparation, groups: Sequence[Sequence[Sample]]) -> Score:
        run, interface = self._preparer.prepared(preparation)
        self._truth.task.head.check_inputs(interface)
        samples, grades = [sample for group in groups for sample in group], self._grades.setdefault(preparation, {})
        for sample in samples:
            if sample.name not in grades:
                grades |= self._truth.grades(sample, self._preparer.values(sample), run, interface)
        return self._truth.score({sample.name: grades[sample.name] for sample in samples})
