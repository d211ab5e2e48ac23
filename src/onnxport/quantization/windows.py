"""Where the kernel of a convolution or a pool lies on its input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute
from onnxport.processing import Array

Index = tuple[slice, ...]
_BATCH_AND_CHANNELS = (slice(None), slice(None))


@dataclass(frozen=True)
class Windows:
    """Each field has one number for each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]
    """The padding in front."""
    input_size: Sequence[int]
    output_size: Sequence[int]

    @classmethod
    def of(cls, node: ir.Node, kernel: Sequence[int], input_shape: Sequence[int], output_shape: Sequence[int]) -> Self:
        """Read the geometry of a Conv or a pool, for tensors of these shapes."""
        rank = len(kernel)
        strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
        before = attribute(node, "pads", [0] * rank)[:rank]
        if (mode := attribute(node, "auto_pad", "")).startswith("SAME"):
            reach = _reach(kernel, strides, dilations, output_shape[2:])
            missing = [max(needed - size, 0) for needed, size in zip(reach, input_shape[2:], strict=True)]
            before = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in missing]
        return cls(kernel, strides, dilations, before, input_shape[2:], output_shape[2:])

    @property
    def padded_size(self) -> list[int]:
        reach = _reach(self.kernel, self.strides, self.dilations, self.output_size)
        return [max(*each) for each in zip(reach, np.add(self.before, self.input_size).tolist(), strict=True)]

    @property
    def inside(self) -> Index:
        """Where the input lies in a padded array."""
        spans = (slice(start, start + size) for start, size in zip(self.before, self.input_size, strict=True))
        return (*_BATCH_AND_CHANNELS, *spans)

    def padded(self, values: Array, filling: float = 0) -> Array:
        if list(values.shape[2:]) == self.padded_size:
            return values
        whole = np.full((*values.shape[:2], *self.padded_size), filling, values.dtype)
        whole[self.inside] = values
        return whole

    def taps(self) -> Iterator[Index]:
        """Yield, for each position in the kernel, the part of a padded input that it meets."""
        for tap in np.ndindex(*self.kernel):
            axes = zip(tap, self.dilations, self.strides, self.output_size, strict=True)
            spans = (slice(at * gap, at * gap + (size - 1) * step + 1, step) for at, gap, step, size in axes)
            yield (*_BATCH_AND_CHANNELS, *spans)


def _reach(kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], size: Sequence[int]) -> list[int]:
    axes = zip(kernel, strides, dilations, size, strict=True)
    return [(count - 1) * step + (length - 1) * gap + 1 for length, step, gap, count in axes]
