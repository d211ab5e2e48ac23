"""Detection in a point cloud. A row is x, y, z, dx, dy, dz, heading, any velocity, the score and the class."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from onnxport.core.panels import Gallery, Panel
from onnxport.core.running import Run, Tensors
from onnxport.core.stages import answer_of
from onnxport.data.points import grid_step
from onnxport.errors import OnnxportError
from onnxport.processing import Array
from onnxport.processing.lidar_decoders import LidarDecoder
from onnxport.processing.points import VOXEL_MEANS
from onnxport.processing.rotated_boxes import corners_from_above
from onnxport.program.ports import Interface
from onnxport.tasks.base import Agreement, Comparison, Result, ResultFile, Summary, Task
from onnxport.tasks.classes import class_entry, class_name
from onnxport.tasks.detection.accuracy import counted_classes
from onnxport.tasks.detection.agreement import cloud_agreement, too_few_boxes, worst_first
from onnxport.tasks.detection.results import box_files, box_summary
from onnxport.tasks.drawing import RAMPS, colour_of, data_address

_MOST_CLOUDS = 3
_SIDE, _SIDE_IN_A_REPORT = 1200, 560


class CloudDetection(Task):
    name, measure, measure_name = "detection", "boxes", "box agreement"
    answer_form = "cloud_boxes"

    def compare_answers(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        return cloud_agreement(expected, actual, _threshold(interface))

    def too_little(self, expected: Sequence[Array], interface: Interface) -> str | None:
        return too_few_boxes([each[:, -2] for each in expected], _threshold(interface))

    def panel(self, comparison: Comparison) -> Panel | None:
        interface, port = comparison.interface, comparison.interface.outputs[0]
        if comparison.figures.output != interface.answer_key:
            return None
        scored = [(self.compare_answers(pair.expected, pair.actual, interface), pair) for pair in comparison.pairs]
        real = [each for each in scored if not each[1].sample.generated]
        rows, labels = [], set[int]()
        for agreement, pair in worst_first(real or scored)[:_MOST_CLOUDS]:
            views = []
            for side, boxes in (("Source", pair.expected), ("Export", pair.actual)):
                image = _from_above(pair.sample.values, boxes, interface, _SIDE_IN_A_REPORT)
                views.append(
                    (f"{side}: {counted_classes(boxes[:, -1], port)}", data_address(image.quantize(64), "PNG"))
                )
                labels.update(map(int, boxes[:, -1]))
            rows.append((f"{pair.sample.name}, agreement {agreement.value:.3f}", views))
        legend = [(class_name(label, port), colour_of(label, None)) for label in sorted(labels)]
        note = "x points right and y up. A line marks the front of a box. The clouds that lose the most come first."
        return Panel("Boxes from above", Gallery(rows, legend), note) if rows else None

    def predict(self, name: str, run: Run, values: Tensors, interface: Interface) -> Result:
        outputs = run(values)
        found = answer_of(outputs, interface, values)
        return Result(name, outputs, boxes=found[:, :-2], scores=found[:, -2], labels=found[:, -1].astype(np.int64))

    def draw(self, result: Result, values: Tensors, interface: Interface) -> Array:
        return np.asarray(_from_above(values, _rows(result), interface, _SIDE, named=True))

    def summarize(self, result: Result, interface: Interface) -> Summary:
        port, rows = interface.outputs[0], _rows(result)
        boxes, lines = [], [counted_classes(rows[:, -1], port)]
        for *box, score, label in rows.tolist():
            boxes.append(class_entry(int(label), port) | {"score": score, "box": box})
            place = "at ({:.1f}, {:.1f}, {:.1f}), {:.1f} x {:.1f} x {:.1f} m, heading {:.2f}".format(*box)
            speed = f", {math.hypot(*box[7:9]):.1f} m/s" if box[7:] else ""
            lines.append(f"  {class_name(int(label), port)} {score:.2f}: {place}{speed}")
        return box_summary(boxes, lines)

    def files(self, result: Result, interface: Interface) -> list[ResultFile]:
        return box_files(result, self.summarize(result, interface))

    def crops(self, result: Result, values: Tensors, interface: Interface) -> list[ResultFile]:
        raise OnnxportError("--crops cuts boxes out of pictures, and this bundle takes clouds.", "Leave it out.")


def _threshold(interface: Interface) -> float:
    return next(step.score_threshold for step in interface.postprocess if isinstance(step, LidarDecoder))


def _rows(result: Result) -> Array:
    assert result.boxes is not None
    assert result.scores is not None
    assert result.labels is not None
    return np.column_stack([result.boxes, result.scores, result.labels])


def _from_above(values: Tensors, boxes: Array, interface: Interface, side: int, *, named: bool = False) -> Image.Image:
    """The model's range, with x to the right and y up. Higher points are brighter."""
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

    pen, font = ImageDraw.Draw(image), ImageFont.load_default(12)
    for row in boxes[::-1].astype(np.float64):
        corners = corners_from_above(row)
        path = np.array([row[0] + 1j * row[1], corners[[0, 3]].mean(), *corners, corners[[0, 3]].mean()])
        # An untrained head can give boxes of any size, and Pillow draws every pixel of a line.
        pixels = np.column_stack([path.real - low[0], high[1] - path.imag]).clip(-1e3, 1e3) * factor
        colour = colour_of(int(row[-1]), None)
        pen.line(pixels.ravel().tolist(), colour, 1 + named)
        if named:
            text = f"{' '.join(class_name(int(row[-1]), interface.outputs[0]).split())[:30]} {row[-2]:.2f}"
            pen.text((pixels[:, 0].min(), pixels[:, 1].min() - 14), text, colour, font)
    return image
