"""The geometry that convolutions and pools share. LiteRT has only two kinds of padding, SAME and VALID."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from onnxport.targets.litert.graph import Shape, Tensor, compute, constant, indices, on_grid, reshape
from onnxport.targets.litert.site import Site
from onnxport.targets.litert.views import View, channels_last

SAME, VALID = 0, 1
Pads = list[tuple[int, int]]


@dataclass(frozen=True)
class Window:
    """Each list has an entry for each spatial axis. One axis counts as two, with a height of 1."""

    sizes: list[int]
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: Pads
    """As the node states them."""
    result: list[int]

    @classmethod
    def of(cls, site: Site, kernel: Sequence[int]) -> Self:
        sizes = list(site.view().shape[2:])
        count = len(sizes)
        strides, dilations = (site.attribute(name) or [1] * count for name in ("strides", "dilations"))
        given = site.attribute("pads") or [0] * 2 * count
        mode = site.attribute("auto_pad", "NOTSET")
        pads, result = [], []
        for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            span = (kernel[axis] - 1) * dilations[axis] + 1
            before, after = (0, 0) if mode == "VALID" else (given[axis], given[count + axis])
            if mode.startswith("SAME"):
                before, after = _same(size, span, stride)[:: 1 if mode == "SAME_UPPER" else -1]
            steps = (size + before + after - span) / stride
            length = (math.ceil(steps) if site.attribute("ceil_mode") else math.floor(steps)) + 1
            if site.attribute("ceil_mode") and (length - 1) * stride >= size + before:  # It would hold only padding.
                length -= 1
            pads.append((before, after))
            result.append(length)
        one = [1] * (count == 1)
        sizes, kernel, strides, dilations, result = (
            [*one, *each] for each in (sizes, kernel, strides, dilations, result)
        )
        return cls(sizes, kernel, strides, dilations, [(0, 0)] * len(one) + pads, result)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def reach(self) -> Pads:
        """How far the windows really reach beyond each side."""
        axes = zip(self.sizes, self.spans, self.strides, self.pads, self.result, strict=True)
        return [
            (before, max((length - 1) * stride + span - size - before, 0))
            for size, span, stride, (before, _), length in axes
        ]

    @property
    def padding(self) -> int | None:
        """SAME or VALID, if LiteRT's own padding gives these windows."""
        if not any(map(any, self.reach)):
            return VALID
        lengths = [math.ceil(size / stride) for size, stride in zip(self.sizes, self.strides, strict=True)]
        return (
            SAME
            if self.result == lengths and self.reach == [*map(_same, self.sizes, self.spans, self.strides)]
            else None
        )

    def padded(self, tensor: Tensor, filling: float = 0) -> Tensor:
        """Return the input of an operator with VALID padding."""
        return pad(tensor, [(0, 0), *self.reach, (0, 0)], filling)


def _same(size: int, span: int, stride: int) -> tuple[int, int]:
    total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
    return total // 2, total - total // 2


def padded_shape(tensor: Tensor, pads: Pads) -> Shape:
    return tuple(size + sum(both) for size, both in zip(tensor.shape, pads, strict=True))


def pad(tensor: Tensor, pads: Pads, filling: float = 0) -> Tensor:
    if not any(map(any, pads)):
        return tensor
    if filling == 0:
        return compute("PAD", [tensor, indices(pads)], padded_shape(tensor, pads))
    value = on_grid(constant([filling], "float32" if tensor.grid else tensor.dtype), tensor.grid)
    return compute("PADV2", [tensor, indices(pads), value], padded_shape(tensor, pads))


def as_maps(view: View) -> Tensor:
    """Return the tensor with its channels last, and with at least two spatial axes."""
    tensor = view.arranged(channels_last(view.rank)).tensor
    return reshape(tensor, (tensor.shape[0], 1, *tensor.shape[1:])) if view.rank == 3 else tensor


def from_maps(tensor: Tensor, rank: int) -> View:
    """The reverse of `as_maps`."""
    return View(reshape(tensor, (tensor.shape[0], *tensor.shape[1 - rank :])), channels_last(rank))
