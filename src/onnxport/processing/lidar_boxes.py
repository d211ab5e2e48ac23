"""From the maps of a LiDAR detector's head to its boxes: decoding, overlap from above, and non-maximum suppression.

Only the cells that score are decoded.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from onnxport.processing.base import AnswerStep, Array, Call
from onnxport.processing.boxes import CANDIDATES, DETECTIONS

Limits = tuple[float, float, float, float, float, float]
"""The lowest x, y and z, then the highest."""


def corners_from_above(boxes: Array) -> Array:
    """Return each box's four corners as x + yj, anticlockwise from the front left.

    A box starts with x, y, z, dx, dy, dz, heading.
    """
    signs = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]) / 2
    around = signs.real * boxes[..., 3:4] + 1j * signs.imag * boxes[..., 4:5]
    return np.asarray(boxes[..., 0:1] + 1j * boxes[..., 1:2] + around * np.exp(1j * boxes[..., 6:7]))


def shared_area(first: Array, second: Array) -> Array:
    """Return the area that each pair of boxes shares, seen from above."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    corners = (corners_from_above(second) - first[..., 0:1] - 1j * first[..., 1:2]) * np.exp(-1j * first[..., 6:7])
    return area_inside(np.stack([corners.real, corners.imag], -1), first[..., None, 3:5] / 2).clip(0)


def area_inside(start: Array, half: Array) -> Array:
    """Return the signed area of a quadrilateral, [..., 4, 2], that lies in the box from `-half` to `half`, [..., 1, 2].

    Its outline is pressed into the box. What that encloses is the area that they share, and shapes that touch or
    coincide need no special case.
    """
    edge = np.roll(start, -1, -2) - start
    with np.errstate(all="ignore"):
        crossings = np.concatenate([0 * start[..., :1], (half - start) / edge, (-half - start) / edge], -1)
    along = np.sort(np.fmin(np.fmax(crossings, 0), 1))[..., None]
    outline = np.clip(start[..., None, :] + along * edge[..., None, :], -half[..., None, :], half[..., None, :])
    x, y = np.moveaxis(outline.reshape(*outline.shape[:-3], 20, 2), -1, 0)
    return np.asarray((x * np.roll(y, -1, -1) - y * np.roll(x, -1, -1)).sum(-1) / 2)


def rotated_iou(first: Array, second: Array) -> Array:
    """Return the IoU of each pair of boxes, seen from above."""
    shared = shared_area(first, second)
    areas = [boxes[..., 3].astype(np.float64) * boxes[..., 4] for boxes in (first, second)]
    return np.asarray(shared / np.maximum(areas[0] + areas[1] - shared, 1e-12))


def within(boxes: Array, limits: Sequence[float]) -> Array:
    """Mark the boxes whose centre lies within `limits`: the lowest x, y and z, then the highest."""
    return np.asarray(((boxes[:, :3] >= limits[:3]) & (boxes[:, :3] <= limits[3:])).all(1))


def suppress(rows: Array, by: str, threshold: float, most: int | None) -> Array:
    """Keep up to `most` of the rows, which are sorted best first, and drop those that are too near a better one.

    `by` is "iou" or "squared distance".
    """
    kept: list[int] = []
    waiting = np.arange(len(rows))
    centres = rows[:, :2].astype(np.float64)
    radii = np.hypot(rows[:, 3], rows[:, 4], dtype=np.float64) / 2
    while len(waiting) and len(kept) != most:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        squared = ((centres[waiting] - centres[best]) ** 2).sum(1)
        if by == "squared distance":
            waiting = waiting[squared > threshold]
        elif len(near := np.flatnonzero(squared < (radii[waiting] + radii[best]) ** 2)):
            waiting = np.delete(waiting, near[rotated_iou(rows[best], rows[waiting[near]]) > threshold])
    return rows[kept]


