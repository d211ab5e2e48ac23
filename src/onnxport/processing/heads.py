"""The tail of each family's graph, from its last convolutions to the source's outputs, for when it is cut off.

Each function takes one map for each level, [N, channels, H, W]: that level's outputs, joined along the channels.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np

from onnxport.processing.base import AnswerStep, Array, Call, optional
from onnxport.processing.decoders import Size, corners, grid_cells, softmax


def join_channels(*maps: Array) -> Array:
    return np.concatenate(maps, 1).astype(np.float32)


def sigmoid(values: Array) -> Array:
    scores: Array = np.exp(-np.logaddexp(0, -values))
    return scores


def cell_rows(level: Array) -> Array:
    """Rearrange a map of [N, channels, H, W] as [N, cells, channels]."""
    return level.reshape(*level.shape[:2], -1).transpose(0, 2, 1)


def head_grid(
    size: Size, strides: list[int], rounded: list[list[float]], row: int, offset: float
) -> tuple[Array, Array]:
    """Return x and y of each cell plus the `offset`, and its stride. With `rounded`, x and y come from its `row`."""
    cells, stride = grid_cells(size, strides)
    if not rounded:
        return cells + offset, stride
    levels = (stride == strides).argmax(1)[:, None]
    return np.array(rounded[row], np.float32)[cells.astype(int)], np.array(rounded[1], np.float32)[levels]


def yolov8_head(
    *levels: Array, size: Size, strides: list[int], bins: int, rounded: list[list[float]], logits: bool, extras: int
) -> Array:
    """Compute [N, 4 + classes + extras, cells] from maps that hold the bins of four sides, the classes and the extras.

    The classes are `logits` or scores. With one bin, that is the distance itself. The extras stay as they are.
    """
    rows = np.concatenate([cell_rows(level) for level in levels], 1)
    (near, stride), (far, _) = (head_grid(size, strides, rounded, row, 0.5) for row in (2, 3))
    sides = rows[..., : 4 * bins].reshape(*rows.shape[:2], 4, bins)
    of_bins = np.array(rounded[0] if rounded else range(bins), np.float32)
    distances = softmax(sides, 3) @ of_bins if bins > 1 else sides[..., 0]
    centers = ((near + far) / 2 + (distances[..., 2:] - distances[..., :2]) / 2) * stride
    sizes = (far - near + distances[..., :2] + distances[..., 2:]) * stride
    boxes = np.concatenate([centers, sizes], 2).astype(np.float32)
    end = rows.shape[2] - extras
    scores = sigmoid(rows[..., 4 * bins : end]) if logits else rows[..., 4 * bins : end]
    return np.concatenate([boxes, scores, rows[..., end:]], 2).transpose(0, 2, 1)


def pose_head(
    *levels: Array,
    size: Size,
    strides: list[int],
    bins: int,
    rounded: list[list[float]],
    logits: bool,
    extras: int,
    values: int,
    gain: float,
    offset: float,
) -> Array:
    """Compute YOLOv8's table, whose extras are keypoints of 2 or 3 `values`: x, y and the logit of a visibility."""
    table = yolov8_head(*levels, size=size, strides=strides, bins=bins, rounded=rounded, logits=logits, extras=extras)
    cells, stride = head_grid(size, strides, rounded, 4, offset)
    points = table[:, -extras:].reshape(len(table), -1, values, len(cells))
    places = ((gain * points[:, :, :2] + cells.T) * stride.T).astype(np.float32)
    points = np.concatenate([places, sigmoid(points[:, :, 2:])], 2)
    return np.concatenate([table[:, :-extras], points.reshape(len(table), extras, -1)], 1)


def oriented_head(
    *levels: Array,
    size: Size,
    strides: list[int],
    bins: int,
    rounded: list[list[float]],
    logits: bool,
    extras: int,
    angle_is_logit: bool,
) -> Array:
    """Compute YOLOv8's table, whose one extra is an angle. Each box is turned by it, about the middle of its cell."""
    table = yolov8_head(*levels, size=size, strides=strides, bins=bins, rounded=rounded, logits=logits, extras=extras)
    cells, stride = head_grid(size, strides, rounded, 2, 0.5)
    angle = head_angle(table[:, -1:], angle_is_logit)
    middle = (cells * stride).T.astype(np.float32)
    x, y = table[:, :1] - middle[0], table[:, 1:2] - middle[1]
    cos, sin = np.cos(angle), np.sin(angle)
    centers = np.concatenate([x * cos - y * sin, x * sin + y * cos], 1) + middle
    return np.concatenate([centers, table[:, 2:-1], angle], 1)


