"""Which readings of a table its graph and its values bear out.

The source and the build share their decoder, so no comparison of the two can show that it is wrong. It needs this
evidence of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from onnxport.core.arrays import correlation
from onnxport.errors import RunError
from onnxport.processing import Array
from onnxport.processing.decoders import side_by_side
from onnxport.tasks.detection.graph import LARGEST_SHARE, Tail
from onnxport.tasks.detection.tables import PIXELS, Layout, Reading, Scale, ScoreColumns, readings, score_columns
from onnxport.tasks.detection.undecoded import anchors_on_a_grid
from onnxport.tasks.detection.yolo_heads import Kind, head_guesses

_MAX_ROWS = 2000
_ENOUGH_ROWS = 20
_BACKGROUND_SCORE = 0.15
"""Some row of a table with a score for each class stays below it, since not every row holds an object."""


@dataclass(frozen=True)
class _Move:
    """The tables for one object: where it starts, further right, and further down."""

    tables: list[Array]
    distance: Array
    """How far it moves, as x and y in pixels."""


class TableEvidence:
    """Tests the readings of one table, by running the tail of its graph and by looking at its values."""

    def __init__(self, layout: Layout, tail: Tail) -> None:
        self.layout, self.tail = layout, tail
        self.rows = layout.table(tail.tensors)
        """The table for the generated picture."""
        self.head: Kind | None = None
        """The family whose head the tail turned out to be."""
        self.shows_the_axes = False
        """Whether the readings that are `possible` have x and y right."""
        self._sampled = self.rows[:: max(len(self.rows) // _MAX_ROWS, 1)]
        self._best_rows = cache(self._find_best_rows)

    def possible(self, *, is_named: bool) -> list[Reading]:
        """Return the readings that nothing contradicts.

        With `is_named` the user has chosen one. It is then held to the values alone if the tail supports none.
        """
        tables = [table for move in self._moves for table in move.tables]
        rows = np.concatenate([self.rows, *tables])
        unscaled = list(readings(self.layout, list(score_columns(self.layout, rows))))

        def with_factors(reading: Reading) -> Reading:
            factors = self.layout.extras.factors(self.rows if len(self.rows) else rows, reading.scale, self.tail.size)
            return replace(reading, factors=tuple(factors))

        moving = [with_factors(scaled) for each in unscaled if (scaled := self._moving_with_the_object(each))]
        if moving:
            self.shows_the_axes = True
            return self._explained_by_a_head(moving, is_named=is_named)
        if self._moves and not is_named:
            return []
        return [with_factors(each) for each in map(self._scaled_by_magnitude, unscaled) if self._gives_real_boxes(each)]

    def likeliest(self, possible: Sequence[Reading], *, y_first: bool) -> list[Reading]:
        """Return the readings without those that fit the values clearly worse, or that no exporter writes.

        `y_first` says that the file comes from TensorFlow, for where nothing shows which axis is which.
        """
        if self.head:
            return list(possible)
        left = prefer(possible, lambda each: (each.box[0] < each.box[1]) == (each.box[2] < each.box[3]))
        left = prefer(left, lambda each: each.columns.objectness != each.columns.scores.stop or self._is_apart(each))
        left = prefer(left, lambda each: self.anchors(each) is not None)
        left = prefer(left, lambda each: (each.box[1] < each.box[0]) == y_first)
        if "TopK" in self.tail.operators:
            left = prefer(left, lambda each: bool((np.diff(each.columns.best(self.rows)[0]) <= 0).all()))
        # Overrunning the picture is weak evidence. It never pushes out the best of the usual readings, and a corner
        # with a size, which is rare, pushes out none. Where several are left, the user is asked.
        overruns = {each: self._overrun(each) for each in left}
        common = sorted((each for each in left if each.form != "top-left"), key=lambda each: overruns[each].sum())
        if not common:
            return left
        usual = [each for each in common if each.has_the_usual_box][:1]
        return [each for each in left if each in usual or (overruns[each] <= 2 * overruns[common[0]] + 0.005).all()]

    def is_certain(self, reading: Reading) -> bool:
        """Whether the only reading that is left may be taken unasked. Values alone vouch only for a usual one."""
        if self.head or self.shows_the_axes:
            return bool(self.head) or reading.form != "top-left"
        has_background = not len(self.rows) or reading.columns.best(self.rows)[0].min() < _BACKGROUND_SCORE
        is_dense = reading.columns.label is None
        return reading.form != "top-left" and reading.has_the_usual_box and (has_background or not is_dense)

    def distinct(self, found: Sequence[Reading]) -> list[Reading]:
        """Keep one of each set of readings that give the same boxes, as in a table with two columns of zeros."""
        rows = np.concatenate([self._sampled, *(table[:_MAX_ROWS] for move in self._moves for table in move.tables)])
        answers: dict[object, Reading] = {}
        for each in found:
            answer = np.column_stack([each.corners(rows), *each.columns.best(rows)])
            answers.setdefault(answer.tobytes() if len(rows) else each, each)
        return list(answers.values())

    def anchors(self, reading: Reading) -> int | None:
        """Return how many rows each cell has, if the rows run through the cells of a head's grids."""
        layout = self.layout
        table = side_by_side([self.tail.tensors[name] for name in layout.names], layout.batched, layout.transposed)
        boxes = reading.corners(table)
        return anchors_on_a_grid((boxes[:, :2] + boxes[:, 2:]) / 2, self.tail.size)

    def _is_apart(self, reading: Reading) -> bool:
        """Whether the objectness is an output of its own."""
        objectness = reading.columns.objectness
        return objectness is not None and self.layout.widths[self.layout.output_of(objectness)] == 1

    # An object that moves

    @cached_property
    def _moves(self) -> list[_Move]:
        """The tables for an object that moves. Empty if the tail does not run alone, or finds nothing."""
        if not self.tail.levels:
            return []
        try:
            empty = self.layout.table(self.tail.run(self.tail.empty_maps()))
            return [move for move in self._try_moves() if not np.array_equal(move.tables[0], empty)]
        except (RunError, ValueError):
            return []

    def _try_moves(self) -> Iterator[_Move]:
        """Run the tail on maps with one object in three places.

        Which channels are scores is not known. So all are high in the object's cell, in a few different ways.
        """
        tail = self.tail
        random = np.random.default_rng(0)
        level = max(tail.levels, key=tail.grid)
        start = [int(0.3 * cells) for cells in tail.grid(level)]
        end = [cells - 1 - first for cells, first in zip(tail.grid(level), start, strict=True)]
        if min(tail.grid(level)) < 2:
            return
        for highest in (2.5, 2.5, 8):
            values = {name: random.uniform(0.5, highest, tail.tensors[name].shape[1]) for name in level}
            tables = []
            for y, x in (start, (start[0], end[1]), (end[0], start[1])):
                maps = tail.empty_maps()
                for name in level:
                    maps[name][:, :, y, x] = values[name]
                tables.append(self.layout.table(tail.run(maps)))
            yield _Move(tables, np.subtract(end, start)[::-1] * tail.stride(level))

    def _find_best_rows(self, columns: ScoreColumns) -> list[tuple[Array, Array]]:
        """Return the object's three rows and its distance, for each move that leaves its scores as they are."""
        found = []
        for move in self._moves:
            if all(len(table) for table in move.tables):
                rows = np.stack([table[columns.best(table)[0].argmax()] for table in move.tables])
                unmoved = np.delete(rows[:, : self.layout.width], columns.others(self.layout.width), axis=1)
                if np.allclose(unmoved, unmoved[0], atol=0.01):
                    found.append((rows, move.distance))
        return found

    def _moving_with_the_object(self, reading: Reading) -> Reading | None:
        """Return the reading with its scale, if its best box moves as the object does and keeps its size."""
        for rows, distance in self._best_rows(reading.columns):
            boxes = reading.corners(rows)
            centers, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
            along = np.diag(centers[1:] - centers[0])
            if (along <= 0).any() or (sizes <= 0).any():
                continue
            across = np.diag(np.fliplr(centers[1:] - centers[0]))[::-1]
            is_clipped = reading.form == "corners" and not boxes[0, :2].all()
            slack = (0.5 if is_clipped else 0.1) * along
            if (np.abs(across) <= 0.1 * along).all() and (np.abs(sizes - sizes[0]) <= slack).all():
                return replace(reading, scale=self._usual_scale(distance / along, is_clipped=is_clipped))
        return None

    def _usual_scale(self, measured: Array, *, is_clipped: bool) -> Scale:
        height, width = (float(side) for side in self.tail.size)
        usual = [PIXELS, (width, height), (width, width), (height, height)]
        errors = [np.abs(np.log(measured / scale)).max() for scale in usual]
        if min(errors) < 0.05 or is_clipped:
            return usual[int(np.argmin(errors))]
        return float(f"{measured[0]:.6g}"), float(f"{measured[1]:.6g}")

    def _explained_by_a_head(self, moving: list[Reading], *, is_named: bool) -> list[Reading]:
        """Narrow the readings down to those that a known head gives, if the tail is one.

        That settles what a move cannot: which size is the width, and whether there is an objectness.
        """
        steps = {each: each.step(self.tail.size) for each in moving}
        for guess in head_guesses(self.tail, self.layout.extras):
            fitting = [each for each in moving if each.classes in (None, guess.classes)]
            if explained := [each for each in fitting if guess.explains(steps[each])]:
                self.head = guess.kind
                return explained
            has_objectness = guess.kind != "yolov8" and not is_named
            if has_objectness and any(guess.explains(steps[each], with_scores=False) for each in fitting):
                return []  # Its objectness may be in any column.
        return [each for each in moving if self._gives_real_boxes(each)]

    # The values for a picture

    def _scaled_by_magnitude(self, reading: Reading) -> Reading:
        height, width = self.tail.size
        is_shares = 0 < np.abs(self._sampled[:, reading.box]).max(initial=0) < LARGEST_SHARE
        return replace(reading, scale=(float(width), float(height))) if is_shares else reading

    def _shares(self, reading: Reading) -> Array:
        return np.asarray(reading.corners(self._sampled) / np.tile(self.tail.size[::-1], 2))

    def _gives_real_boxes(self, reading: Reading) -> bool:
        """Whether x2 is not below x1, the centres lie over the picture, and sizes do not grow with position."""
        boxes = self._shares(reading)
        if not len(boxes):
            return True
        centers, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        if (sizes >= -1e-4).all(1).mean() < 0.95 or (np.abs(centers - 0.5) < 0.6).all(1).mean() < 0.9:
            return False
        if len(boxes) < _ENOUGH_ROWS or self.shows_the_axes:
            return True
        grows = all(correlation(centers[:, axis], sizes[:, axis]) > 0.7 for axis in (0, 1))
        return not grows and bool((np.ptp(centers, 0) > 0.25).all())

    def _overrun(self, reading: Reading) -> Array:
        """Return how much of the boxes lies beyond the picture: in all, and more on one side than on the other."""
        boxes = self._shares(reading)
        if not len(boxes):
            return np.zeros(2)
        sizes = np.maximum(boxes[:, 2:] - boxes[:, :2], 1e-6)
        before, after = ((beyond / sizes).clip(0, 1).mean(0) for beyond in (-boxes[:, :2], boxes[:, 2:] - 1))
        return np.array([(after + before).sum(), np.abs(after - before).sum()])


def prefer(found: Sequence[Reading], is_better: Callable[[Reading], bool]) -> list[Reading]:
    """Return the readings for which `is_better` holds, or all of them if it holds for none."""
    return [each for each in found if is_better(each)] or list(found)
