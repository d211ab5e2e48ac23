"""From detections whose extras are keypoints to poses in the user's picture."""

from typing import Literal

import numpy as np

from onnxport.processing.base import AnswerStep, Array, Call
from onnxport.processing.boxes import DETECTIONS, restore_boxes, to_picture
from onnxport.processing.image import PICTURE_SIZE, PLACEMENT


def restore_keypoints(detections: Array, placement: Array, picture_size: tuple[int, int], values: int) -> Array:
    """Return rows of x1, y1, x2, y2, score and class, and then x, y and the visibility of each keypoint.

    All places end at the picture's edges. A keypoint of two `values` gets a visibility of 1.
    """
    count = (detections.shape[1] - 6) // values
    points = np.ones((len(detections), count, 3), np.float32)
    points[..., :values] = detections[:, 6:].reshape(len(detections), count, values)
    points[..., :2] = to_picture(points[..., :2], placement, picture_size).clip(0, picture_size[::-1])
    boxes = restore_boxes(detections[:, :6], placement, picture_size)
    return np.concatenate([boxes, points.reshape(len(detections), 3 * count)], 1)


class RestoreKeypoints(AnswerStep):
    op: Literal["restore_keypoints"] = "restore_keypoints"
    values: Literal[2, 3]

    def answer_calls(self) -> list[Call]:
        return [Call(restore_keypoints, (DETECTIONS, PLACEMENT, PICTURE_SIZE), (DETECTIONS,), self.settings())]

    def describe(self) -> str:
        point = "x, y and a visibility" if self.values == 3 else "x and y"
        return f"undo the resize and any padding, and clip the boxes and keypoints ({point} each) to the picture"
