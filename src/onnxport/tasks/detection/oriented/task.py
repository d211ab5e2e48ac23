"""Oriented detection: turned boxes, each given by its four corners."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from onnxport.core.panels import Colour
from onnxport.labels.boxes import TrueBoxes, Wanted
from onnxport.processing import Array
from onnxport.processing.boxes import box_iou
from onnxport.processing.lidar_boxes import area_inside
from onnxport.processing.regions import straighten
from onnxport.program.ports import Interface, Output
from onnxport.tasks.detection.accuracy import MeanAveragePrecision, suppression
from onnxport.tasks.detection.agreement import IN_A_PICTURE, matched_agreement
from onnxport.tasks.detection.extras import Angle
from onnxport.tasks.detection.head import BoxHead, detection_task
from onnxport.tasks.detection.measure import BoxAgreement
from onnxport.tasks.detection.results import Canvas, Detections, box_fields
from onnxport.tasks.drawing import colour_of
from onnxport.tasks.parts import Agreement, class_title
from onnxport.tasks.results import Json

_MAX_CAPTIONS = 12


@dataclass(frozen=True, kw_only=True)
class OrientedBoxes(Detections):
    """`boxes` are the upright ones around them."""

    polygons: Array
    """[K, 4, 2]: x and y of the corners, clockwise from the top left. They may lie outside the picture."""

    @classmethod
    def of_answer(cls, name: str, answer: Array, port: Output) -> Self:
        polygons = _polygons(answer)
        upright = box_fields(np.column_stack([_around(polygons), answer[:, 8:]]))
        upright["rows"] = answer
        return cls(name, port=port, polygons=polygons, **upright)

    def describe_box(self, index: int) -> tuple[Json, str]:
        keys, _ = super().describe_box(index)
        return keys | {"polygon": self.polygons[index].tolist()}, corners_text(self.rows[index])

    def draw_shape(self, canvas: Canvas, index: int, colour: Colour) -> None:
        canvas.path(self.polygons[index, [0, 1, 2, 3, 0, 1]], colour)

    def draw_captions(self, canvas: Canvas) -> None:
        """Seen from the air, objects are many and small. Only the best of each class then gets a caption."""
        count = len(self.labels)
        named = np.unique(self.labels, return_index=True)[1] if count > _MAX_CAPTIONS else np.arange(count)
        for index in np.sort(named)[::-1]:
            label, corners = int(self.labels[index]), self.polygons[index]
            text = f"{self.short_name(label)} {self.scores[index]:.2f}"
            canvas.caption(corners[corners[:, 1].argmin()], text, colour_of(label, self.port.palette))

    def crop(self, pixels: Array, row: Array) -> Array:
        return straighten(pixels, row, turns_tall=True)


def corners_text(row: Array) -> str:
    return " ".join(f"({x:.0f}, {y:.0f})" for x, y in row[:8].reshape(4, 2))


def oriented_lines(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    return [f"{class_title(row[9], classes)} {row[8]:.2f}: {corners_text(row)}" for row in results[0]]


def _polygons(rows: Array) -> Array:
    return rows[:, :8].reshape(-1, 4, 2)


def _around(polygons: Array) -> Array:
    return np.concatenate([polygons.min(1), polygons.max(1)], 1)


def _areas(polygons: Array) -> Array:
    x, y = np.moveaxis(polygons, -1, 0)
    return np.asarray(np.abs((x * np.roll(y, -1, -1) - y * np.roll(x, -1, -1)).sum(-1)) / 2)


def rotated_overlaps(found: Array, others: Array) -> Array:
    """Return the IoU of each of N found boxes with each of M quadrilaterals. Both are given as [count, 4, 2]."""
    found, others = found.astype(np.float64), others.astype(np.float64)
    areas = _areas(found)
    rows, columns = np.nonzero((box_iou(_around(found), _around(others)) > 0) & (areas[:, None] > 1e-6))
    # A found box is a parallelogram, even after a stretch. Along its own sides, it is the unit square.
    boxes = found[rows]
    sides = boxes[:, [1, 3]] - boxes[:, :1]
    corners = (others[columns] - boxes.mean(1, keepdims=True)) @ np.linalg.inv(sides)
    shared = areas[rows] * np.abs(area_inside(corners, np.full((len(rows), 1, 2), 0.5)))
    overlaps = np.zeros((len(found), len(others)))
    overlaps[rows, columns] = shared / (areas[rows] + _areas(others[columns]) - shared)
    return overlaps


class OrientedAgreement(BoxAgreement):
    key = "oriented-boxes"
    title = "oriented box agreement"
    result, heading = OrientedBoxes, "Oriented boxes"
    score_column = 8

    def compare(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        overlaps = rotated_overlaps(_polygons(expected), _polygons(actual)) * (expected[:, None, 9] == actual[:, 9])
        scores = expected[:, 8], actual[:, 8]
        return matched_agreement(overlaps, IN_A_PICTURE, scores, suppression(interface).score_threshold, lambda a, b: 1)

    def extra_importances(
        self, answer: Sequence[Array], of_boxes: Array, counts: Array, interface: Interface
    ) -> Sequence[Array]:
        """A small turn by a costs a box `a * (w / h + h / w) / 2` of its IoU."""
        width, height = np.maximum(np.abs(answer[0][:, 2:4] - answer[0][:, :2]), 1).T
        return [(counts * np.square((width / height + height / width) / 2 / np.ptp(IN_A_PICTURE)))[:, None]]


class OrientedPrecision(MeanAveragePrecision):
    name = "oriented_map"
    title = "oriented mAP"
    max_boxes = max_of_a_class = 300

    @property
    def wanted(self) -> Wanted:
        return Wanted("corners")

    def overlaps(self, true: TrueBoxes, result: Detections) -> Array:
        assert isinstance(result, OrientedBoxes)
        corners = np.array([each.polygons[0] for each in true.outlines]).reshape(-1, 4, 2)
        # Some tools write the corners row by row, and not around the box.
        x, y = np.moveaxis(corners - corners.mean(1, keepdims=True), 2, 0)
        in_turn = np.take_along_axis(corners, np.argsort(np.arctan2(y, x))[..., None], 1)
        return rotated_overlaps(result.polygons, in_turn)


TASK = detection_task(
    BoxHead(OrientedAgreement(), Angle),
    OrientedPrecision,
    oriented_lines,
    Path(__file__).with_name("answer.c"),
    "quadrilaterals",
)
