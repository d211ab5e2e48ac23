"""Cutting off the tail that only decodes.

In int8 it would give boxes of hundreds of pixels and scores one scale, and many runtimes have no top-k or NMS.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.passes.constants import array_of, input_of, size_along
from onnxport.passes.cut import cut
from onnxport.passes.graph import is_op
from onnxport.passes.precision.formats import already_quantized
from onnxport.processing import Array, DecodingStep, decoders, heads, run_calls
from onnxport.processing.boxes import CANDIDATES, NonMaxSuppression
from onnxport.processing.decoders import DecodeRows, DecodeStep, grid_cells
from onnxport.processing.heads import HeadStep
from onnxport.processing.oriented_boxes import OrientedNms
from onnxport.program.ports import Output
from onnxport.tasks.detection.extras import Extras, MaskWeights, extras_of
from onnxport.tasks.detection.graph import SELECTING, Tail, input_size, open_tail, simplified
from onnxport.tasks.detection.yolo_heads import HeadGuess, head_guesses

Selection = NonMaxSuppression | OrientedNms
_SSD_VARIANCES = (0.1, 0.2)


def cut_head(model: Model, job: Job) -> bool:
    """Move the decoding tail of the graph into postprocessing. Return whether it was cut.

    That is only done for reduced precision, or for a target that lacks one of the tail's operators.
    """
    decode, *between, keep, restore = model.postprocess
    extras = extras_of(model.postprocess)
    assert isinstance(decode, DecodeStep)
    assert isinstance(keep, Selection)
    source = model.interface().inputs[0]
    size = input_size(source)
    assert size is not None
    with open_tail(model, simplified(model, job), decode.inputs, source, size, job) as tail:
        if not job.constraints.reduced_precision and not tail.operators & job.constraints.lacking_operators:
            return False
        steps = None
        if tail.levels:
            steps = _with_the_same_boxes(tail, decode, keep, extras) or _with_the_same_outputs(tail, decode, keep)
    if steps is None:
        if (extras.count or _joins_boxes_and_scores(decode, tail)) and not already_quantized(model.onnx):
            model.unfit_for_int8 = (
                "This detector's head has an unusual form and cannot be cut off. In int8 its scores would share one "
                "scale with its boxes or its class numbers, and round to zero.",
                "Use --precision fp16, or end the graph where boxes and scores are still apart, with --outputs.",
            )
        return False
    head = steps[0]
    assert isinstance(head, heads.Head)
    classes = model.outputs[0].classes
    prototypes = [extras.prototypes.output] if isinstance(extras, MaskWeights) else []
    job.record("cut-head", cut(model, [], [*(name for level in head.levels for name in level), *prototypes], job))
    model.outputs = [Output(name=port.name) for port in model.outputs]
    model.outputs[0].classes = classes
    model.postprocess = [*steps[:-1], *between, steps[-1], restore]
    return True


def _joins_boxes_and_scores(decode: DecodeStep, tail: Tail) -> bool:
    """Whether the output that holds the scores also holds pixels or class numbers."""
    if isinstance(decode, decoders.DecodeYolov8 | decoders.DecodeYolov5):
        return decode.scale == [1, 1]
    if not isinstance(decode, DecodeRows):
        return False
    owners = []
    for position, name in enumerate(decode.inputs):
        part = decoders.side_by_side([tail.tensors[name]], decode.batched, [0] if position in decode.transposed else [])
        owners += [name] * part.shape[1]
    large = decode.columns[5:] + (decode.columns[:4] if decode.scale == [1, 1] else [])
    score = decode.scores[0] if isinstance(decode, decoders.DecodeTable) else decode.columns[4]
    return owners[score] in {owners[column] for column in large}


def _with_the_same_boxes(tail: Tail, decode: DecodeStep, keep: Selection, extras: Extras) -> list[DecodingStep] | None:
    """Return the steps of a YOLO head that gives the tail's boxes, if there is one.

    The tail may end in any table. An NMS step takes the place of the graph's top-k or NMS.
    """
    if not isinstance(decode, DecodeRows | decoders.DecodeYolov8 | decoders.DecodeYolov5):
        return None
    for guess in head_guesses(tail, extras):
        if decode.classes not in (None, guess.classes) or not guess.explains(decode):
            continue
        head, dense = guess.steps(decode)
        renamed = head.model_copy(update={"outputs": decode.inputs})
        if len(decode.inputs) == 1 and type(dense) is type(decode) and _gives_the_outputs(renamed, tail):
            return [renamed, decode, keep]
        for selection in _selections(guess, decode, keep):
            if guess.gives_the_same(decode, keep, selection):
                return [head, dense, selection]
    return None


def _selections(guess: HeadGuess, decode: DecodeStep, keep: Selection) -> Iterator[Selection]:
    """Yield the NMS settings that may equal the graph's own selection followed by `keep`."""
    tail = guess.tail
    min_score = keep.score_threshold
    iou_threshold = keep.iou_threshold
    max_boxes = keep.max_boxes
    for node in tail.nodes:
        if is_op(node, "Greater", "GreaterOrEqual"):
            threshold = _number(array_of(node.inputs[1])) or 0
            if 0 < threshold < 1 and _is_a_probabilistic_iou(node.inputs[0]):
                iou_threshold = min(iou_threshold or 1, threshold)
            elif 0 < threshold < 1:
                min_score = max(min_score, threshold)
        if is_op(node, "NonMaxSuppression"):
            count, iou, score = (_number(array_of(input_of(node, index))) for index in (2, 3, 4))
            min_score = max(min_score, score or 0)
            iou_threshold = min(iou_threshold or 1, iou or 0)
            if count and size_along(node.inputs[1], 1) == 1:  # With several classes, the limit is for each.
                max_boxes = min(max_boxes, int(count))
    if tail.operators & SELECTING:
        outputs = [tail.tensors, *(scene.outputs for scene in guess.scenes)]
        rows = {len(run_calls(decode.answer_calls(), each)[CANDIDATES]) for each in outputs}
        if len(rows) == 1:
            max_boxes = min(max_boxes, *rows)
    for every_class, class_agnostic in product((False, True), repeat=2):
        yield type(keep)(
            score_threshold=min_score,
            iou_threshold=iou_threshold,
            max_boxes=max_boxes,
            every_class=every_class,
            class_agnostic=class_agnostic,
        )