def head_angle(values: Array, angle_is_logit: bool) -> Array:
    return (sigmoid(values) - 0.25) * np.pi if angle_is_logit else values


def yolov5_head(*levels: Array, strides: list[int], anchors: list[list[tuple[float, float]]], logits: bool) -> Array:
    """Compute a row of centre, size, objectness and classes for each anchor of each cell. `anchors` are in pixels."""
    parts = []
    for level, stride, sizes in zip(levels, strides, anchors, strict=True):
        rows = level.reshape(len(level), len(sizes), -1, level[0, 0].size).transpose(0, 1, 3, 2)
        rows = sigmoid(rows) if logits else rows.copy()
        rows[..., :2] = (2 * rows[..., :2] - 0.5 + grid_cells(level.shape[2:4], [1])[0]) * stride
        rows[..., 2:4] = (2 * rows[..., 2:4]) ** 2 * np.array(sizes)[:, None]
        parts.append(rows.reshape(len(level), -1, rows.shape[3]))
    return np.concatenate(parts, 1)


def yolox_head(*levels: Array, logits: bool) -> Array:
    rows = np.concatenate([cell_rows(level) for level in levels], 1)
    return np.concatenate([rows[..., :4], sigmoid(rows[..., 4:])], 2) if logits else rows


def nanodet_head(*levels: Array, classes: int) -> list[Array]:
    rows = [cell_rows(level) for level in levels]
    return [sigmoid(each[..., :classes]) for each in rows] + [each[..., classes:] for each in rows]


def fastestdet_head(level: Array) -> Array:
    return np.concatenate([sigmoid(level[:, :1]), level[:, 1:5], softmax(level[:, 5:], 1)], 1)


def yunet_head(*levels: Array) -> list[Array]:
    rows = [cell_rows(level) for level in levels]
    scores = [sigmoid(each[..., column : column + 1]) for column in (0, 1) for each in rows]
    return scores + [each[..., 2:6] for each in rows] + [each[..., 6:] for each in rows]


def ssd_head(
    *levels: Array,
    steps: list[tuple[float, float]],
    priors: list[list[tuple[float, float]]],
    variances: tuple[float, float],
) -> tuple[Array, Array]:
    """Compute scores and boxes from maps that hold the logits of each prior, and then the offsets of each.

    Steps and priors are x and y as shares of the input.
    """
    logits, boxes = [], []
    for level, step, sizes in zip(levels, steps, priors, strict=True):
        rows = cell_rows(level)
        count = len(sizes)
        offsets = rows[..., -4 * count :].reshape(*rows.shape[:2], count, 4)
        centers = np.minimum((grid_cells(level.shape[2:4], [1])[0][:, None] + 0.5) * step, 1)
        centers = centers + variances[0] * offsets[..., :2] * sizes
        found = corners(centers, np.exp(np.minimum(variances[1] * offsets[..., 2:], 30)) * sizes)
        boxes.append(found.reshape(len(level), -1, 4).astype(np.float32))
        logits.append(rows[..., : -4 * count].reshape(len(level), boxes[-1].shape[1], -1))
    return softmax(np.concatenate(logits, 1), 2), np.concatenate(boxes, 1)


class Head(AnswerStep):
    """A step that computes the tail of a detector, which was cut off its graph.

    Its fields, other than `levels` and `outputs`, are the keyword arguments of its function.
    """

    function: ClassVar[Callable[..., Any]]
    how: ClassVar[str]
    op: str
    levels: list[list[str]]
    """The file's outputs that make up each level."""
    outputs: list[str]
    """The source's outputs, which it gives again."""

    def answer_calls(self) -> list[Call]:
        names = [f"level {number}" for number in range(len(self.levels))]
        joins = [Call(join_channels, tuple(level), (name,)) for level, name in zip(self.levels, names, strict=True)]
        settings = {name: value for name, value in self.settings().items() if name not in ("levels", "outputs")}
        return [*joins, Call(type(self).function, tuple(names), tuple(self.outputs), settings)]

    def describe(self) -> str:
        return f"compute the end of the model, which was cut off the graph: {self.how}"


