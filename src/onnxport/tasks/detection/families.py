"""The families of detectors: what each expects of a picture, and how its outputs are told from the others'."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations
from typing import Literal

import numpy as np

from onnxport.core.options.graph import ResizeMode
from onnxport.core.running import Tensors
from onnxport.processing import Array, decoders
from onnxport.processing.decoders import DecodeStep, Size, grid_cells

_STRIDES = (2, 4, 8, 16, 32, 64, 128)
_MOST_FINAL_BOXES = 5000


@dataclass(frozen=True)
class Observation:
    """The model's outputs for one picture, with what its graph and its metadata say."""

    outputs: Tensors
    size: Size
    operators: frozenset[str]
    """Those after the last convolutions."""
    metadata: Mapping[str, str]

    @property
    def only(self) -> Array | None:
        return next(iter(self.outputs.values())) if len(self.outputs) == 1 else None

    def strides_for(self, cells: int) -> list[int] | None:
        """The levels that have so many cells between them. Of several, the fewest."""
        subsets = (each for count in range(1, 7) for each in combinations(_STRIDES, count))
        return next((list(each) for each in subsets if len(grid_cells(self.size, each)[0]) == cells), None)

    def scale_for(self, boxes: Array) -> list[float]:
        """Some exports give shares of the input in place of pixels."""
        return [float(side) for side in self.size[::-1]] if 0 < np.abs(boxes).max(initial=0) < 3 else [1.0, 1.0]


def are_scores(values: Array) -> bool:
    return bool(values.size and values.min() >= -1e-4 and values.max() <= 1 + 1e-4)


def _are_pixel_boxes(rows: Array, seen: Observation) -> bool:
    """The centres of a dense head cover the whole input, from its first cell on, and its sizes are above zero."""
    reach = rows[:, :2].max(0) * seen.scale_for(rows[:, :2]) / seen.size[::-1]
    return bool((reach > 0.6).all() and rows[:, :2].min() > -0.2 * rows[:, :2].max() and rows[:, 2:4].min() >= -1e-3)


def _rows(seen: Observation, fewest_columns: int) -> Array | None:
    output = seen.only
    return output[0] if output is not None and output.ndim == 3 and output.shape[2] >= fewest_columns else None


def _yolov8(seen: Observation) -> DecodeStep | None:
    output = seen.only
    if output is None or output.ndim != 3:
        return None
    for transposed, rows in ((False, output[0].T), (True, output[0])):
        is_dense = seen.strides_for(len(rows)) or (not transposed and len(rows) > rows.shape[1])
        if is_dense and are_scores(rows[:, 4:]) and _are_pixel_boxes(rows, seen):
            scale = seen.scale_for(rows[:, :2])
            return decoders.DecodeYolov8(
                inputs=[*seen.outputs], classes=rows.shape[1] - 4, transposed=transposed, scale=scale
            )
    return None


