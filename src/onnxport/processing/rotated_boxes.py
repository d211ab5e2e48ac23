"""Boxes in a point cloud: their overlap from above, and non-maximum suppression."""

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
    """Return the area that each pair of boxes shares, seen from above.

    Seen along the first box, the outline of the second is pressed into it. What that encloses is the area that they
    share, and boxes that touch or coincide need no special case.
    """
    first, second = first.astype(np.float64), second.astype(np.float64)
    corners = (corners_from_above(second) - first[..., 0:1] - 1j * first[..., 1:2]) * np.exp(-1j * first[..., 6:7])
    start = np.stack([corners.real, corners.imag], -1)  # [..., edge, xy]
    edge = np.roll(start, -1, -2) - start
    half = first[..., None, 3:5] / 2
    with np.errstate(all="ignore"):
        crossings = np.concatenate([0 * start[..., :1], (half - start) / edge, (-half - start) / edge], -1)
    along = np.sort(np.fmin(np.fmax(crossings, 0), 1))[..., None]
    outline = np.clip(start[..., None, :] + along * edge[..., None, :], -half[..., None, :], half[..., None, :])
    x, y = np.moveaxis(outline.reshape(*outline.shape[:-3], 20, 2), -1, 0)
    return np.asarray((x * np.roll(y, -1, -1) - y * np.roll(x, -1, -1)).sum(-1).clip(0) / 2)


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
