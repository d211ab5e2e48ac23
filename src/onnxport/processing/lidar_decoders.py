"""From the maps of a LiDAR detector's head to candidate boxes. Only the cells that score are decoded."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from onnxport.processing.base import AnswerStep, Array, Call
from onnxport.processing.boxes import CANDIDATES
from onnxport.processing.rotated_boxes import Limits, within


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
            f"take {best} of the anchors ({len(self.anchors)} in each cell) whose sigmoid is at min_logit "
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
            f"take the best {self.max_candidates:,} cells of each heat map whose sigmoid is at min_logit "
            f"{self.score_threshold:g}, decode their boxes in cells of {self.cell_size[0]:g} by "
            f"{self.cell_size[1]:g} m, and keep the centres within {list(self.limits)}"
        )