def rotated_nms(
    candidates: Array,
    groups: Sequence[Sequence[int]],
    by: str,
    thresholds: Sequence[float],
    group_candidates: int | None,
    group_boxes: int | None,
    max_boxes: int | None,
    limits: Sequence[float] | None,
) -> Array:
    """Apply non-maximum suppression within each group of classes.

    Rows end with the score and the class. A box is dropped for a better one of a class in its group.
    """
    rows = candidates[np.isfinite(candidates).all(1)]
    rows = rows[np.argsort(-rows[:, -2], kind="stable")]
    rivals = [rows[np.isin(rows[:, -1], group)][:group_candidates] for group in groups]
    rows = np.concatenate([suppress(each, by, at, group_boxes) for each, at in zip(rivals, thresholds, strict=True)])
    rows = rows[within(rows, limits)] if limits else rows
    return np.asarray(rows[np.argsort(-rows[:, -2], kind="stable")[:max_boxes]], np.float32)


class RotatedNms(AnswerStep):
    """Gives [K, 9 or more] as x, y, z of the centre, dx, dy, dz, heading, any velocity, score and class."""

    op: Literal["rotated_nms"] = "rotated_nms"
    groups: list[list[int]]
    by: Literal["iou", "squared distance"] = "iou"
    thresholds: list[float]
    """One for each group."""
    group_candidates: PositiveInt | None = None
    group_boxes: PositiveInt | None = None
    max_boxes: PositiveInt | None = None
    limits: Limits | None = None

    def answer_calls(self) -> list[Call]:
        return [Call(rotated_nms, (CANDIDATES,), (DETECTIONS,), self.settings())]

    def describe(self) -> str:
        thresholds = self.thresholds if len(set(self.thresholds)) > 1 else self.thresholds[:1]
        at = ", ".join(f"{value:g}" for value in thresholds)
        rule = f"rotated IoU from above is over {at}" if self.by == "iou" else f"squared distance is at most {at}"
        scope = "across all classes" if len(self.groups) == 1 else f"within each of the class groups {self.groups}"
        parts = []
        if self.group_candidates:
            parts.append(f"take the best {self.group_candidates:,} candidates")
        parts.append(f"drop a box if its {rule} to a better one")
        if self.group_boxes:
            parts.append(f"keep {self.group_boxes:,}")
        if self.limits:
            parts.append(f"keep the centres within {list(self.limits)}")
        if self.max_boxes:
            parts.append(f"keep the best {self.max_boxes:,} of all")
        return f"apply non-maximum suppression {scope}: {', '.join(parts)}"


def best_scores(logits: Array, score_threshold: float, most: int | None) -> Array:
    """Return up to `most` places in `logits` whose sigmoid reaches the threshold, best first.

    Of equals, the first wins.
    """
    min_logit = np.log(score_threshold / (1 - score_threshold)) if score_threshold else -np.inf
    places = np.flatnonzero(logits >= min_logit)
    if most is not None and len(places) > most:
        places = places[logits[places] >= np.partition(logits[places], -most)[-most]]
    return places[np.argsort(-logits[places], kind="stable")[:most]]


def decode_anchors(
    cls: Array,
    box: Array,
    *direction: Array,
    anchors: Sequence[Sequence[float]],
    score_threshold: float,
    max_candidates: int | None,
    every_class: bool,
    sincos: bool,
    direction_offset: float,
    direction_limit: float,
) -> Array:
    """Decode the anchors that score into rows of box, score and class. Each map is [1, anchors * fields, y, x]."""
    cls, box, *bins = (each.reshape(len(anchors), -1, *cls.shape[2:]) for each in (cls, box, *direction))
    best = cls.max(1).transpose(1, 2, 0)
    row, column, kind = np.unravel_index(best_scores(best.ravel(), score_threshold, max_candidates), best.shape)
    t = box[kind, :, row, column].astype(np.float64)
    anchor = np.array(anchors)[kind]
    size, turn = anchor[:, 5:8], anchor[:, 8]
    diagonal = np.hypot(size[:, :1], size[:, 1:2])
    xy = t[:, :2] * diagonal + anchor[:, :2] + np.column_stack([column, row]) * anchor[:, 2:4]
    heading = np.arctan2(t[:, 7] + np.sin(turn), t[:, 6] + np.cos(turn)) if sincos else t[:, 6] + turn
    for each in bins:
        period = 2 * np.pi / each.shape[1]
        heading = heading - direction_offset
        turns = each[kind, :, row, column].argmax(1) - np.floor(heading / period + direction_limit)
        heading = heading + turns * period + direction_offset
    z = t[:, 2] * size[:, 2] + anchor[:, 4]
    velocity = t[:, 8:] if sincos else t[:, 7:]
    boxes = np.column_stack([xy, z, np.exp(t[:, 3:6]) * size, heading, velocity])
    scores = 1 / (1 + np.exp(-cls[kind, :, row, column].astype(np.float64)))
    places, labels = np.nonzero(scores >= score_threshold) if every_class else (np.arange(len(t)), scores.argmax(1))
    return np.column_stack([boxes[places], scores[places, labels], labels]).astype(np.float32)


