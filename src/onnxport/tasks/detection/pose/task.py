"""Pose estimation: boxes with keypoints, which are compared by COCO's object keypoint similarity (OKS)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from onnxport.core.panels import Colour
from onnxport.labels.boxes import TrueBoxes, Wanted
from onnxport.processing import Array
from onnxport.program.ports import Interface, Output
from onnxport.tasks.detection.accuracy import MeanAveragePrecision, suppression
from onnxport.tasks.detection.agreement import IN_A_PICTURE, box_agreement
from onnxport.tasks.detection.extras import Keypoints, extras_of
from onnxport.tasks.detection.head import BoxHead, detection_task
from onnxport.tasks.detection.measure import BoxAgreement
from onnxport.tasks.detection.results import Canvas, Detections, box_fields, box_lines
from onnxport.tasks.drawing import colour_of
from onnxport.tasks.parts import Agreement
from onnxport.tasks.results import Json

_COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
"""How far people's labels of each of COCO's keypoints stray, as a share of the object's size."""
_USUAL_SIGMA = 0.06
_AS_AN_IOU = 0.6
"""With this factor on the keypoints' loss, an agreement stands for about the loss of mAP that it does for boxes."""
_SHARE_OF_THE_BOX = 0.53
"""What a person covers of their box, on average."""
_LIMBS = ((3, 1, 0, 2, 4), (9, 7, 5, 11, 13, 15), (10, 8, 6, 12, 14, 16), (5, 6), (11, 12))
_LIMB_COLOURS = ((250, 220, 70), (70, 230, 120), (255, 130, 50), (90, 190, 255), (90, 190, 255))
"""For COCO's keypoints: the face, the left side, the right side, the shoulders and the hips."""
VISIBLE = 0.5


