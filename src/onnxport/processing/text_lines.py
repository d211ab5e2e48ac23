"""From a picture of one line of text to its characters, with a CTC network.

The network gives the probability of each class for each frame, which is a narrow column of the line.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from onnxport.processing.base import AnswerStep, Array, Call, Step, optional
from onnxport.processing.image import resize
from onnxport.processing.keys import Key
from onnxport.processing.segmentation import INFER

FRAME_PROBABILITIES = "frame probabilities"
"""[frames, classes]."""
FRAMES = "best classes"
"""[frames, 2]: the best class of each frame, and its probability."""
CHARACTERS = "characters"
"""[K, 2]: the class of each character of the line, and its probability."""
SEAM_REACH = 2
"""Two windows are joined where they agree on this many frames to either side."""


def resize_line(pixels: Array, height: int) -> Array:
    """Resize to `height` with the aspect ratio kept. The width is rounded up."""
    return resize(pixels, height, -(-height * pixels.shape[2] // pixels.shape[1]))


def fit_line(pixels: Array, height: int, min_width: int, max_width: int, pad_value: int) -> Array:
    """Resize to `height`, keep the first `max_width` columns, and pad at the right to `min_width`."""
    line = resize_line(pixels, height)[:, :, :max_width]
    padding = max(min_width - line.shape[2], 0)
    return np.pad(line, ((0, 0), (0, 0), (0, padding), (0, 0)), constant_values=pad_value)


def frame_probabilities(output: Array, time_major: bool, logits: bool) -> Array:
    """Return the frames of the first line in [N, frames, classes], or with `time_major` in [frames, N, classes].

    `logits` go through a softmax.
    """
    scores: Array = (output[:, 0] if time_major else output[0]).astype(np.float32)
    if logits:
        scores = np.exp(scores - scores.max(1, keepdims=True))
        scores = scores / scores.sum(1, keepdims=True)
    return scores


def best_classes(probabilities: Array) -> Array:
    return np.column_stack([probabilities.argmax(1), probabilities.max(1)]).astype(np.float32)


def collapse_frames(frames: Array, blank: int) -> Array:
    """Decode greedily: keep the first of each run of frames with one class, and then drop the blanks."""
    classes = frames[:, 0]
    return np.asarray(frames[(np.diff(classes, prepend=-1) != 0) & (classes != blank)])


def drop_unsure_line(characters: Array, line_threshold: float) -> Array:
    """Return no characters if their mean probability is below the threshold."""
    is_sure = characters[:, 1].sum(dtype=np.float64) >= line_threshold * len(characters)
    return characters if is_sure else characters[:0]


def seam_of(earlier: Array, later: Array) -> int:
    """Return the frame at which to go over from one window to the next. Both give their classes for the same frames.

    Two windows may put a character a frame apart, and a seam between the two places would lose or double it. So the
    seam is where they agree best, within the middle half, since a window reads badly at its edges.
    """
    count = min(len(earlier), len(later))
    agrees = earlier[:count] == later[:count]

    def merit(seam: int) -> tuple[int, int]:
        return int(agrees[max(seam - SEAM_REACH, 0) : seam + SEAM_REACH].sum()), -abs(2 * seam - count)

    return max(range(count // 4, count - count // 4 + 1), key=merit)


def read_in_windows(pixels: Array, infer: Callable[[Array], Array], height: int, width: int, overlap: int) -> Array:
    """Return the `FRAMES` of a whole line. `infer` gives those of a window that is at most `width` wide.

    Windows share about `overlap` columns, and at most half. Each starts where a frame of the one before it starts.
    """
    line = resize_line(pixels, height)
    frames = infer(line[:, :, :width])
    per_window = len(frames)
    stride = per_window - min(overlap * per_window // width, per_window // 2)
    start = 0
    left = 0
    while left + width < line.shape[2]:
        start += stride
        left = start * width // per_window
        window = infer(line[:, :, left : left + width])
        seam = seam_of(frames[start:, 0], window[:, 0])
        frames = np.concatenate([frames[: start + seam], window[seam:]])
    return frames


class FitLine(Step):
    """Makes one input of the network from a line. `ReadInWindows` gives it pieces that are no wider than that."""

    function, keeps_pixels = fit_line, True
    op: Literal["fit_line"] = "fit_line"
    height: PositiveInt
    min_width: PositiveInt
    max_width: PositiveInt
    pad_value: int = Field(ge=0, le=255)

    def describe(self) -> str:
        return (
            f"resize to a height of {self.height} (bilinear) with the aspect ratio kept, take at most "
            f"{self.max_width} columns, and pad with {self.pad_value} at the right to {self.min_width}"
        )


class ReadInWindows(Step):
    height: int
    width: int
    overlap: int

    def calls(self, source: Key, result: Key) -> list[Call]:
        return [Call(read_in_windows, (source, INFER), (result,), self.settings())]

    def describe(self) -> str:
        return (
            f"resize the line to a height of {self.height}, read it in windows of {self.width} columns that share "
            f"{self.overlap}, and join their frames where both windows give the same classes"
        )


class DecodeLine(AnswerStep):
    op: Literal["decode_line"] = "decode_line"
    output: str
    """The key of the output that holds the scores."""
    time_major: bool
    logits: bool
    blank: NonNegativeInt
    line_threshold: float = optional(0.0)

    def frame_calls(self, result: Key) -> list[Call]:
        """Return the calls from the output to its `FRAMES`, which get the name `result`."""
        settings = self.model_dump(include={"time_major", "logits"})
        return [
            Call(frame_probabilities, (self.output,), (FRAME_PROBABILITIES,), settings),
            Call(best_classes, (FRAME_PROBABILITIES,), (result,)),
        ]

    def character_calls(self) -> list[Call]:
        """Return the calls from `FRAMES` to `CHARACTERS`."""
        calls = [Call(collapse_frames, (FRAMES,), (CHARACTERS,), {"blank": self.blank})]
        if self.line_threshold:
            calls.append(Call(drop_unsure_line, (CHARACTERS,), (CHARACTERS,), {"line_threshold": self.line_threshold}))
        return calls

    def answer_calls(self) -> list[Call]:
        return [*self.frame_calls(FRAMES), *self.character_calls()]

    def describe(self) -> str:
        softmax = " after a softmax" if self.logits else ""
        unsure = f", unless their mean probability is below {self.line_threshold:g}" if self.line_threshold else ""
        return (
            f"take the best class of each frame{softmax}, merge repeats, drop the blank (class {self.blank}), and "
            f"join the characters, which onnxport.json lists as classes{unsure}"
        )
