"""From candidates whose one extra is an angle to oriented boxes in the user's picture.

The box x1, y1, x2, y2 is turned about its centre by the angle, in radians from x towards y.
"""

from typing import Literal

import numpy as np

from onnxport.processing.base import AnswerStep, Array, Call
from onnxport.processing.boxes import DETECTIONS, MAX_CANDIDATES, Suppression, non_max_suppression, to_picture
from onnxport.processing.image import PICTURE_SIZE, PLACEMENT


def gaussians(rows: Array) -> Array:
    """Return each detection's centre and the covariance of its area, as [5, N]: x, y, xx, yy and xy."""
    x1, y1, x2, y2, _, _, angle = rows.astype(np.float64).T
    along, across = (x2 - x1) ** 2 / 12, (y2 - y1) ** 2 / 12
    cos, sin = np.cos(angle), np.sin(angle)
    xx, yy = along * cos * cos + across * sin * sin, along * sin * sin + across * cos * cos
    return np.stack([(x1 + x2) / 2, (y1 + y2) / 2, xx, yy, (along - across) * cos * sin])


def probabilistic_iou(first: Array, second: Array) -> Array:
    """Return the ProbIoU of each pair of `gaussians`, which is 1 less their Hellinger distance (Llerena and others)."""
    dx, dy = first[:2] - second[:2]
    xx, yy, xy = (first[2:] + second[2:]) / 2
    spread = np.maximum(xx * yy - xy * xy, 1e-30)
    own = [np.maximum(each[2] * each[3] - each[4] * each[4], 0) for each in (first, second)]
    apart = (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / spread / 8
    shared = np.exp(-np.maximum(apart, 0)) * np.sqrt(np.sqrt(own[0] * own[1]) / spread)
    return np.asarray(1 - np.sqrt(np.maximum(1 - shared, 0)))


def oriented_nms(
    candidates: Array,
    class_scores: Array,
    score_threshold: float,
    iou_threshold: float | None,
    max_boxes: int,
    every_class: bool,
    class_agnostic: bool,
) -> Array:
    """Return the best candidates as rows of x1, y1, x2, y2, score, class and angle.

    As in Ultralytics, the overlap is the ProbIoU, and a box that is dropped still drops those below it.
    """
    if iou_threshold is None:
        return non_max_suppression(candidates, class_scores, score_threshold, None, max_boxes, every_class)
    rows = non_max_suppression(candidates, class_scores, score_threshold, None, MAX_CANDIDATES, every_class)
    shapes = gaussians(rows)
    stays = np.ones(len(rows), bool)
    for start in range(0, len(rows), 128):
        end = start + 128
        are_rivals = class_agnostic | (rows[:end, 5, None] == rows[start:end, 5])
        better, worse = np.nonzero(np.triu(are_rivals, 1 - start))
        overlaps = probabilistic_iou(shapes[:, better], shapes[:, start + worse])
        stays[start + worse[overlaps > iou_threshold]] = False
        if stays[:end].sum() >= max_boxes:
            break
    return np.asarray(rows[stays][:max_boxes])


def restore_corners(detections: Array, placement: Array, picture_size: tuple[int, int]) -> Array:
    """Return rows of x and y of four corners in the picture, the score and the class.

    The corners go clockwise from the top left, where the top is the side that is nearest to level. They are not
    clipped, since that would change the shape.
    """
    x1, y1, x2, y2, _, _, angle = detections.astype(np.float64).T[..., None]
    signs = np.array([[-1, 1, 1, -1], [-1, -1, 1, 1]]) / 2
    quarters = np.floor(angle / (np.pi / 2) + 0.499)  # Not 0.5, since heads give just 45 degrees for a logit of 0.
    order = ((np.arange(4) - quarters) % 4).astype(int)
    along, across = signs[0, order] * (x2 - x1), signs[1, order] * (y2 - y1)
    cos, sin = np.cos(angle), np.sin(angle)
    corners = np.stack([(x1 + x2) / 2 + along * cos - across * sin, (y1 + y2) / 2 + along * sin + across * cos], 2)
    corners = to_picture(corners, placement, picture_size).reshape(len(detections), 8)
    return np.concatenate([corners, detections[:, 4:6]], 1).astype(np.float32)


class OrientedNms(Suppression):
    function, overlap = oriented_nms, "a ProbIoU"
    op: Literal["oriented_nms"] = "oriented_nms"


class RestoreCorners(AnswerStep):
    op: Literal["restore_corners"] = "restore_corners"

    def answer_calls(self) -> list[Call]:
        return [Call(restore_corners, (DETECTIONS, PLACEMENT, PICTURE_SIZE), (DETECTIONS,))]

    def describe(self) -> str:
        return "turn each box by its angle, and undo the resize and any padding for its four corners"