class YoloHead(Head):
    sigmoid_of: ClassVar[str]
    logits: bool = optional(True)
    """False where the graph takes the sigmoid itself, as Rockchip's own files do."""

    def describe(self) -> str:
        first = f"take the sigmoid of {self.sigmoid_of}, then " if self.logits else ""
        return f"compute the detection head, which was cut off the graph: {first}{self.how}"


class DistanceHead(YoloHead):
    """A head that gives the distance from a cell to each side of its box."""

    sigmoid_of, how = "the classes", "decode each side's distance from the cell (DFL)"
    size: Size
    strides: list[int]
    bins: int
    rounded: list[list[float]] = optional([])
    """The tail's constants, where an earlier quantisation has rounded them. The rows are the distance of each bin, the
    stride of each level, and then the place of each row or column of cells: for x1 and y1, for x2 and y2, and for any
    keypoints."""
    extras: int = optional(0)
    """How many channels follow the classes."""

    def describe(self) -> str:
        own = ", with the bins, strides and cells under `rounded` in the manifest" if self.rounded else ""
        return super().describe() + own


class Yolov8Head(DistanceHead):
    function = yolov8_head
    op: Literal["yolov8_head"] = "yolov8_head"


class PoseHead(DistanceHead):
    function = pose_head
    op: Literal["pose_head"] = "pose_head"
    values: Literal[2, 3]
    gain: float
    offset: float

    def describe(self) -> str:
        visibility = ", and its visibility = sigmoid(p)" if self.values == 3 else ""
        offset = f" {'-' if self.offset < 0 else '+'} {abs(self.offset):g}" if self.offset else ""
        return f"{super().describe()}. A keypoint = ({self.gain:g}p + cell{offset}) x stride{visibility}"


class OrientedHead(DistanceHead):
    function = oriented_head
    op: Literal["oriented_head"] = "oriented_head"
    angle_is_logit: bool

    def describe(self) -> str:
        angle = "(sigmoid(p) - 0.25) x pi" if self.angle_is_logit else "p"
        return f"{super().describe()}. Turn the box about the middle of its cell, by the angle {angle}"


class Yolov5Head(YoloHead):
    function, sigmoid_of, how = (
        yolov5_head,
        "every value",
        "centre = (2p - 0.5 + cell) x stride, size = (2p)^2 x anchor",
    )
    op: Literal["yolov5_head"] = "yolov5_head"
    strides: list[int]
    anchors: list[list[tuple[float, float]]]


class YoloxHead(YoloHead):
    function, sigmoid_of, how = yolox_head, "the objectness and the classes", "make a row of each cell"
    op: Literal["yolox_head"] = "yolox_head"


class NanodetHead(Head):
    function, how = nanodet_head, "take the sigmoid of the classes"
    op: Literal["nanodet_head"] = "nanodet_head"
    classes: int


class FastestdetHead(Head):
    function, how = fastestdet_head, "take the sigmoid of the objectness and the softmax of the classes"
    op: Literal["fastestdet_head"] = "fastestdet_head"


class YunetHead(Head):
    function, how = yunet_head, "take the sigmoid of the class and the objectness"
    op: Literal["yunet_head"] = "yunet_head"


class SsdHead(Head):
    function, how = ssd_head, "take the softmax of the classes, and move and scale each prior by its offsets"
    op: Literal["ssd_head"] = "ssd_head"
    steps: list[tuple[float, float]]
    priors: list[list[tuple[float, float]]]
    variances: tuple[float, float]


HeadStep = (
    Yolov8Head | PoseHead | OrientedHead | Yolov5Head | YoloxHead | NanodetHead | FastestdetHead | YunetHead | SsdHead
)
