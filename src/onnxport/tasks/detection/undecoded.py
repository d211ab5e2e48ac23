"""Outputs that hold no boxes yet, but what a head's convolutions give for each cell."""

from collections.abc import Iterator
from functools import cache
from itertools import combinations

import numpy as np

from onnxport.core.arrays import are_scores, correlation
from onnxport.errors import OnnxportError
from onnxport.processing import Array, DecodingStep, decoders, heads
from onnxport.processing.decoders import Size, grid_cells
from onnxport.tasks.detection.graph import SELECTING, Observation
from onnxport.tasks.detection.yolo_heads import HEAD_OUTPUT

ANCHORS = {
    "yolov5": [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326],
    "yolov7": [12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401],
}
"""Those of the models that were trained on COCO: widths and heights in pixels, from the finest level."""
_BOX_CHANNELS = (64, 68, 4)
_MIN_CELLS = 20
Found = tuple[str, list[DecodingStep]]
"""The name of a family, and the steps from the outputs to candidates."""

_STRIDES = (2, 4, 8, 16, 32, 64, 128)
_MAX_ANCHORS = 9


def undecoded_forms(seen: Observation, anchors: list[float] | None) -> list[Found]:
    """Return each known head whose raw outputs these could be. `anchors` are those of --anchors."""
    return [*_yolox(seen), *_nanodet(seen), *_yunet(seen), *_fastestdet(seen), *_yolo_maps(seen, anchors)]


def _yolox(seen: Observation) -> Iterator[Found]:
    """Match YOLOX: a row for each cell, which does not say where that cell is."""
    output = seen.only
    if output is None or output.ndim != 3 or output.shape[2] < 6 or seen.operators & SELECTING:
        return
    if output.shape[2] > output.shape[1] and (output.shape[1] < _MIN_CELLS or strides_for(output.shape[2], seen.size)):
        return  # It has a column for each cell.
    rows = output[0].astype(np.float32)
    strides = strides_for(output.shape[1], seen.size)
    if not strides or not are_scores(rows[:, 4:]) or np.abs(np.median(rows[:, :4], 0)).max() > 6:
        return
    centers = np.concatenate([cell_centers(seen.size, stride) for stride in strides])
    if all(correlation(column, axis) < 0.8 for column in (*rows.T[:4], *rows.T[-4:]) for axis in centers.T):
        classes = rows.shape[1] - 5
        yield "yolox", [decoders.DecodeYolox(inputs=[*seen.outputs], classes=classes, size=seen.size, strides=strides)]


def _levels(seen: Observation, outputs_each: int) -> dict[int, list[str]] | None:
    """Return the outputs' names by stride, from the finest, if each level has `outputs_each` outputs of its own."""
    levels: dict[int, list[str]] = {}
    for name, output in seen.outputs.items():
        strides = strides_for(output.shape[1], seen.size) if output.ndim == 3 else None
        if not strides or len(strides) > 1:
            return None
        levels.setdefault(strides[0], []).append(str(name))
    return dict(sorted(levels.items())) if all(len(names) == outputs_each for names in levels.values()) else None


def _nanodet(seen: Observation) -> Iterator[Found]:
    levels = _levels(seen, 2)
    outputs = seen.outputs
    pairs = [sorted(names, key=lambda name: not are_scores(outputs[name])) for names in (levels or {}).values()]
    widths = {tuple(outputs[name].shape[2] for name in pair) for pair in pairs}
    if not levels or len(widths) != 1 or not all(are_scores(outputs[scores]) for scores, _ in pairs):
        return
    ((classes, bins),) = widths
    inputs = [pair[role] for role in (0, 1) for pair in pairs]
    if bins > 4 and bins % 4 == 0:
        yield "nanodet", [decoders.DecodeNanodet(inputs=inputs, classes=classes, size=seen.size, strides=[*levels])]


def _yunet(seen: Observation) -> Iterator[Found]:
    levels = _levels(seen, 4)
    outputs = seen.outputs
    roles = [sorted(names, key=lambda name: outputs[name].shape[2]) for names in (levels or {}).values()]
    if levels and all([outputs[name].shape[2] for name in names] == [1, 1, 4, 10] for names in roles):
        inputs = [names[role] for role in range(4) for names in roles]
        yield "yunet", [decoders.DecodeYunet(inputs=inputs, classes=1, size=seen.size, strides=[*levels])]


def _fastestdet(seen: Observation) -> Iterator[Found]:
    output = seen.only
    if output is None or output.ndim != 4 or not are_scores(output[:, :1]) or not are_scores(output[:, 5:]):
        return
    if np.allclose(output[:, 5:].sum(1), 1, atol=0.02):
        classes = output.shape[1] - 5
        yield "fastestdet", [decoders.DecodeFastestdet(inputs=[*seen.outputs], classes=classes, size=seen.size)]


