"""From detections whose extras are the weights of prototypes to a mask for each, in the user's picture.

A mask is held as spans: y, the first x, and the x after the last, for each run of its pixels.
"""

from typing import Literal

import numpy as np

from onnxport.processing.base import AnswerStep, Array, Call
from onnxport.processing.boxes import DETECTIONS, restore_boxes
from onnxport.processing.decoders import Size
from onnxport.processing.image import PICTURE_SIZE, PLACEMENT

PROTOTYPES = "prototypes"
"""[count, height, width]. They cover the model's input."""
FIRST_SPAN = 8
"""The column at which a row's spans start."""


def take_prototypes(output: Array, layout: str) -> Array:
    prototypes: Array = output[0] if layout == "NCHW" else output[0].transpose(2, 0, 1)
    return prototypes.astype(np.float32)


def make_masks(detections: Array, prototypes: Array, placement: Array, picture_size: Size, size: Size) -> Array:
    """Return rows of x1, y1, x2, y2, score, class, the picture's height and width, and then the mask's spans.

    A box with an empty mask is dropped. Spans of zeros fill the rows up to one length.
    `size` is that of the model's input.
    """
    boxes = restore_boxes(detections[:, :6], placement, picture_size)
    # For each row and each column of the picture, its place among the prototypes' cells.
    places = []
    for axis, cells in enumerate(prototypes.shape[1:]):
        in_input = (np.arange(picture_size[axis]) + 0.5) * placement[axis + 2] / picture_size[axis] + placement[axis]
        places.append((in_input * cells / size[axis] - 0.5).clip(0, cells - 1))
    masks = [
        mask_spans(box, weights, prototypes, *places) for box, weights in zip(boxes, detections[:, 6:], strict=True)
    ]
    boxes, masks = boxes[[at for at, spans in enumerate(masks) if len(spans)]], [spans for spans in masks if len(spans)]
    rows = np.zeros((len(boxes), FIRST_SPAN + max((spans.size for spans in masks), default=0)), np.float32)
    rows[:, :6], rows[:, 6:FIRST_SPAN] = boxes, picture_size
    for row, spans in zip(rows, masks, strict=True):
        row[FIRST_SPAN : FIRST_SPAN + spans.size] = spans.ravel()
    return rows


def mask_spans(box: Array, weights: Array, prototypes: Array, y_places: Array, x_places: Array) -> Array:
    """Return the spans, [N, 3], of the pixels in the box at which the weighted sum of the prototypes is above 0.

    Only the cells under the box are summed. That is done in float64, so that C and every CPU give the same pixels.
    """
    left, top, right, bottom = np.ceil(box[:4]).astype(int)
    if right <= left or bottom <= top:
        return np.zeros((0, 3))
    y, x = y_places[top:bottom], x_places[left:right]
    cells = prototypes[:, int(y[0]) : int(y[-1]) + 2, int(x[0]) : int(x[-1]) + 2]
    logits = np.tensordot(weights.astype(np.float64), cells, 1)
    x, y = x - int(x[0]), y - int(y[0])
    before, after, share = neighbours(x, logits.shape[1])
    logits = np.ascontiguousarray(logits[:, before] * (1 - share) + logits[:, after] * share)
    is_inside, spans = logits > 0, []
    for at in range(0, len(y), 256):  # A large photo is never held whole.
        before, after, share = neighbours(y[at : at + 256], len(logits))
        # Between two rows of cells, only the pixels where those differ need a sum.
        mask = is_inside[before]
        lines, columns = np.divmod(np.flatnonzero(mask != is_inside[after]), len(x))
        above, below = logits[before[lines], columns], logits[after[lines], columns]
        mask[lines, columns] = above * (1 - share[lines]) + below * share[lines] > 0
        spans.append(spans_in(mask, top + at, left))
    return np.concatenate(spans)


def neighbours(places: Array, cells: int) -> tuple[Array, Array, Array]:
    """Return the cells before and after each place, and the share of the second in a linear interpolation."""
    before = places.astype(np.intp)
    return before, np.minimum(before + 1, cells - 1), places - before


def spans_in(mask: Array, top: int, left: int) -> Array:
    """Return the spans of a boolean mask whose first pixel is at `top` and `left`."""
    edges = np.diff(mask, axis=1, prepend=False, append=False)
    lines, columns = np.divmod(np.flatnonzero(edges), edges.shape[1])
    return np.column_stack([top + lines[::2], left + columns[::2], left + columns[1::2]])


def spans_of(row: Array) -> Array:
    """Return the spans of one row of `make_masks`, as integers [N, 3]."""
    spans = row[FIRST_SPAN:].reshape(-1, 3).astype(int)
    return np.asarray(spans[spans[:, 2] > 0])


class TakePrototypes(AnswerStep):
    op: Literal["take_prototypes"] = "take_prototypes"
    output: str
    layout: Literal["NCHW", "NHWC"]

    def answer_calls(self) -> list[Call]:
        return [Call(take_prototypes, (self.output,), (PROTOTYPES,), {"layout": self.layout})]

    def describe(self) -> str:
        return f"take the prototypes of the masks from {self.output}, which is {self.layout}"


class MakeMasks(AnswerStep):
    op: Literal["make_masks"] = "make_masks"
    size: Size

    def answer_calls(self) -> list[Call]:
        return [Call(make_masks, (DETECTIONS, PROTOTYPES, PLACEMENT, PICTURE_SIZE), (DETECTIONS,), self.settings())]

    def describe(self) -> str:
        return (
            "undo the resize and any padding. For each box, sum the prototypes weighted by its mask coefficients, "
            "resize the sum linearly to the picture, and keep the pixels in the box that are above 0"
        )
