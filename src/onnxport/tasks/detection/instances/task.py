"""Instance segmentation: boxes with a mask each. Masks stay spans, so that large photos with many objects fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from onnxport.core.panels import Colour
from onnxport.labels.boxes import TrueBoxes, Wanted
from onnxport.processing import Array, Tensors
from onnxport.processing.boxes import CANDIDATES, CLASS_SCORES
from onnxport.processing.heads import sigmoid
from onnxport.processing.instance_masks import FIRST_SPAN, PROTOTYPES, MakeMasks, spans_of
from onnxport.program.ports import Interface, Output
from onnxport.tasks.detection.accuracy import MeanAveragePrecision, suppression
from onnxport.tasks.detection.agreement import IN_A_PICTURE, box_agreement
from onnxport.tasks.detection.extras import MaskWeights, extras_of
from onnxport.tasks.detection.head import BoxHead, detection_task
from onnxport.tasks.detection.measure import BoxAgreement
from onnxport.tasks.detection.results import Canvas, Detections, box_fields, box_lines
from onnxport.tasks.parts import Agreement
from onnxport.tasks.results import Json

_MAX_CANDIDATES = 300
_OPACITY = 115


@dataclass(frozen=True, kw_only=True)
class Instances(Detections):
    @classmethod
    def of_answer(cls, name: str, answer: Array, port: Output) -> Self:
        height, width = answer[0, 6:FIRST_SPAN].astype(int).tolist() if len(answer) else (0, 0)
        return cls(name, port=port, picture_size=(height, width), **box_fields(answer))

    @cached_property
    def masks(self) -> Array:
        """[K, height, width] as booleans. They are made when they are first asked for."""
        masks = np.zeros((len(self.rows), *self.picture_size), bool)
        for mask, row in zip(masks, self.rows, strict=True):
            _fill(mask, spans_of(row))
        return masks

    def describe_box(self, index: int) -> tuple[Json, str]:
        from faster_coco_eval.core import mask as coco_masks

        keys, place = super().describe_box(index)
        mask = _fill(np.zeros(self.picture_size, np.uint8, "F"), spans_of(self.rows[index]))
        rle = {"size": list(self.picture_size), "counts": coco_masks.encode(mask)["counts"].decode()}
        area = mask_area(self.rows[index])
        return keys | {"mask": rle, "area": area}, f"{place}, a mask of {area} pixels"

    def draw_shape(self, canvas: Canvas, index: int, colour: Colour) -> None:
        spans = spans_of(self.rows[index])
        top, left, bottom, right = spans[0, 0], spans[:, 1].min(), spans[-1, 0] + 1, spans[:, 2].max()
        mask = _fill(np.zeros((bottom - top, right - left), np.uint8), spans - (top, left, left))
        x1, y1, x2, y2 = (round(side * canvas.factor) for side in (left, top, right, bottom))
        cover = Image.fromarray(mask * _OPACITY).resize((max(x2 - x1, 1), max(y2 - y1, 1)), Image.Resampling.BOX)
        canvas.image.paste(colour, (x1, y1), cover)
        super().draw_shape(canvas, index, colour)


def _fill(mask: Array, spans: Array) -> Array:
    for y, start, end in spans.tolist():
        mask[y, start:end] = 1
    return mask


def mask_area(row: Array) -> int:
    spans = spans_of(row)
    return int((spans[:, 2] - spans[:, 1]).sum())


def instance_lines(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    return [f"{box_lines([row[None]], names, classes)[0]}, a mask of {mask_area(row)} pixels" for row in results[0]]


def _overlap(first: Array, second: Array, *, is_crowd: bool = False) -> float:
    """Return the IoU of two masks, given as spans. Against a crowd, it is the share of the first that lies inside."""
    if not len(first) or not len(second):
        return 0.0
    # With the rows laid end to end, a running count of the second's pixels says how many lie in each span of the first.
    width = max(first[:, 2].max(), second[:, 2].max()) + 1
    own, other = (spans[:, :1] * width + spans[:, 1:] for spans in (first, second))
    counts = np.cumsum(np.diff(other) * (0, 1))
    shared = np.diff(np.interp(own, other.ravel(), counts)).sum()
    area = np.diff(own).sum()
    return float(shared / (area if is_crowd else area + counts[-1] - shared))


class MaskAgreement(BoxAgreement):
    key = "instances"
    title = "instance mask agreement"
    result, heading = Instances, "Masks"
    smooth_values = (CANDIDATES, CLASS_SCORES, PROTOTYPES)

    def compare(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        threshold = suppression(interface).score_threshold
        return box_agreement(expected, actual, threshold, lambda a, b: _overlap(spans_of(a), spans_of(b)))

    def extra_importances(
        self, answer: Sequence[Array], of_boxes: Array, counts: Array, interface: Interface
    ) -> Sequence[Array]:
        """An error in a logit moves the mask's edge, so it counts where the logit is near 0."""
        candidates, _, prototypes, _ = answer
        size = next(step.size for step in interface.postprocess if isinstance(step, MakeMasks))
        cells = np.tile(np.divide(prototypes.shape[1:], size)[::-1], 2)
        of_weights, of_prototypes = np.zeros_like(candidates[:, 4:]), np.zeros_like(prototypes)
        for at in np.argsort(-counts)[: min(np.count_nonzero(counts), _MAX_CANDIDATES)]:
            left, top, right, bottom = (np.nan_to_num(candidates[at, :4]) * cells).clip(0, max(size)).astype(int)
            box, weights = np.s_[:, top : bottom + 1, left : right + 1], candidates[at, 4:]
            inside = sigmoid(np.tensordot(weights, prototypes[box], 1))
            edge = inside * (1 - inside) / max(inside.sum(), 1)
            of_logits = counts[at] * edge * edge.sum() / np.ptp(IN_A_PICTURE) ** 2
            of_weights[at] = np.tensordot(np.square(prototypes[box]), of_logits)
            of_prototypes[box] += np.square(weights)[:, None, None] * of_logits
        return [of_weights, of_prototypes]


class MaskPrecision(MeanAveragePrecision):
    name = "mask_map"
    title = "mask mAP"
    every_class = False  # As in Ultralytics' predictions. Each further class would compute the same mask again.

    @property
    def wanted(self) -> Wanted:
        return Wanted("outline")

    def overlaps(self, true: TrueBoxes, result: Detections) -> Array:
        values = np.zeros((len(result.rows), len(true.rows)))
        found = [spans_of(row) for row in result.rows]
        for column, (outline, label) in enumerate(zip(true.outlines, true.labels, strict=True)):
            if len(rows := np.flatnonzero(result.labels == label)):
                spans = outline.spans(result.picture_size)
                values[rows, column] = [_overlap(found[row], spans, is_crowd=true.is_crowd[column]) for row in rows]
        return values


class MaskHead(BoxHead):
    def example_outputs(self, outputs: Tensors, interface: Interface) -> Tensors:
        """Prototypes of one sign, as noise has them, would give masks that are whole boxes."""
        extras = extras_of(interface.postprocess)
        assert isinstance(extras, MaskWeights)
        name = next(port.name for port in interface.outputs if port.key == extras.prototypes.output)
        values = outputs[name]
        return outputs | {name: values - values.mean()} if values.dtype.kind == "f" and values.max() < 0 else outputs


TASK = detection_task(
    MaskHead(MaskAgreement(), MaskWeights), MaskPrecision, instance_lines, Path(__file__).with_name("answer.c")
)