def _yolov5(seen: Observation) -> DecodeStep | None:
    rows = _rows(seen, 6)
    if rows is None or not are_scores(rows[:, 4:]) or not _are_pixel_boxes(rows, seen):
        return None
    if not any(len(rows) % anchors == 0 and seen.strides_for(len(rows) // anchors) for anchors in range(1, 10)):
        return None
    return decoders.DecodeYolov5(inputs=[*seen.outputs], classes=rows.shape[1] - 5, scale=seen.scale_for(rows[:, :2]))


def _yolox(seen: Observation) -> DecodeStep | None:
    rows = _rows(seen, 6)
    if rows is None or not are_scores(rows[:, 4:]) or not (strides := seen.strides_for(len(rows))):
        return None
    if _are_pixel_boxes(rows, seen) and np.corrcoef(rows[:, 0], grid_centers(seen.size, strides))[0, 1] > 0.5:
        return _yolov5(seen)  # It was exported with its decoding.
    return decoders.DecodeYolox(inputs=[*seen.outputs], classes=rows.shape[1] - 5, size=seen.size, strides=strides)


def grid_centers(size: Size, strides: Sequence[int]) -> Array:
    cells, stride = grid_cells(size, strides)
    return np.asarray((cells * stride)[:, 0])


def _levels(seen: Observation, outputs_each: int) -> dict[int, list[str]] | None:
    """For a head with outputs of its own for each level: their names by stride, from the finest."""
    levels: dict[int, list[str]] = {}
    for name, output in seen.outputs.items():
        strides = seen.strides_for(output.shape[1]) if output.ndim == 3 else None
        if not strides or strides[1:]:
            return None
        levels.setdefault(strides[0], []).append(name)
    return dict(sorted(levels.items())) if all(len(names) == outputs_each for names in levels.values()) else None


def _nanodet(seen: Observation) -> DecodeStep | None:
    levels, outputs = _levels(seen, 2), seen.outputs
    pairs = [sorted(names, key=lambda name: not are_scores(outputs[name])) for names in (levels or {}).values()]
    widths = {tuple(outputs[name].shape[2] for name in pair) for pair in pairs}
    if not levels or len(widths) != 1 or not all(are_scores(outputs[scores]) for scores, _ in pairs):
        return None
    ((classes, bins),) = widths
    inputs = [pair[role] for role in (0, 1) for pair in pairs]
    is_binned = bins > 4 and not bins % 4
    return (
        decoders.DecodeNanodet(inputs=inputs, classes=classes, size=seen.size, strides=[*levels]) if is_binned else None
    )


def _yunet(seen: Observation) -> DecodeStep | None:
    levels, outputs = _levels(seen, 4), seen.outputs
    roles = [sorted(names, key=lambda name: outputs[name].shape[2]) for names in (levels or {}).values()]
    if not levels or any([outputs[name].shape[2] for name in names] != [1, 1, 4, 10] for names in roles):
        return None
    inputs = [names[role] for role in range(4) for names in roles]
    return decoders.DecodeYunet(inputs=inputs, classes=1, size=seen.size, strides=[*levels])


def _fastestdet(seen: Observation) -> DecodeStep | None:
    output = seen.only
    if output is None or output.ndim != 4 or not are_scores(output[:, :1]) or not _sum_to_one(output[:, 5:], 1):
        return None
    return decoders.DecodeFastestdet(inputs=[*seen.outputs], classes=output.shape[1] - 5, size=seen.size)


def _sum_to_one(values: Array, axis: int) -> bool:
    return are_scores(values) and np.allclose(values.sum(axis), 1, atol=0.02)


def _ssd(seen: Observation) -> DecodeStep | None:
    if len(seen.outputs) != 2 or any(output.ndim != 3 for output in seen.outputs.values()):
        return None
    for (scores_name, scores), (boxes_name, boxes) in permutations(seen.outputs.items()):
        if boxes.shape != (*scores.shape[:2], 4) or scores.shape[2] < 2 or not _sum_to_one(scores, 2):
            continue
        if (boxes[..., 2:] >= boxes[..., :2]).all() and np.median(np.abs(boxes)) < 2:
            return decoders.DecodeSsd(inputs=[scores_name, boxes_name], classes=scores.shape[2] - 1, size=seen.size)
    return None


def _final(seen: Observation) -> DecodeStep | None:
    """One table, or boxes, scores and classes apart. A count of the boxes adds nothing, as unused rows score 0."""
    if not seen.operators & {"NonMaxSuppression", "TopK"}:
        return None
    outputs = {name: output for name, output in seen.outputs.items() if not re.search(r"num|count", name, re.I)}
    tables = [
        name
        for name, output in outputs.items()
        if output.ndim > 1 and output.shape[-1] in (4, 5, 6, 7) and output.dtype.kind == "f"
    ]
    if not tables:
        return None
    first = max(tables, key=lambda name: outputs[name].ndim)
    table, batched = outputs[first], outputs[first].ndim == 3
    others = sorted(outputs.keys() - {first}, key=lambda name: _holds_classes(name, outputs[name]))
    if any(outputs[name].shape not in (table.shape[:-1], (*table.shape[:-1], 1)) for name in others):
        return None
    columns = {(6, 0): [0, 1, 2, 3, 4, 5], (5, 1): [0, 1, 2, 3, 4, 5], (4, 2): [0, 1, 2, 3, 4, 5]}.get(
        (table.shape[-1], len(others))
    )
    if (table.shape[-1], batched, others) == (7, False, []):  # YOLOv7: the picture's number, the box, class and score.
        columns = [1, 2, 3, 4, 6, 5]
    if (
        columns is None
        or (others and not _holds_classes(others[-1], outputs[others[-1]]))
        or table.shape[-2] > _MOST_FINAL_BOXES
    ):
        return None
    scale = seen.scale_for(table[..., columns[:4]])
    if first.startswith("detection_boxes"):  # TensorFlow's are y, x, y, x, as shares.
        columns, scale = [1, 0, 3, 2, 4, 5], [float(side) for side in seen.size[::-1]]
    return decoders.DecodeFinal(inputs=[first, *others], classes=None, columns=columns, scale=scale, batched=batched)


def _holds_classes(name: str, output: Array) -> bool:
    return output.dtype.kind in "iu" or bool(re.search(r"label|class|cls", name, re.I))


@dataclass(frozen=True)
class Family:
    name: str
    decoder: Callable[[Observation], DecodeStep | None]
    """None where the outputs cannot be this family's."""
    gives: str
    score_threshold: float = 0.25
    iou_threshold: float | None = 0.45
    order: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = (255,)
    resize: ResizeMode = "letterbox"
    pad_value: int = 114
    size: Size = (640, 640)
    """For a file that leaves it open."""
    classes: tuple[str, ...] = ()


FAMILIES = {
    family.name: family
    for family in (
        Family("yolov8", _yolov8, "[1, 4 + classes, N]"),
        Family("yolov5", _yolov5, "[1, N, 5 + classes], in pixels"),
        Family("yolox", _yolox, "[1, N, 5 + classes]", 0.3, order="bgr", std=(), resize="letterbox-corner"),
        Family(
            "nanodet",
            _nanodet,
            "scores and bins for each stride",
            0.35,
            0.6,
            "bgr",
            (103.53, 116.28, 123.675),
            (57.375, 57.12, 58.395),
            pad_value=0,
            size=(320, 320),
        ),
        Family(
            "fastestdet", _fastestdet, "[1, 5 + classes, H, W]", 0.65, order="bgr", resize="stretch", size=(352, 352)
        ),
        Family(
            "yunet",
            _yunet,
            "cls, obj, bbox and kps for each stride",
            0.6,
            0.3,
            "bgr",
            std=(),
            resize="letterbox-corner",
            pad_value=0,
            classes=("face",),
        ),
        Family(
            "ssd",
            _ssd,
            "scores [1, N, 1 + classes] and corners [1, N, 4]",
            0.7,
            0.3,
            mean=(127,),
            std=(128,),
            resize="stretch",
            size=(240, 320),
        ),
        Family("final", _final, "boxes, scores and classes after an NMS or a top-k", iou_threshold=None),
    )
}
ALIASES = {"yolov7": "yolov5", "yolov11": "yolov8", "yolo11": "yolov8", "yolo26": "final", "ultraface": "ssd"}
