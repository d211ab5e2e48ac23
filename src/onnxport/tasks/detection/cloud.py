"""Detection in a point cloud. A row is x, y, z, dx, dy, dz, heading, any velocity, the score and the class."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from onnxport.core.panels import Gallery, Panel
from onnxport.core.running import Run
from onnxport.data.points import grid_step
from onnxport.errors import OnnxportError
from onnxport.labels.classes import class_name
from onnxport.processing import Array, Tensors
from onnxport.processing.lidar_boxes import LidarDecoder, corners_from_above
from onnxport.processing.points import VOXEL_MEANS
from onnxport.program.answers import answer_of
from onnxport.program.ports import Interface, Output
from onnxport.tasks.detection.agreement import cloud_agreement, too_few_boxes
from onnxport.tasks.detection.results import Boxes, counted_classes
from onnxport.tasks.detectors import worst_first
from onnxport.tasks.drawing import RAMPS, colour_of, data_url
from onnxport.tasks.parts import (
    Agreement,
    Comparison,
    DecodedMeasure,
    Head,
    Printer,
    Task,
    class_title,
)
from onnxport.tasks.results import Json, ResultFile

_MAX_CLOUDS = 3
_SIDE = 1200
_SIDE_IN_A_REPORT = 560


class CloudBoxAgreement(DecodedMeasure):
    key = "boxes"
    title = "box agreement"

    def compare(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        return cloud_agreement(expected, actual, _threshold(interface))

    def too_little(self, expected: Sequence[Array], interface: Interface) -> str | None:
        return too_few_boxes([each[:, -2] for each in expected], _threshold(interface))

    def panel(self, comparison: Comparison) -> Panel | None:
        interface = comparison.interface
        port = comparison.interface.outputs[0]
        if not comparison.is_decoded:
            return None
        scored = [(self.compare(pair.expected, pair.actual, interface), pair) for pair in comparison.pairs]
        real = [each for each in scored if not each[1].sample.generated]
        rows = []
        labels = set[int]()
        for agreement, pair in worst_first(real or scored)[:_MAX_CLOUDS]:
            views = []
            for side, boxes in (("Source", pair.expected), ("Export", pair.actual)):
                image = _from_above(pair.sample.values, boxes, interface, _SIDE_IN_A_REPORT)
                views.append((f"{side}: {counted_classes(boxes[:, -1], port)}", data_url(image.quantize(64), "PNG")))
                labels.update(map(int, boxes[:, -1]))
            rows.append((f"{pair.sample.name}, agreement {agreement.value:.3f}", views))
        legend = [(class_name(label, port), colour_of(label, None)) for label in sorted(labels)]
        note = (
            "x points right and y up. A line marks the front of a box. The clouds with the lowest agreement come first."
        )
        return Panel("Boxes from above", Gallery(rows, legend), note) if rows else None


class CloudDetections(Boxes):
    """`boxes` is [K, 7 or more], as x, y, z of the centre, dx, dy, dz, the heading, and any velocity."""

    @classmethod
    def predict(cls, name: str, run: Run, values: Tensors, interface: Interface, port: Output | None) -> Self:
        outputs = run(values)
        rows = answer_of(outputs, interface, values)
        labels = rows[:, -1].astype(np.int64)
        return cls(name, outputs, port=interface.outputs[0], boxes=rows[:, :-2], scores=rows[:, -2], labels=labels)

    def describe_box(self, index: int) -> tuple[Json, str]:
        box = self.boxes[index].tolist()
        place = "at ({:.1f}, {:.1f}, {:.1f}), {:.1f} x {:.1f} x {:.1f} m, heading {:.2f}".format(*box)
        if len(box) > 7:
            place += f", {math.hypot(*box[7:9]):.1f} m/s"
        return {"box": box}, place

    def draw(self, values: Tensors, interface: Interface) -> Array:
        rows = np.column_stack([self.boxes, self.scores, self.labels])
        return np.asarray(_from_above(values, rows, interface, _SIDE, named=True))

    def crops(self, values: Tensors, interface: Interface) -> list[ResultFile]:
        raise OnnxportError("--crops cuts boxes out of pictures, and this bundle takes clouds.", "Leave it out.")


def cloud_box_lines(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    form = "{} {:.2f}: at ({:.1f}, {:.1f}, {:.1f}), {:.1f} x {:.1f} x {:.1f} m, heading {:.2f}"
    return [form.format(class_title(row[-1], classes), row[-2], *row) for row in results[0]]


def _threshold(interface: Interface) -> float:
    return next(step.score_threshold for step in interface.postprocess if isinstance(step, LidarDecoder))


def _from_above(values: Tensors, boxes: Array, interface: Interface, side: int, *, named: bool = False) -> Image.Image:
    """Draw the cloud and its boxes from above, with x to the right and y up. Higher points are brighter.

    The picture covers the model's range, and its longer side has `side` pixels. `named` adds each box's class.
    """
    step = grid_step(interface.inputs)
    assert step is not None
    low, high = np.array(step.range[:3]), np.array(step.range[3:])
    factor = side / (high - low)[:2].max()
    width, height = np.maximum((high - low)[:2] * factor, 1).round().astype(int)
    cloud = values.get(interface.inputs[0].key, values.get(VOXEL_MEANS))  # A stored sample may be voxels.
    points = np.zeros((0, 3)) if cloud is None or cloud.shape[1] < 3 else cloud[:, :3].astype(np.float64)
    points = points[((points >= low) & (points < high)).all(1)]
    x, y = ((points[:, :2] - low[:2]) * factor).astype(int).clip(0, (width - 1, height - 1)).T
    grey = np.zeros((height, width), np.uint8)
    np.maximum.at(grey, (height - 1 - y, x), (70 + 150 * (points[:, 2] - low[2]) / (high - low)[2]).astype(np.uint8))
    image = Image.fromarray(np.maximum(grey[..., None], np.array(RAMPS["size"][0], np.uint8)))

    pen = ImageDraw.Draw(image)
    font = ImageFont.load_default(12)
    for row in boxes[::-1].astype(np.float64):
        corners = corners_from_above(row)
        path = np.array([row[0] + 1j * row[1], corners[[0, 3]].mean(), *corners, corners[[0, 3]].mean()])
        # An untrained head can give boxes of any size, and Pillow draws every pixel of a line.
        pixels = np.column_stack([path.real - low[0], high[1] - path.imag]).clip(-1e3, 1e3) * factor
        colour = colour_of(int(row[-1]), None)
        pen.line(pixels.ravel().tolist(), colour, 2 if named else 1)
        if named:
            text = f"{' '.join(class_name(int(row[-1]), interface.outputs[0]).split())[:30]} {row[-2]:.2f}"
            pen.text((pixels[:, 0].min(), pixels[:, 1].min() - 14), text, colour, font)
    return image


CLOUD_DETECTION = Task(
    "detection",
    Head(CloudBoxAgreement()),
    result=CloudDetections,
    printer=Printer(cloud_box_lines, Path(__file__).with_name("cloud_answer.c"), score_column=-2),
)