@dataclass(frozen=True, kw_only=True)
class Poses(Detections):
    keypoints: Array
    """[K, points, 3] as x, y, and a visibility from 0 to 1."""

    @classmethod
    def of_answer(cls, name: str, answer: Array, port: Output) -> Self:
        keypoints = answer[:, 6:].reshape(len(answer), (answer.shape[1] - 6) // 3, 3)
        return cls(name, port=port, keypoints=keypoints, **box_fields(answer))

    def describe_box(self, index: int) -> tuple[Json, str]:
        keys, place = super().describe_box(index)
        return keys | {"keypoints": self.keypoints[index].tolist()}, f"{place}, {visible_keypoints(self.rows[index])}"

    def draw_shape(self, canvas: Canvas, index: int, colour: Colour) -> None:
        super().draw_shape(canvas, index, colour)
        points, is_visible = self.keypoints[index, :, :2], self.keypoints[index, :, 2] >= VISIBLE
        if len(points) != len(_COCO_SIGMAS):  # A file does not say which keypoints are joined.
            for number in np.flatnonzero(is_visible).tolist():
                canvas.dots(points[number, None], colour_of(number + 1, None))
            return
        for limb, own in zip(_LIMBS, _LIMB_COLOURS, strict=True):
            for ends in map(list, pairwise(limb)):
                if is_visible[ends].all():
                    canvas.path(points[ends], own)
        canvas.dots(points[is_visible], (255, 255, 255))


def visible_keypoints(row: Array) -> str:
    return f"{(row[8::3] >= VISIBLE).sum()} of {len(row[8::3])} keypoints visible"


def pose_lines(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    return [f"{box_lines([row[None]], names, classes)[0]}, {visible_keypoints(row)}" for row in results[0]]


def _similarities(offsets: Array, areas: Array, sigmas: Array) -> Array:
    """Return the OKS of each keypoint. `offsets` is [..., points, 2], and `areas` is [...]."""
    return np.asarray(np.exp(-np.square(offsets).sum(-1) / (8 * sigmas**2 * (areas[..., None] + np.spacing(1)))))


def _areas(boxes: Array) -> Array:
    return np.asarray(_SHARE_OF_THE_BOX * np.abs(boxes[..., 2:4] - boxes[..., :2]).prod(-1))


def _sigmas(count: int, otherwise: float) -> Array:
    return _COCO_SIGMAS if count == len(_COCO_SIGMAS) else np.full(count, otherwise)


def _closeness(expected: Array, actual: Array) -> float:
    """Return how alike the keypoints of two rows are, up to 1. Each counts as far as either side sees it.

    The losses are summed as squares, so that many good keypoints do not hide one that is wrong.
    """
    first, second = (row[6:].reshape(-1, 3).astype(np.float64) for row in (expected, actual))
    similarities = _similarities(first[:, :2] - second[:, :2], _areas(expected), _sigmas(len(first), _USUAL_SIGMA))
    losses = np.maximum(1 - similarities, np.abs(first[:, 2] - second[:, 2]))
    seen = np.maximum(first[:, 2], second[:, 2]).clip(0, 1)
    return float(1 - _AS_AN_IOU * np.sqrt(seen @ np.square(losses) / max(seen.sum(), 1)))


class KeypointAgreement(BoxAgreement):
    key = "keypoints"
    title = "keypoint agreement"
    result, heading = Poses, "Poses"

    def compare(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        return box_agreement(expected, actual, suppression(interface).score_threshold, _closeness)

    def extra_importances(
        self, answer: Sequence[Array], of_boxes: Array, counts: Array, interface: Interface
    ) -> Sequence[Array]:
        candidates, extras = answer[0], _keypoints_of(interface)
        points = candidates[:, 4:].reshape(len(candidates), extras.count // extras.values, extras.values)
        seen = points[..., 2].clip(0, 1) if extras.values == 3 else np.ones(points.shape[:2])
        shares = counts[:, None] * seen / np.maximum(seen.sum(1, keepdims=True), 1)
        reaches = 4 * _sigmas(points.shape[1], _USUAL_SIGMA) ** 2 * np.maximum(_areas(candidates), 1)[:, None]
        columns = [shares / reaches, shares / reaches, shares / np.ptp(IN_A_PICTURE) ** 2]
        return [np.stack(columns[: extras.values], 2).reshape(len(candidates), extras.count)]


class KeypointPrecision(MeanAveragePrecision):
    name = "keypoint_map"
    title = "keypoint mAP"
    max_of_a_class = 20

    @property
    def wanted(self) -> Wanted:
        extras = _keypoints_of(self.interface)
        return Wanted("keypoints", extras.count // extras.values)

    def overlaps(self, true: TrueBoxes, result: Detections) -> Array:
        assert isinstance(result, Poses)
        assert true.keypoints
        points, count = true.keypoints.points, result.keypoints.shape[1]
        found = result.keypoints[:, None, :, :2].astype(np.float64)
        is_labelled = points[..., 2] > 0
        is_bare = is_labelled.sum(1) == 0
        # As in COCO, an object without keypoints takes all that lie within its box, grown by its size on each side.
        low, high = true.rows[:, None, :2], true.rows[:, None, 2:4]
        places = np.where(is_bare[:, None, None], found.clip(2 * low - high, 2 * high - low), points[..., :2])
        areas = np.where(true.keypoints.areas > 0, true.keypoints.areas, _areas(true.rows))
        sigmas = _sigmas(count, 1 / count) if true.keypoints.sigmas is None else true.keypoints.sigmas
        counted = is_labelled | is_bare[:, None]
        return np.asarray((_similarities(found - places, areas, sigmas) * counted).sum(2) / counted.sum(1))


def _keypoints_of(interface: Interface) -> Keypoints:
    extras = extras_of(interface.postprocess)
    assert isinstance(extras, Keypoints)
    return extras


TASK = detection_task(
    BoxHead(KeypointAgreement(), Keypoints), KeypointPrecision, pose_lines, Path(__file__).with_name("answer.c")
)
