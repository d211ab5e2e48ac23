"""Boxes on their picture, and each box as a picture of its own."""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from onnxport.processing import Array
from onnxport.program.ports import Output
from onnxport.tasks.classes import class_name
from onnxport.tasks.drawing import colour_of

_FACE_SIDE = 112
_FACE_POINTS = np.array(
    [38.2946 + 51.6963j, 73.5318 + 51.5014j, 56.0252 + 71.7366j, 41.5493 + 92.3655j, 70.7299 + 92.2041j]
)
"""Where ArcFace and its relatives expect the eyes, the nose and the corners of the mouth, as x + yj."""


def with_boxes(pixels: Array, detections: Array, port: Output, longest_side: int | None = None) -> Image.Image:
    image = Image.fromarray(
        np.broadcast_to(np.nan_to_num(pixels).clip(0, 255).astype(np.uint8), (*pixels.shape[:2], 3))
    )
    factor = longest_side / max(image.size) if longest_side else 1
    image = image.resize((max(1, round(image.width * factor)), max(1, round(image.height * factor))))
    pen, line = ImageDraw.Draw(image), max(2, round(max(image.size) / 400))
    font = ImageFont.load_default(5 * line + 2)
    for row in detections[::-1]:
        colour, (left, top, right, bottom) = colour_of(int(row[5]), port.palette), (row[:4] * factor).tolist()
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=line)
        for x, y in (row[6:].reshape(-1, 2) * factor).tolist():
            pen.ellipse((x - line, y - line, x + line, y + line), fill=colour)
        text = f"{' '.join(class_name(int(row[5]), port).split())[:30]} {row[4]:.2f}"
        corner = (left + 1, max(top - 6 * line - 3, 0))
        pen.rectangle(pen.textbbox(corner, f" {text} ", font), fill=colour)
        pen.text(corner, f" {text} ", "black", font)
    return image


def crop(pixels: Array, box: Array, landmarks: Array | None) -> Image.Image:
    """A face with five landmarks is turned and scaled to lie where a recogniser expects it."""
    image = Image.fromarray(np.broadcast_to(pixels.clip(0, 255).astype(np.uint8), (*pixels.shape[:2], 3)))
    if landmarks is None or len(landmarks) != len(_FACE_POINTS):
        left, top = (min(math.floor(value), side - 1) for value, side in zip(box[:2], image.size, strict=True))
        return image.crop((left, top, max(math.ceil(box[2]), left + 1), max(math.ceil(box[3]), top + 1)))
    # The similarity transform from the crop to the picture, by least squares in complex numbers.
    points = landmarks @ np.array([1, 1j])
    centred = _FACE_POINTS - _FACE_POINTS.mean()
    turn = np.vdot(centred, points) / np.vdot(centred, centred)
    shift = points.mean() - turn * _FACE_POINTS.mean()
    matrix = (turn.real, -turn.imag, shift.real, turn.imag, turn.real, shift.imag)
    return image.transform((_FACE_SIDE, _FACE_SIDE), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