def _is_a_probabilistic_iou(value: ir.Value | None, depth: int = 4) -> bool:
    """Whether the value comes from a square root, as the overlap in an NMS of oriented boxes does."""
    node = value.producer() if value and depth else None
    return bool(node and (is_op(node, "Sqrt") or any(_is_a_probabilistic_iou(each, depth - 1) for each in node.inputs)))


def _number(constant: Array | None) -> float | None:
    return float(f"{constant.item():.6g}") if constant is not None and constant.size == 1 else None


def _with_the_same_outputs(tail: Tail, decode: DecodeStep, keep: Selection) -> list[DecodingStep] | None:
    """Return the steps of a family whose outputs have one form, if they give the tail's outputs."""
    names: dict[str, Any] = {"levels": tail.levels, "outputs": decode.inputs}
    head: HeadStep
    match decode:
        case decoders.DecodeYolox():
            head = heads.YoloxHead(**names)
        case decoders.DecodeNanodet():
            head = heads.NanodetHead(**names, classes=decode.classes or 0)
        case decoders.DecodeFastestdet():
            head = heads.FastestdetHead(**names)
        case decoders.DecodeYunet():
            head = heads.YunetHead(**names)
        case decoders.DecodeSsd() if priors := _priors(tail, decode.inputs[1], 5 + (decode.classes or 0)):
            head = heads.SsdHead(**names, **priors, variances=_SSD_VARIANCES)
        case _:
            return None
    return [head, decode, keep] if _gives_the_outputs(head, tail) else None


def _gives_the_outputs(head: HeadStep, tail: Tail) -> bool:
    try:
        with np.errstate(all="ignore"):
            again = run_calls(head.answer_calls(), tail.tensors)
    except (ValueError, IndexError, TypeError, ZeroDivisionError):  # Its maps have other shapes than the family's.
        return False
    limit = 2e-3 if tail.tensors[tail.levels[0][0]].itemsize < 4 else 1e-4
    for name in head.outputs:
        actual = again[name]
        expected = tail.tensors[name].astype(np.float32)
        reach = limit * np.clip(np.abs(expected).max(), 0.01, 10)
        if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=10 * limit, atol=reach):
            return False
    return True


def _rounded(values: Array) -> list[Any]:
    return list(np.vectorize(lambda value: float(f"{value:.7g}"))(values).tolist())


def _priors(tail: Tail, output: str, columns: int) -> dict[str, Any] | None:
    """Measure an SSD's prior boxes, by undoing the offsets of each box. Exporters hold them in many forms."""
    maps = [heads.join_channels(*(tail.tensors[name] for name in level)) for level in tail.levels]
    counts = [level.shape[1] // columns * level[0, 0].size for level in maps]
    if not all(counts) or sum(counts) != tail.tensors[output].shape[1]:
        return None
    steps = []
    priors = []
    for level, found in zip(maps, np.split(tail.tensors[output][0], np.cumsum(counts)[:-1]), strict=True):
        boxes = found.reshape(level[0, 0].size, -1, 4)
        offsets = heads.cell_rows(level)[0, :, -boxes[0].size :].reshape(boxes.shape).astype(np.float64)
        sizes = np.median((boxes[..., 2:] - boxes[..., :2]) / np.exp(_SSD_VARIANCES[1] * offsets[..., 2:]), 0)
        centers = (boxes[..., :2] + boxes[..., 2:]) / 2 - _SSD_VARIANCES[0] * offsets[..., :2] * sizes
        steps.append(_rounded(np.median(centers / (grid_cells(level.shape[2:4], [1])[0][:, None] + 0.5), (0, 1))))
        priors.append(_rounded(sizes))
    return {"steps": steps, "priors": priors}
