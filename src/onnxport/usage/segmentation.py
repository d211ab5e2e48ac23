"""From a picture of any size to its mask, as MMSegmentation tests a model: whole, or window by window."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxport.core.images import normalization, pixels_for
from onnxport.core.interface import Input, Interface, Output, Scale
from onnxport.core.running import Run
from onnxport.core.steps import Array, Resize
from onnxport.core.steps.image import interpolate
from onnxport.core.steps.segmentation import ResizeLogits, Threshold


@dataclass(frozen=True)
class Segmenter:
    image: Input
    output: Output

    @classmethod
    def of(cls, interface: Interface) -> Self | None:
        if [port.kind for port in interface.inputs] != ["image"]:
            return None
        for port in interface.outputs:
            if port.label_steps or (port.task == "labels" and len(port.shape or ()) > 2):
                return cls(interface.inputs[0], port)
        return None

    def __call__(self, run: Run, picture: Array) -> tuple[Array, Array]:
        """The model's answer for RGB pixels [H, W, 3], and the labels [H, W]. `run` takes no label steps."""
        pixels, batch = picture[None], (self.image.shape or [1])[0]

        def ask(part: Array) -> Array:
            values = np.repeat(part, batch, 0) if isinstance(batch, int) else part
            return run({self.image.key: values})[self.output.key][:1]

        fixed = next((step for step in self.image.preprocess if isinstance(step, Resize)), None)
        if self.image.scale and (self.image.window or not fixed):
            pixels = _rescaling(self.image.scale, *picture.shape[:2]).apply(pixels)
        if self.image.window:
            answer = scores = self._slide(ask, pixels, self.image.window)
        else:
            answer = ask(pixels)
            scores = self._scores(answer, *((fixed.height, fixed.width) if fixed else pixels.shape[1:3]))
        return answer, self._labels(scores[0], *picture.shape[:2])

    def _scores(self, answer: Array, height: int, width: int) -> Array:
        """[1, classes, height, width]. A model that gives labels casts a vote with each."""
        if not self.output.label_steps:
            labels = answer.reshape(1, 1, *answer.shape[-2:])
            answer = labels == np.arange(labels.max() + 1).reshape(-1, 1, 1)
        resize = next((step for step in self.output.label_steps if isinstance(step, ResizeLogits)), None)
        corners = resize is not None and resize.align_corners
        return ResizeLogits(height=height, width=width, align_corners=corners).apply(answer.astype(np.float32))

    def _slide(self, ask: Callable[[Array], Array], pixels: Array, window: tuple[int, int]) -> Array:
        height, width = pixels.shape[1:3]
        strides = self.image.stride or window
        total, counts = np.zeros((1, 0, height, width), np.float32), np.zeros((height, width), np.float32)
        for top in _starts(height, window[0], strides[0]):
            for left in _starts(width, window[1], strides[1]):
                area = np.s_[top : top + window[0], left : left + window[1]]
                part = pixels[0][area]
                scores = self._scores(ask(self._padded(part, window)), *window)[0, :, : len(part), : part.shape[1]]
                if (more := len(scores) - total.shape[1]) > 0:
                    total = np.pad(total, ((0, 0), (0, more), (0, 0), (0, 0)))
                total[0, : len(scores), *area] += scores
                counts[area] += 1
        total /= np.maximum(counts, 1)
        return total

    def _padded(self, part: Array, window: tuple[int, int]) -> Array:
        """A picture that is smaller than the window is filled up with what normalises to zero, as in training."""
        if part.shape[:2] == window:
            return part[None]
        padded = np.zeros((1, *window, part.shape[2]), np.float32)
        if step := normalization(self.image):
            shape = (1, -1, 1, 1) if self.image.layout == "NCHW" else (1, 1, 1, -1)
            padded += pixels_for(np.zeros(len(step.mean)).reshape(shape), self.image)
        padded[0, : len(part), : part.shape[1]] = part
        return padded

    def _labels(self, scores: Array, height: int, width: int) -> Array:
        """A class at a time, since all of them at the size of a photo take gigabytes."""
        corners = any(isinstance(step, ResizeLogits) and step.align_corners for step in self.output.label_steps)
        best, labels = np.full((height, width), -np.inf, np.float32), np.zeros((height, width), np.int64)
        for label, plane in enumerate(scores):
            plane = interpolate(interpolate(plane, 1, width, align_corners=corners), 0, height, align_corners=corners)
            labels[plane > best] = label
            np.fmax(best, plane, out=best)
        threshold = next((step for step in self.output.label_steps if isinstance(step, Threshold)), None)
        return threshold.apply(best[None, None])[0] if threshold else labels


def _rescaling(scale: Scale, height: int, width: int) -> Resize:
    if not scale.keep_ratio:
        return Resize(height=scale.height, width=scale.width)
    short, long = sorted((scale.height, scale.width))
    factor = min(long / max(height, width), short / min(height, width))
    return Resize(height=max(1, int(height * factor + 0.5)), width=max(1, int(width * factor + 0.5)))


def _starts(length: int, window: int, stride: int) -> list[int]:
    """The last window is moved back to end at the edge."""
    last = max(length - window, 0)
    return [*range(0, last, max(stride, 1)), last]
