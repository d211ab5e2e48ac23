"""Outputs that are a table with a row for each box, and the ways in which such a table can be read."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations

import numpy as np

from onnxport.processing import Array, Tensors, decoders
from onnxport.processing.decoders import BoxForm, DecodeStep, Size
from onnxport.tasks.detection.extras import Extras

BOX_NAMES: dict[BoxForm, tuple[str, ...]] = {
    "corners": ("x1", "y1", "x2", "y2"),
    "center": ("cx", "cy", "w", "h"),
    "top-left": ("x1", "y1", "w", "h"),
}
Scale = tuple[float, float]
PIXELS: Scale = (1.0, 1.0)


@dataclass(frozen=True)
class Layout:
    """Outputs that form one table when they stand side by side."""

    names: tuple[str, ...]
    widths: tuple[int, ...]
    batched: bool
    transposed: tuple[int, ...]
    """The positions of the outputs that have a column for each box."""
    extras: Extras = field(default_factory=Extras)

    @property
    def width(self) -> int:
        """The number of columns before the extras."""
        return sum(self.widths) - self.extras.count

    def table(self, outputs: Tensors) -> Array:
        """Return the table, without the rows that pad it to a fixed length or are not finite."""
        table = decoders.side_by_side([outputs[name] for name in self.names], self.batched, self.transposed)
        return np.asarray(table[np.isfinite(table).all(1) & (table > 0).any(1)])

    def output_of(self, column: int) -> int:
        """Return the position of the output that holds this column."""
        return int(np.searchsorted(np.cumsum(self.widths), column, "right"))


@dataclass(frozen=True)
class ScoreColumns:
    """The columns of a table that hold a box's scores and its class."""

    scores: range
    """One column for each class, or the only score where there is a `label`."""
    label: int | None = None
    objectness: int | None = None
    skipped: int | None = None
    """A softmax's background, or the number of the picture in its batch."""

    def best(self, table: Array) -> tuple[Array, Array]:
        """Return each row's highest score, and its class."""
        scores = table[:, self.scores.start : self.scores.stop]
        factor = 1 if self.objectness is None else table[:, self.objectness]
        labels = scores.argmax(1) if self.label is None else table[:, self.label]
        return scores.max(1) * factor, labels

    def others(self, width: int) -> list[int]:
        """Return the remaining columns, which hold the box."""
        taken = {*self.scores, self.label, self.objectness, self.skipped}
        return [column for column in range(width) if column not in taken]


@dataclass(frozen=True)
class Reading:
    """One meaning for every column of a table."""

    layout: Layout
    columns: ScoreColumns
    box: tuple[int, ...]
    """The columns of the four `BOX_NAMES` of its form."""
    form: BoxForm
    scale: Scale = PIXELS
    """What x and y are multiplied by to become pixels."""
    factors: tuple[float, ...] = ()
    """The same for each column of the extras."""

    @property
    def classes(self) -> int | None:
        return len(self.columns.scores) if self.columns.label is None else None

    @property
    def has_background(self) -> bool:
        return self.columns.label is None and self.columns.skipped is not None

    @property
    def is_in_the_usual_order(self) -> bool:
        """The box comes first, with x before y, and the score before the class."""
        return self.box == (0, 1, 2, 3) and self.columns.scores.start == (4 if self.columns.objectness is None else 5)

    @property
    def has_the_usual_box(self) -> bool:
        """Its four columns follow each other, with x first or with y first."""
        return tuple(column - min(self.box) for column in self.box) in ((0, 1, 2, 3), (1, 0, 3, 2))

    def corners(self, table: Array) -> Array:
        return decoders.to_corners(table[:, self.box].astype(np.float64), self.form, self.scale)

    def is_normalized(self, size: Size) -> bool:
        return self.scale == size[::-1]

    def column_names(self) -> str:
        """Return the names of the columns, as --decoder takes them."""
        columns = self.columns
        names = dict(zip(self.box, BOX_NAMES[self.form], strict=True))
        names[columns.scores.start] = "scores" if columns.label is None else "score"
        for column, name in ((columns.label, "class"), (columns.objectness, "objectness"), (columns.skipped, "skip")):
            if column is not None:
                names[column] = name
        if self.layout.extras.count:
            names[self.layout.width] = self.layout.extras.column_name
        return ",".join(names[column] for column in sorted(names))

    def step(self, size: Size) -> DecodeStep:
        """Return the decoding step. The tables of the best known families have simpler steps of their own."""
        layout = self.layout
        columns = self.columns
        scale = list(self.scale)
        inputs = list(layout.names)
        extras = list(self.factors)
        is_plain = layout.batched and not layout.transposed
        if layout.batched and len(inputs) == 1 and self.form == "center" and self.is_in_the_usual_order:
            if columns == ScoreColumns(range(4, layout.width)):
                return decoders.DecodeYolov8(
                    inputs=inputs, classes=self.classes, transposed=is_plain, scale=scale, extras=extras
                )
            if columns == ScoreColumns(range(5, layout.width), objectness=4) and is_plain and not extras:
                return decoders.DecodeYolov5(inputs=inputs, classes=self.classes, scale=scale)
        if is_plain and len(inputs) == 2 and self.is_normalized(size):
            if self.column_names() == "skip,scores,x1,y1,x2,y2" and layout.widths[1] == 4:
                return decoders.DecodeSsd(inputs=inputs, classes=self.classes, size=size)
            if self.column_names() == "x1,y1,x2,y2,skip,scores" and layout.widths[0] == 4:
                return decoders.DecodeSsd(inputs=inputs[::-1], classes=self.classes, size=size)
        if columns.label is not None:
            return decoders.DecodeFinal(
                inputs=inputs,
                classes=None,
                columns=[*self.box, columns.scores.start, columns.label],
                form=self.form,
                scale=scale,
                batched=layout.batched,
                transposed=list(layout.transposed),
                extras=extras,
            )
        return decoders.DecodeTable(
            inputs=inputs,
            classes=self.classes,
            columns=list(self.box),
            objectness=[] if columns.objectness is None else [columns.objectness],
            scores=(columns.scores.start, columns.scores.stop),
            form=self.form,
            scale=scale,
            batched=layout.batched,
            transposed=list(layout.transposed),
            extras=extras,
        )