def decode_centres(
    *maps: Array,
    labels: Sequence[Sequence[int]],
    origin: Sequence[float],
    cell_size: Sequence[float],
    log_sizes: bool,
    score_threshold: float,
    max_candidates: int,
    limits: Sequence[float],
) -> Array:
    """Decode the heat maps' cells that score into rows of box, score and class.

    `maps` has for each head in turn: the offset, the height, the size, the sine and cosine, any velocity, and the heat
    map.
    """
    count = len(maps) // len(labels)
    found = []
    for head, classes in enumerate(labels):
        *fields, heat = (each[0] for each in maps[head * count : (head + 1) * count])
        kind, row, column = np.unravel_index(best_scores(heat.ravel(), score_threshold, max_candidates), heat.shape)
        offset, z, size, turn, *velocity = (each[:, row, column].T.astype(np.float64) for each in fields)
        xy = (np.column_stack([column, row]) + offset) * cell_size + origin
        box = [xy, z, np.exp(size) if log_sizes else size, np.arctan2(turn[:, 0], turn[:, 1]), *velocity]
        scores = 1 / (1 + np.exp(-heat[kind, row, column].astype(np.float64)))
        found.append(np.column_stack([*box, scores, np.array(classes)[kind]]))
    rows = np.concatenate(found)
    return np.asarray(rows[within(rows, limits)], np.float32)


class LidarDecoder(AnswerStep):
    outputs: list[str]
    score_threshold: float

    def answer_calls(self) -> list[Call]:
        settings = {name: value for name, value in self.settings().items() if name != "outputs"}
        return [Call(type(self).function, tuple(self.outputs), (CANDIDATES,), settings)]


class DecodeAnchors(LidarDecoder):
    function = decode_anchors
    op: Literal["decode_anchors"] = "decode_anchors"
    anchors: list[tuple[float, float, float, float, float, float, float, float, float]]
    """A cell's anchors: x and y in the first cell, their steps from cell to cell, z, dx, dy, dz and heading."""
    max_candidates: PositiveInt | None
    every_class: bool = False
    """Whether an anchor gives a box for each class that scores, and not only for its best."""
    sincos: bool = False
    direction_offset: float = 0
    direction_limit: float = 0

    def describe(self) -> str:
        best = f"the best {self.max_candidates:,}" if self.max_candidates else "all"
        return (
            f"take {best} of the anchors ({len(self.anchors)} in each cell) whose sigmoid is at least "
            f"{self.score_threshold:g}, and decode their boxes from {', '.join(self.outputs[1:])}"
        )


class DecodeCentres(LidarDecoder):
    function = decode_centres
    op: Literal["decode_centres"] = "decode_centres"
    labels: list[list[int]]
    """For each head, the class of each channel of its heat map."""
    origin: tuple[float, float]
    cell_size: tuple[float, float]
    log_sizes: bool = True
    max_candidates: PositiveInt
    limits: Limits

    def describe(self) -> str:
        return (
            f"take the best {self.max_candidates:,} cells of each heat map whose sigmoid is at least "
            f"{self.score_threshold:g}, decode their boxes in cells of {self.cell_size[0]:g} by "
            f"{self.cell_size[1]:g} m, and keep the centres within {list(self.limits)}"
        )
