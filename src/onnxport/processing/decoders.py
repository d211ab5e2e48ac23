"""Each family's outputs as candidate boxes with class scores, for the first picture of a batch."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from onnxport.processing.base import AnswerStep, Array, Call, optional
from onnxport.processing.boxes import CANDIDATES, CLASS_SCORES
from onnxport.processing.image import PICTURE_SIZE

Size = tuple[int, int]
"""The height and the width of the model's input."""
Decoded = tuple[Array, Array]
BoxForm = Literal["corners", "center", "top-left"]
"""What four numbers are: x1, y1, x2, y2; the centre, the width and the height; or x1, y1, the width and the height."""


def corners(centers: Array, sizes: Array) -> Array:
    """Convert centres and sizes to x1, y1, x2, y2."""
    return np.concatenate([centers - sizes / 2, centers + sizes / 2], -1)


def grid_cells(size: Size, strides: Sequence[int]) -> tuple[Array, Array]:
    """Return each cell's x and y, and its stride. The levels follow each other, each row by row."""
    levels = [np.indices((-(-size[0] // stride), -(-size[1] // stride)))[::-1].reshape(2, -1).T for stride in strides]
    return np.concatenate(levels), np.repeat(strides, [len(level) for level in levels])[:, None]


def softmax(values: Array, axis: int) -> Array:
    powers = np.exp(values - values.max(axis, keepdims=True))
    shares: Array = powers / powers.sum(axis, keepdims=True)
    return shares


def with_extras(boxes: Array, table: Array, extras: list[float]) -> Array:
    """Append the last columns of the table to its boxes. `extras` has a factor for each of those columns."""
    return np.concatenate([boxes, table[:, -len(extras) :] * extras], 1) if extras else boxes


def decode_yolov8(output: Array, transposed: bool, scale: list[float], extras: list[float]) -> Decoded:
    """Decode [1, 4 + classes + extras, candidates], or its transpose. `scale` brings x and y to pixels."""
    rows = output[0] if transposed else output[0].T
    boxes = corners(rows[:, :2] * scale, rows[:, 2:4] * scale)
    return with_extras(boxes, rows, extras), rows[:, 4 : rows.shape[1] - len(extras)]


def decode_yolov5(output: Array, scale: list[float]) -> Decoded:
    """Decode rows of centre, size, objectness and class scores. `scale` brings x and y to pixels."""
    rows = output[0]
    return corners(rows[:, :2] * scale, rows[:, 2:4] * scale), rows[:, 4:5] * rows[:, 5:]


def decode_yolox(output: Array, size: Size, strides: list[int]) -> Decoded:
    """Decode a row for each cell: the centre's offset, the log of the size, objectness and class scores."""
    rows = output[0]
    cells, stride = grid_cells(size, strides)
    boxes = corners((rows[:, :2] + cells) * stride, np.exp(np.minimum(rows[:, 2:4], 30)) * stride)
    return boxes, rows[:, 4:5] * rows[:, 5:]


def decode_nanodet(*outputs: Array, size: Size, strides: list[int]) -> Decoded:
    """Decode the scores of each level, and then the bins of each.

    A side's distance is the mean of its bins' softmax.
    """
    scores = np.concatenate(outputs[: len(strides)], 1)[0]
    bins = np.concatenate(outputs[len(strides) :], 1)[0].reshape(len(scores), 4, -1)
    cells, stride = grid_cells(size, strides)
    distances = softmax(bins, 2) @ np.arange(bins.shape[2]) * stride
    centers = (cells + 0.5) * stride
    return np.concatenate([centers - distances[:, :2], centers + distances[:, 2:]], 1), scores


def decode_fastestdet(output: Array, size: Size) -> Decoded:
    """Decode one map whose channels are objectness, the centre's offset, the size and class scores."""
    rows = output[0].reshape(output.shape[1], -1).T
    pixels = np.array(size[::-1])
    centers = (grid_cells(output.shape[2:4], [1])[0] + np.tanh(rows[:, 1:3])) / output.shape[:1:-1]
    boxes = corners(centers * pixels, (0.5 + 0.5 * np.tanh(rows[:, 3:5] / 2)) * pixels)
    return boxes, rows[:, :1].clip(0) ** 0.6 * rows[:, 5:].clip(0) ** 0.4


def decode_yunet(*outputs: Array, size: Size, strides: list[int]) -> Decoded:
    """Decode the class scores of each level, and then the objectness, the boxes and the landmarks of each."""
    count = len(strides)
    cells, stride = grid_cells(size, strides)
    face, found, boxes, points = (np.concatenate(outputs[at : at + count], 1)[0] for at in range(0, 4 * count, count))
    boxes = corners((boxes[:, :2] + cells) * stride, np.exp(np.minimum(boxes[:, 2:], 30)) * stride)
    landmarks = (points + np.tile(cells, points.shape[1] // 2)) * stride
    return np.concatenate([boxes, landmarks], 1), np.sqrt(face.clip(0, 1) * found.clip(0, 1))


def decode_ssd(scores: Array, boxes: Array, size: Size) -> Decoded:
    """Decode scores whose first class is the background, and corners that are normalised to 0-1."""
    return boxes[0] * np.tile(size[::-1], 2), scores[0, :, 1:]


def side_by_side(outputs: Sequence[Array], batched: bool, transposed: Sequence[int]) -> Array:
    """Join the outputs into one table with a row for each box.

    The outputs at the positions in `transposed` have a column for each box.
    """
    parts = []
    for position, output in enumerate(outputs):
        part = output[0] if batched else output
        part = part[0] if part.ndim > 2 and len(part) == 1 else part
        part = part.T if position in transposed else part
        parts.append(part.reshape(len(part), int(np.prod(part.shape[1:]))))
    return np.concatenate(parts, 1, dtype=np.float32)


def to_corners(boxes: Array, form: str, scale: Sequence[float]) -> Array:
    """Convert [N, 4] in a `BoxForm` to x1, y1, x2, y2, with x and y multiplied by `scale`."""
    first, second = boxes[:, :2] * scale, boxes[:, 2:] * scale
    if form == "center":
        return corners(first, second)
    return np.concatenate([first, first + second if form == "top-left" else second], 1)


def decode_final(
    *outputs: Array,
    columns: list[int],
    form: str,
    scale: list[float],
    batched: bool,
    transposed: list[int],
    extras: list[float],
) -> Decoded:
    """Decode a table of finished boxes. `columns` are the four of the box, then that of the score and the class."""
    table = side_by_side(outputs, batched, transposed)[:, [*columns, *range(-len(extras), 0)]]
    table = table[np.isfinite(table).all(1) & (table[:, 5] >= 0) & (table[:, 5] < 65536)]
    labels = np.rint(table[:, 5]).astype(int)
    class_scores = np.zeros((len(table), labels.max(initial=0) + 1), np.float32)
    class_scores[np.arange(len(table)), labels] = table[:, 4]
    return with_extras(to_corners(table[:, :4], form, scale), table, extras), class_scores


def decode_table(
    *outputs: Array,
    columns: list[int],
    objectness: list[int],
    scores: tuple[int, int],
    form: str,
    scale: list[float],
    batched: bool,
    transposed: list[int],
    extras: list[float],
) -> Decoded:
    """Decode a table with a score for each class, in the columns from `scores[0]` to before `scores[1]`.

    `columns` are the four of the box. The scores are multiplied by the column in `objectness`, if there is one.
    """
    table = side_by_side(outputs, batched, transposed)
    class_scores = table[:, scores[0] : scores[1]] * table[:, objectness].prod(1, keepdims=True)
    return with_extras(to_corners(table[:, columns], form, scale), table, extras), class_scores


def decode_detr(logits: Array, boxes: Array, picture_size: Size) -> Decoded:
    """Decode DETR's queries straight to the picture's pixels. The last class is "no object"."""
    return corners(boxes[0, :, :2], boxes[0, :, 2:]) * np.tile(picture_size[::-1], 2), softmax(logits[0], 1)[:, :-1]


class Decode(AnswerStep):
    """A step from a detector's outputs to candidates and class scores.

    Its fields, other than `inputs` and `classes`, are the keyword arguments of its function.
    """

    function: ClassVar[Callable[..., Any]]
    how: ClassVar[str]
    op: str
    inputs: list[str]
    classes: int | None
    """How many the model has, where its outputs say."""

    def answer_calls(self) -> list[Call]:
        settings = {name: value for name, value in self.settings().items() if name not in ("inputs", "classes")}
        return [Call(type(self).function, tuple(self.inputs), (CANDIDATES, CLASS_SCORES), settings)]

    def describe(self) -> str:
        return f"decode the boxes: {self.how}"


class DecodeWithExtras(Decode):
    """A decoder whose table may end in extras."""

    function: ClassVar[Callable[..., Any]]
    extras: list[float] = optional([])
    """A factor for each of the last columns, which stay with their box."""

    @property
    def _about_extras(self) -> str:
        if len(self.extras) < 2:
            return ". Keep the last value with its box" if self.extras else ""
        units = "" if set(self.extras) == {1} else " (multiply x by {:g} and y by {:g})".format(*self.extras)
        return f". Keep the last {len(self.extras)} values with their box{units}"

    def describe(self) -> str:
        return super().describe() + self._about_extras


class DecodeYolov8(DecodeWithExtras):
    function, how = decode_yolov8, "each candidate has its centre and size, and then a score for each class"
    op: Literal["decode_yolov8"] = "decode_yolov8"
    transposed: bool
    """Whether the candidates are rows, and not columns."""
    scale: list[float]
    """What x and y are multiplied by to become pixels."""


class DecodeYolov5(Decode):
    function, how = decode_yolov5, "each row has a centre and a size, and its scores are objectness x class"
    op: Literal["decode_yolov5"] = "decode_yolov5"
    scale: list[float]


class DecodeYolox(Decode):
    function, how = decode_yolox, "centre = (p + cell) x stride, size = exp(p) x stride, score = objectness x class"
    op: Literal["decode_yolox"] = "decode_yolox"
    size: Size
    strides: list[int]


class DecodeNanodet(Decode):
    function, how = (
        decode_nanodet,
        "each side is stride x sum(i x softmax(values)[i]) away from the centre of its grid cell",
    )
    op: Literal["decode_nanodet"] = "decode_nanodet"
    size: Size
    strides: list[int]


class DecodeFastestdet(Decode):
    function, how = decode_fastestdet, "centre = cell + tanh(p), size = sigmoid(p), score = objectness^0.6 x class^0.4"
    op: Literal["decode_fastestdet"] = "decode_fastestdet"
    size: Size


class DecodeYunet(Decode):
    function = decode_yunet
    how = "centre and landmarks = (p + cell) x stride, size = exp(p) x stride, score = sqrt(class x objectness)"
    op: Literal["decode_yunet"] = "decode_yunet"
    size: Size
    strides: list[int]


class DecodeSsd(Decode):
    function, how = decode_ssd, "the corners are normalised to 0-1, and the first class is the background"
    op: Literal["decode_ssd"] = "decode_ssd"
    size: Size


class DecodeRows(DecodeWithExtras):
    """A decoder for outputs that are a table when they stand side by side."""

    function: ClassVar[Callable[..., Any]]
    columns: list[int]
    form: BoxForm = optional("corners")
    scale: list[float]
    batched: bool
    transposed: list[int] = optional([])

    def describe(self) -> str:
        box = {"corners": "corners", "center": "centre and size", "top-left": "top left corner and size"}[self.form]
        units = "" if self.scale == [1, 1] else " (multiply x by {:g} and y by {:g})".format(*self.scale)
        place = f"a box's {box} in columns {self.columns[:4]}{units}"
        return f"decode the boxes: each row has {place}, {self.how}{self._about_extras}"


class DecodeFinal(DecodeRows):
    function, how = decode_final, "and its score and class"
    op: Literal["decode_final"] = "decode_final"


class DecodeTable(DecodeRows):
    function, how = decode_table, "and a score for each class"
    op: Literal["decode_table"] = "decode_table"
    objectness: list[int]
    scores: tuple[int, int]


class DecodeDetr(Decode):
    how = "centre and size are normalised to 0-1, and the scores are a softmax whose last class is no object"
    op: Literal["decode_detr"] = "decode_detr"

    def answer_calls(self) -> list[Call]:
        return [Call(decode_detr, (*self.inputs, PICTURE_SIZE), (CANDIDATES, CLASS_SCORES))]


DecodeStep = (
    DecodeDetr
    | DecodeYolov8
    | DecodeYolov5
    | DecodeYolox
    | DecodeNanodet
    | DecodeFastestdet
    | DecodeYunet
    | DecodeSsd
    | DecodeFinal
    | DecodeTable
)