def layouts(outputs: Tensors) -> list[Layout]:
    """Return the tables that the outputs could be: all with one number of rows together, and then each alone."""
    outputs = {
        name: output
        for name, output in outputs.items()
        if output.size != 1 or not re.search("num|count", str(name), re.IGNORECASE)
    }
    together = []
    alone = []
    for name, output in outputs.items():
        batched = output.ndim > 2
        sizes = _sizes(output, batched)
        if len(sizes) < 2:
            continue
        row_counts = sizes if len(sizes) == 2 else sizes[:1]  # A matrix may have a column for each box.
        for rows in dict.fromkeys(row_counts):
            together.append(_layout(outputs, rows, batched))
            alone.append(_layout({name: output}, rows, batched))
    return [layout for layout in dict.fromkeys(together + alone) if layout.width > 4]


def _sizes(output: Array, batched: bool) -> tuple[int, ...]:
    """Return an output's shape without the batch, and without the extra axis of Caffe's and OpenVINO's [1, 1, N, 7]."""
    sizes = output.shape[1:] if batched else output.shape
    return sizes[1:] if len(sizes) > 2 and sizes[0] == 1 else sizes


def _layout(outputs: Tensors, rows: int, batched: bool) -> Layout:
    names = list[str]()
    widths = list[int]()
    transposed = list[int]()
    for name, output in outputs.items():
        sizes = _sizes(output, batched)
        if sizes[:1] == (rows,) and sum(size != 1 for size in sizes[1:]) < 2:
            widths.append(int(np.prod(sizes[1:])))
        elif sizes[1:] == (rows,):
            transposed.append(len(names))
            widths.append(sizes[0])
        else:
            continue
        names.append(str(name))
    return Layout(tuple(names), tuple(widths), batched, tuple(transposed))


def score_columns(layout: Layout, rows: Array) -> Iterator[ScoreColumns]:
    """Yield each choice of score columns that these rows allow: scores lie from 0 to 1, and classes are whole."""
    width = layout.width
    rows = rows[:, :width]
    lowest = rows.min(0, initial=np.inf)
    highest = rows.max(0, initial=-np.inf)
    in_range = (lowest >= -1e-4) & (highest <= 1 + 1e-4)
    is_whole = (rows == np.rint(rows)).all(0)
    has_fractions = ~is_whole | (len(rows) == 0)

    if width in (6, 7):
        for *skipped, score, label in permutations(range(width), width - 4):
            is_picture_number = not rows[:, skipped].any()
            if in_range[score] and has_fractions[score] and is_whole[label] and is_picture_number:
                yield ScoreColumns(range(score, score + 1), label, skipped=skipped[0] if skipped else None)

    def are_classes(columns: range) -> bool:
        """Whether these can be class scores. Ones, or ones and zeros, cannot. In a narrow table, nor can zeros."""
        if width <= 7:
            return bool(has_fractions[columns].all())
        return has_fractions[columns].any() and not (~has_fractions[columns] & (highest[columns] > 0)).any()

    for block in (range(4, width), range(width - 4)):
        if not in_range[block].all():
            continue
        if len(block) > 1 and len(rows) and np.allclose(rows[:, block].sum(1), 1, atol=0.02):
            if np.median(rows[:, block[-1]]) > 0.5:
                yield ScoreColumns(block[:-1], skipped=block[-1])
            else:
                yield ScoreColumns(block[1:], skipped=block[0])
            continue
        if are_classes(block):
            yield ScoreColumns(block)
        for objectness, classes in ((block[0], block[1:]), (block[-1], block[:-1])):
            if classes and are_classes(classes) and (highest[objectness] > 0 or not len(rows)):
                yield ScoreColumns(classes, objectness=objectness)


def readings(layout: Layout, choices: Sequence[ScoreColumns]) -> Iterator[Reading]:
    """Yield each of the `choices` with the other four columns in every order and form, as pixels."""
    for columns in choices:
        for box in permutations(columns.others(layout.width)):
            for form in BOX_NAMES:
                reading = Reading(layout, columns, box, form)
                # Only the usual tables are known to have extras.
                is_usual = reading.is_in_the_usual_order and form != "top-left"
                if not layout.extras.count or (is_usual and layout.extras.go_with(form)):
                    yield reading
