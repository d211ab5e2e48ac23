"""Cutting off the tail that only decodes. In int8 it would give boxes of hundreds of pixels and scores one scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxport.core.interface import Output
from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.running import Tensors
from onnxport.passes.cut import cut
from onnxport.processing import Array, HostAnswerStep, decoders, heads, run_calls
from onnxport.processing.boxes import CANDIDATES, CLASS_SCORES, NonMaxSuppression
from onnxport.processing.decoders import Decode, Size, grid_cells
from onnxport.processing.heads import HeadStep
from onnxport.tasks.detection.graph import generated_picture, input_size, split_tail, tensors_for

_SAME = 1e-4
_SSD_VARIANCES = (0.1, 0.2)


@dataclass(frozen=True)
class _Seen:
    """The last convolutions' outputs and the source's, for one picture."""

    levels: list[list[str]]
    tensors: Tensors
    size: Size

    @property
    def maps(self) -> list[Array]:
        return [heads.join_channels(*(self.tensors[name] for name in level)) for level in self.levels]

    @property
    def strides(self) -> list[int]:
        return [round(self.size[0] / level.shape[2]) for level in self.maps]


def cut_head(model: Model, job: Job) -> bool:
    decode = model.postprocess[0]
    assert isinstance(decode, Decode)
    source = model.interface().inputs[0]
    size, last = input_size(source), split_tail(model.onnx.graph, decode.inputs)[0]
    assert size is not None
    names = [str(value.name) for value in last]
    (tensors,) = tensors_for(model, [*names, *decode.inputs], source, [generated_picture(size)], job)
    levels: dict[tuple[int, ...], list[str]] = {}
    for name in names:
        levels.setdefault(tensors[name].shape[2:], []).append(name)
    seen = _Seen(list(levels.values()), tensors, size)
    steps = (
        _steps_for_final(seen, decode, model)
        if isinstance(decode, decoders.DecodeFinal)
        else _steps(seen, decode, model)
    )
    if not names or steps is None:
        job.warn(
            "This detector's head has an unusual form, so it was not cut off. "
            "fp16 or int8 may lose its scores or displace its boxes."
        )
        return False
    classes = model.outputs[0].classes
    job.record("cut-head", cut(model, [], [name for level in seen.levels for name in level], job))
    model.outputs = [Output(name=port.name) for port in model.outputs]
    model.outputs[0].classes, model.postprocess = classes, steps
    return True


def _steps(seen: _Seen, decode: Decode, model: Model) -> list[HostAnswerStep] | None:
    """With the head's step in front, if that gives the source's outputs again."""
    try:
        with np.errstate(all="ignore"):
            head = _head_for(decode, seen)
            again = run_calls(head.answer_calls(), seen.tensors)
            same = all(_close(again[name], seen.tensors[name]) for name in decode.inputs)
    except (ValueError, IndexError, TypeError, ZeroDivisionError):  # Its maps have other shapes than the family's.
        return None
    return [head, *model.postprocess] if same else None


def _close(ours: Array, theirs: Array) -> bool:
    return ours.shape == theirs.shape and np.allclose(
        ours, theirs, rtol=10 * _SAME, atol=_SAME * np.clip(np.abs(theirs).max(), 0.01, 10)
    )


def _head_for(decode: Decode, seen: _Seen) -> HeadStep:
    names: dict[str, Any] = {"levels": seen.levels, "outputs": decode.inputs}
    classes = decode.classes or 0
    match decode:
        case decoders.DecodeYolov8():
            bins = (seen.maps[0].shape[1] - classes) // 4
            return heads.Yolov8Head(**names, size=seen.size, strides=seen.strides, bins=bins)
        case decoders.DecodeYolov5():
            return heads.Yolov5Head(
                **names, strides=seen.strides, anchors=_anchors(seen, decode.inputs[0], 5 + classes)
            )
        case decoders.DecodeYolox():
            return heads.YoloxHead(**names)
        case decoders.DecodeNanodet():
            return heads.NanodetHead(**names, classes=classes)
        case decoders.DecodeFastestdet():
            return heads.FastestdetHead(**names)
        case decoders.DecodeYunet():
            return heads.YunetHead(**names)
    return heads.SsdHead(**names, **_priors(seen, decode.inputs[1], 5 + classes), variances=_SSD_VARIANCES)


def _rounded(values: Array) -> list[Any]:
    return list(np.vectorize(lambda value: float(f"{value:.7g}"))(values).tolist())


def _anchors(seen: _Seen, output: str, columns: int) -> list[Any]:
    """Exporters hold them in many forms, so they are measured: a size over what an anchor of one pixel gives."""
    counts = [level.shape[1] // columns for level in seen.maps]
    unit = heads.yolov5_head(*seen.maps, strides=seen.strides, anchors=[[(1.0, 1.0)] * count for count in counts])
    ratios = seen.tensors[output][0, :, 2:4] / unit[0, :, 2:4]
    ends = np.cumsum([count * level[0, 0].size for count, level in zip(counts, seen.maps, strict=True)])
    parts = zip(np.split(ratios, ends[:-1]), counts, strict=True)
    return [_rounded(np.nanmedian(part.reshape(count, -1, 2), 1)) for part, count in parts]


def _priors(seen: _Seen, output: str, columns: int) -> dict[str, Any]:
    """Measured in the same way: each box with its offsets undone."""
    steps, priors, start = [], [], 0
    for level in seen.maps:
        count, cells = level.shape[1] // columns, level[0, 0].size
        offsets = heads.cell_rows(level)[0, :, -4 * count :].reshape(cells, count, 4).astype(np.float64)
        boxes = seen.tensors[output][0, start : (start := start + cells * count)].reshape(cells, count, 4)
        sizes = np.median((boxes[..., 2:] - boxes[..., :2]) / np.exp(_SSD_VARIANCES[1] * offsets[..., 2:]), 0)
        centers = (boxes[..., :2] + boxes[..., 2:]) / 2 - _SSD_VARIANCES[0] * offsets[..., :2] * sizes
        steps.append(_rounded(np.median(centers / (grid_cells(level.shape[2:4], [1])[0][:, None] + 0.5), (0, 1))))
        priors.append(_rounded(sizes))
    return {"steps": steps, "priors": priors}


def _steps_for_final(seen: _Seen, decode: Decode, model: Model) -> list[HostAnswerStep] | None:
    """A YOLOv8 head behind a top-k, as in YOLO26. Its best boxes must be those that the graph picks."""
    _, keep, *rest = model.postprocess
    operators = {node.op_type for node in split_tail(model.onnx.graph, decode.inputs)[1]}
    if (
        "NonMaxSuppression" in operators
        or not isinstance(keep, NonMaxSuppression)
        or any(len(level) != 2 for level in seen.levels)
    ):
        return None
    bins, classes = (seen.tensors[name].shape[1] for name in seen.levels[0])
    head = heads.Yolov8Head(levels=seen.levels, outputs=["head"], size=seen.size, strides=seen.strides, bins=bins // 4)
    dense = decoders.DecodeYolov8(inputs=["head"], classes=classes, transposed=False, scale=[1, 1])
    try:
        ours = run_calls([*head.answer_calls(), *dense.answer_calls()], seen.tensors)
    except (ValueError, IndexError):
        return None
    theirs = run_calls(decode.answer_calls(), seen.tensors)
    places = np.abs(theirs[CANDIDATES][:, None] - ours[CANDIDATES]).max(2).argmin(1)
    labels = theirs[CLASS_SCORES].argmax(1)
    same = len(places) and labels.max() < classes and _close(ours[CANDIDATES][places], theirs[CANDIDATES])
    return (
        [head, dense, keep, *rest]
        if same and _close(ours[CLASS_SCORES][places, labels], theirs[CLASS_SCORES].max(1))
        else None
    )