def _yolo_maps(seen: Observation, anchors: list[float] | None) -> Iterator[Found]:
    """Match a graph that ends at its head's maps, as Rockchip's own files do, with or without their sigmoid."""
    levels: dict[int, list[str]] = {}
    for name, output in seen.outputs.items():
        strides = strides_for(output[0, 0].size, seen.size) if output.ndim == 4 and output.size else None
        if not strides or len(strides) > 1 or output.shape[2] != -(-seen.size[0] // strides[0]):
            return
        levels.setdefault(strides[0], []).append(str(name))
    levels = dict(sorted(levels.items()))
    if len(levels) < 2 or len({tuple(seen.outputs[n].shape[1] for n in names) for names in levels.values()}) != 1:
        return
    # For each of a level's outputs: [channels, the cells of all levels].
    parts = [
        np.concatenate([seen.outputs[name][0].reshape(len(seen.outputs[name][0]), -1) for name in role], 1)
        for role in zip(*levels.values(), strict=True)
    ]
    if len(parts) == 1:
        yield from _one_map_each(parts[0], levels, seen.size, anchors)
        return
    for box, classes in ((0, 1), (1, 0)):
        is_a_pair = len(parts) == 2 or (len(parts) == 3 and _is_sum(parts[2], parts[classes]))
        if is_a_pair and len(parts[box]) in _BOX_CHANNELS and _are_classes(parts[classes]):
            pairs = {stride: [names[box], names[classes]] for stride, names in levels.items()}
            yield _yolov8_maps(pairs, seen.size, len(parts[box]) // 4, parts[classes])
            return
    if [len(part) for part in parts[:-1]] == [4, 1] and _are_classes(parts[1]):
        head = heads.YoloxHead(levels=[*levels.values()], outputs=[HEAD_OUTPUT], logits=not are_scores(parts[1]))
        decode = decoders.DecodeYolox(inputs=[HEAD_OUTPUT], classes=len(parts[2]), size=seen.size, strides=[*levels])
        yield "yolox", [head, decode]


def _is_sum(total: Array, scores: Array) -> bool:
    """Whether `total` is the clipped sum of the scores, which Rockchip adds so that its programs can skip cells."""
    return len(total) == 1 and np.allclose(total[0], scores.sum(0).clip(0, 1), atol=0.02)


def _are_classes(values: Array) -> bool:
    """Whether these can be class scores or logits: every class is absent from most cells."""
    return bool((np.median(values, 1) < (0.5 if are_scores(values) else -1)).all())


def _yolov8_maps(levels: dict[int, list[str]], size: Size, bins: int, classes: Array) -> Found:
    head = heads.Yolov8Head(
        levels=[*levels.values()],
        outputs=[HEAD_OUTPUT],
        size=size,
        strides=[*levels],
        bins=bins,
        logits=not are_scores(classes),
    )
    return "yolov8", [
        head,
        decoders.DecodeYolov8(inputs=[HEAD_OUTPUT], classes=len(classes), transposed=False, scale=[1, 1]),
    ]


def _one_map_each(
    values: Array, levels: dict[int, list[str]], size: Size, anchors: list[float] | None
) -> Iterator[Found]:
    """Match a head with one map for each level. `values` is [channels, the cells of all levels]."""
    names = [*levels.values()]
    strides = [*levels]
    output = [HEAD_OUTPUT]
    if len(values) > 5 and are_scores(values[4:]) and not are_scores(values[:4]):
        head = heads.YoloxHead(levels=names, outputs=output, logits=False)
        yield "yolox", [head, decoders.DecodeYolox(inputs=output, classes=len(values) - 5, size=size, strides=strides)]
        return
    if len(values) > 64 and not are_scores(values[:64]) and _are_classes(values[64:]):
        yield _yolov8_maps(levels, size, 16, values[64:])

    count = len(anchors) // (2 * len(levels)) if anchors else 3
    if anchors and (len(anchors) % (2 * len(levels)) or len(values) % count):
        raise OnnxportError(
            f"--anchors has {len(anchors)} numbers, which do not fit {len(levels)} maps of {len(values)} channels.",
            f"Give a width and a height for each anchor of each map, which is usually {6 * len(levels)} numbers.",
        )
    if len(values) % count or len(values) // count < 6:
        return
    logits = not are_scores(values)
    fields = np.median(heads.sigmoid(values) if logits else values, 1).reshape(count, -1)
    if (np.abs(fields[:, :2] - 0.5) < 0.3).all():
        sizes = np.resize(anchors or ANCHORS["yolov5"], (len(levels), count, 2)).tolist()
        yolov5 = heads.Yolov5Head(levels=names, outputs=output, strides=strides, anchors=sizes, logits=logits)
        yield "yolov5", [yolov5, decoders.DecodeYolov5(inputs=output, classes=fields.shape[1] - 5, scale=[1, 1])]


@cache
def strides_for(cells: int, size: Size) -> list[int] | None:
    """Return the strides of the levels that have `cells` cells in all. Of several such sets, it is the smallest."""
    counts = {stride: -(-size[0] // stride) * -(-size[1] // stride) for stride in _STRIDES}
    for levels in range(1, 7):
        for strides in combinations(_STRIDES, levels):
            if sum(counts[stride] for stride in strides) == cells:
                return list(strides)
    return None


def cell_centers(size: Size, stride: int) -> Array:
    return np.asarray((grid_cells(size, [stride])[0] + 0.5) * stride)


def anchors_on_a_grid(centers: Array, size: Size) -> int | None:
    """Return how many of these box centres each cell has, if they run through the levels row by row."""
    for anchors in range(1, _MAX_ANCHORS + 1):
        strides = strides_for(len(centers) // anchors, size) if len(centers) % anchors == 0 else None
        if strides is None:
            continue
        levels = [cell_centers(size, stride) for stride in strides]
        by_anchor = np.concatenate([np.tile(level, (anchors, 1)) for level in levels])
        by_cell = np.concatenate(levels).repeat(anchors, 0)
        for grid in (by_anchor, by_cell):
            if all(correlation(centers[:, axis], grid[:, axis]) > 0.8 for axis in (0, 1)):
                return anchors
    return None
