"""Whether a tail decodes as YOLOv8, YOLOv5 or YOLOX does. It is shown objects, and must give their boxes back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations
from typing import Any, Literal

import numpy as np

from onnxport.errors import RunError
from onnxport.passes.constants import array_of
from onnxport.passes.graph import is_op
from onnxport.processing import Array, Tensors, decoders, heads, run_calls
from onnxport.processing.base import AnswerStep
from onnxport.processing.boxes import DETECTIONS, NonMaxSuppression, Suppression
from onnxport.processing.decoders import DecodeStep
from onnxport.processing.heads import HeadStep
from onnxport.tasks.detection.extras import Extras
from onnxport.tasks.detection.graph import Tail

HEAD_OUTPUT = "head"
EVERY_BOX = NonMaxSuppression(score_threshold=0.3, iou_threshold=None, max_boxes=1000, every_class=True)
_USUAL_BINS = (16, 17, 8, 1)
_MAX_ANCHORS = 9
_SURE = 8.0
Kind = Literal["yolov8", "yolov5", "yolox"]


@dataclass(frozen=True)
class Scene:
    """Maps with objects in known places, and the tail's outputs for them."""

    maps: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class HeadGuess:
    """One way in which the channels of the maps could be meant."""

    tail: Tail
    kind: Kind
    levels: list[list[str]]
    classes: int
    bins: int = 1
    anchors: int = 1
    extras: Extras = field(default_factory=Extras)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """One of the extras' `head_settings`."""

    def steps(self, decode: DecodeStep) -> tuple[HeadStep, DecodeStep]:
        """Return the steps from the maps to candidate boxes.

        `decode` reads the tail's outputs, in which YOLOv5's anchors are measured.
        """
        levels = self.levels
        names = [HEAD_OUTPUT]
        size = self.tail.size
        classes = self.classes
        strides = [self.tail.stride(level) for level in levels]
        if self.kind == "yolov8":
            count = self.extras.count
            own = {"bins": self.bins, "rounded": self._rounded_constants, "extras": count, **self.settings}
            return (
                self.extras.head(levels=levels, outputs=names, size=size, strides=strides, **own),
                decoders.DecodeYolov8(
                    inputs=names, classes=classes, transposed=False, scale=[1, 1], extras=[1] * count
                ),
            )
        if self.kind == "yolox":
            return (
                heads.YoloxHead(levels=levels, outputs=names),
                decoders.DecodeYolox(inputs=names, classes=classes, size=size, strides=strides),
            )
        return (
            heads.Yolov5Head(levels=levels, outputs=names, strides=strides, anchors=self._anchor_sizes(decode)),
            decoders.DecodeYolov5(inputs=names, classes=classes, scale=[1, 1]),
        )

    @cached_property
    def _rounded_constants(self) -> list[list[float]]:
        """The head's `rounded`. It is empty unless a quantisation has moved the tail's constants off the usual ones."""
        tail = self.tail
        strides = [tail.stride(level) for level in self.levels]
        cells, stride = decoders.grid_cells(tail.size, strides)
        cells, stride = cells.T.ravel(), stride.ravel()

        def constant_near(usual: Array, operator: str) -> Array | None:
            nodes = [node for node in tail.nodes if is_op(node, operator)]
            found = [each for node in nodes for each in map(array_of, node.inputs) if each is not None]
            alike = (each.ravel() for each in found if each.size == usual.size)
            return next((each for each in alike if np.abs(each - usual).mean() < 0.2), None)

        def row(usual: Array, picked: Array, *operators: str) -> list[float]:
            own = next((each for op in operators if (each := constant_near(usual, op)) is not None), usual)
            return [float(f"{value:.7g}") for value in own[picked]]

        bins, by_cell = np.arange(self.bins), np.unique(cells, return_index=True)[1]
        parts = [
            (bins, bins, ("Conv", "MatMul") if self.bins > 1 else ()),
            (stride, (stride[:, None] == strides).argmax(0), ("Mul",)),
            (cells + 0.5, by_cell, ("Sub", "Add")),
            (cells + 0.5, by_cell, ("Add",)),
            (cells + self.settings.get("offset", 0), by_cell, ("Add",)),
        ]
        rounded = [row(usual, picked, *operators) for usual, picked, operators in parts]
        return [] if rounded == [row(usual, picked) for usual, picked, _ in parts] else rounded

    def explains(self, decode: DecodeStep, *, with_scores: bool = True) -> bool:
        """Whether `decode` reads this head's best box in the tail's outputs, and none that the head does not give."""
        tail_steps = [decode, EVERY_BOX if with_scores else EVERY_BOX.model_copy(update={"score_threshold": 1e-4})]

        def is_explained(from_head: Array, found: Array) -> bool:
            if not with_scores:
                return self._within(from_head[:1], found, columns=4)
            return self._within(from_head[:1], found) and self._within(found, from_head)

        return self._holds(decode, tail_steps, EVERY_BOX, is_explained)

    def gives_the_same(self, decode: DecodeStep, tail_nms: Suppression, head_nms: Suppression) -> bool:
        """Whether this head with `head_nms` keeps just the boxes that the tail keeps with `decode` and `tail_nms`."""

        def same(kept: Array, found: Array) -> bool:
            return len(kept) == len(found) and self._within(found, kept) and self._within(kept, found)

        return self._holds(decode, [decode, tail_nms], head_nms, same)

    def _holds(
        self,
        decode: DecodeStep,
        tail_steps: Sequence[AnswerStep],
        keep: Suppression,
        relation: Callable[[Array, Array], bool],
    ) -> bool:
        """Whether `relation` holds in every scene, between this head's boxes after `keep` and those of `tail_steps`."""
        count = 0
        try:
            head_steps = [*self.steps(decode), keep]
            for scene in self.scenes:
                found = detections(tail_steps, scene.outputs)
                if not relation(detections(head_steps, scene.maps), found):
                    return False
                count += len(found)
        except (RunError, IndexError):  # An anchor that gives no box.
            return False
        return count > 0

    def _within(self, some: Array, others: Array, columns: int | None = None) -> bool:
        """Whether each detection is among the others. A tail may clip or truncate boxes, or compute in fp16."""
        limits = np.tile(self.tail.size[::-1], 2)
        first, second = (np.column_stack([rows[:, :4].clip(0, limits), rows[:, 4:]]) for rows in (some, others))
        is_half = any(self.tail.tensors[name].itemsize < 4 for name in self.levels[0])
        of_extras = np.where(self.extras.are_places, max(limits), 4)
        tolerance = (3e-3 if is_half else 1e-4) * np.array([*[max(limits)] * 4, 1, 1, *of_extras])
        if any((rows[:, :4] == np.rint(rows[:, :4])).all() for rows in (some, others)):
            tolerance[:4] += 1
        is_close = np.abs(first[:, None] - second) <= tolerance
        return bool(is_close[..., :columns].all(2).any(1).all())

    @cached_property
    def scenes(self) -> list[Scene]:
        """In each level, two cells with the same box: of one class, of two, and with two classes in one cell."""
        random = np.random.default_rng(0)
        scenes = []
        for first, second in (([-1], [-1]), ([1], [2]), ([0, 1], [0])):
            maps = self.tail.empty_maps()
            for level in self.levels:
                height, width = self.tail.grid(level)
                y, x = int(random.integers(height)), int(random.integers(max(width - 1, 1)))
                half_size, down = random.uniform(1, 2.4, 2), random.uniform(-0.4, 0.4)
                anchor = int(random.integers(self.anchors))
                extras = random.uniform(-1, 1, self.extras.count)
                for column, right, labels in ((x, 0.45, first), (min(x + 1, width - 1), -0.5, second)):
                    logits = {label % self.classes: random.uniform(0.8, 3.5) for label in labels}
                    offset = complex(right, down) * np.exp(-1j * self.extras.angle(extras, self.settings))
                    box = self._box_values(np.array([offset.real, offset.imag]), half_size)
                    self._put(maps, level, (y, column), anchor, box, random.uniform(2, 4), logits)
                    if self.extras.count:
                        maps[level[-1]][:, :, y, column] = extras
            scenes.append(Scene(maps, self.tail.run(maps)))
        return scenes

    def _box_values(self, offset: Array, half_size: Array) -> Array:
        """Return the channel values for a box whose centre is `offset` from the middle of its cell.

        Both arguments are x and y, in cells.
        """
        if self.kind == "yolox":
            return np.concatenate([0.5 + offset, np.log(2 * half_size)])
        if self.kind == "yolov5":
            return np.concatenate([np.log((1 + offset) / (1 - offset)), half_size - 1])
        distances = np.concatenate([half_size - offset, half_size + offset])
        if self.bins == 1:
            return distances
        return np.ravel(-np.minimum((np.arange(self.bins) - distances[:, None]) ** 2, 20))

    def _put(
        self,
        maps: Tensors,
        level: list[str],
        cell: tuple[int, int],
        anchor: int,
        box: Array,
        objectness: float,
        logits: dict[int, float],
    ) -> None:
        """Write one object into `maps`, at this level, cell and anchor. `logits` are by class."""
        cells = [maps[name][:, :, cell[0], cell[1]] for name in level]
        values = np.concatenate([each[0] for each in cells])
        fields = values.reshape(self.anchors, -1)[anchor]
        fields[: len(box)] = box
        if self.kind != "yolov8":
            fields[4] = objectness
        for label, logit in logits.items():
            fields[label - self.classes - self.extras.count] = logit
        for each, part in zip(cells, np.split(values, np.cumsum([each.shape[1] for each in cells])[:-1]), strict=True):
            each[:] = part

    @cached_property
    def _anchor_outputs(self) -> list[list[Tensors]]:
        """The tail's outputs for each anchor of each level, with an object of just its size in the middle."""
        found: list[list[Tensors]] = []
        for level in self.levels:
            height, width = self.tail.grid(level)
            found.append([])
            for anchor in range(self.anchors):
                maps = self.tail.empty_maps()
                self._put(maps, level, (height // 2, width // 2), anchor, np.array([0, 0, -1, -1]), _SURE, {0: _SURE})
                found[-1].append(self.tail.run(maps))
        return found

    def _anchor_sizes(self, decode: DecodeStep) -> list[list[tuple[float, float]]]:
        """Measure the anchors, on boxes too small to be clipped. Exporters hold them in many forms."""
        share = float(2 * heads.sigmoid(np.array(-1.0))) ** 2

        def size_in(outputs: Tensors) -> tuple[float, float]:
            x1, y1, x2, y2 = detections([decode, EVERY_BOX], outputs)[0, :4].astype(float)
            return float(f"{(x2 - x1) / share:.5g}"), float(f"{(y2 - y1) / share:.5g}")

        return [[size_in(outputs) for outputs in level] for level in self._anchor_outputs]


def detections(steps: Sequence[AnswerStep], values: Tensors) -> Array:
    """Run decoding steps on these values, and return the boxes."""
    with np.errstate(all="ignore"):
        return np.asarray(run_calls([call for step in steps for call in step.answer_calls()], values)[DETECTIONS])


def head_guesses(tail: Tail, extras: Extras) -> Iterator[HeadGuess]:
    """Yield the heads that the numbers of channels allow. Every level must have the same numbers."""
    channels = {tuple(tail.tensors[name].shape[1] for name in level) for level in tail.levels}
    if len(channels) != 1 or len(tail.levels[0]) > 3:
        return
    (counts,) = channels
    total = sum(counts)
    for order in permutations(range(len(counts))):
        levels = [[level[at] for at in order] for level in tail.levels]
        first = counts[order[0]]
        if extras.count:  # They have a map of their own.
            if len(counts) == 3 and first % 4 == 0 and counts[order[2]] == extras.count:
                for settings in extras.head_settings:
                    yield HeadGuess(tail, "yolov8", levels, counts[order[1]], first // 4, 1, extras, settings)
            continue
        if len(counts) == 2 and first % 4 == 0:
            yield HeadGuess(tail, "yolov8", levels, total - first, bins=first // 4)
        if total > 5 and (len(counts) == 1 or first == 4):
            yield HeadGuess(tail, "yolox", levels, total - 5)
    if len(counts) == 1 and not extras.count:
        for anchors in sorted(range(1, _MAX_ANCHORS + 1), key=lambda count: count != 3):
            if total % anchors == 0 and total // anchors > 5:
                yield HeadGuess(tail, "yolov5", tail.levels, total // anchors - 5, anchors=anchors)
        for bins in _USUAL_BINS:
            if total > 4 * bins:
                yield HeadGuess(tail, "yolov8", tail.levels, total - 4 * bins, bins=bins)
