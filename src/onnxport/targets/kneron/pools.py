"""The forms of pooling that the NPUs take."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxport.passes.constants import attribute


def times(sizes: list[int]) -> str:
    return "x".join(map(str, sizes))


@dataclass(frozen=True)
class Pool:
    kernel: list[int]
    strides: list[int]
    rounds_up: bool = False
    counts_padding: bool = False
    dilated: bool = False

    @classmethod
    def of(cls, node: ir.Node) -> "Pool":
        kernel = attribute(node, "kernel_shape")
        return cls(
            kernel,
            attribute(node, "strides", [1] * len(kernel)),
            rounds_up=bool(attribute(node, "ceil_mode", 0)),
            counts_padding=bool(attribute(node, "count_include_pad", 0)),
            dilated=max(attribute(node, "dilations", [1])) > 1,
        )

    def is_small(self, shapes: str) -> bool:
        if len(self.kernel) != 2 or self.dilated or max(*self.kernel, *self.strides) > 3:
            return False
        (rows, columns), (down, across) = self.kernel, self.strides
        if shapes == "square":
            return rows == columns and down == across <= rows
        return (rows, down) == (columns, across) or columns == across == 1 or (rows == down == 1 and columns == across)

    @property
    def only_skips(self) -> bool:
        return not self.rounds_up and set(self.kernel) == {1} and min(self.strides) > 1

    def fits_as_average(self, shapes: str) -> bool:
        wide = len(set(self.strides)) == 1 and self.strides[0] > 3 and not (self.rounds_up or self.counts_padding)
        return wide or self.only_skips or self.is_small(shapes)

    def fits_as_max(self, shapes: str) -> bool:
        return (min(self.kernel) > 3 and not self.rounds_up) or self.only_skips or self.is_small(shapes)

    def problem(self) -> str:
        flags = [name for name, on in (("ceil_mode", self.rounds_up), ("count_include_pad", self.counts_padding)) if on]
        with_flags = f", and {' and '.join(flags)}" if flags else ""
        return f"with a {times(self.kernel)} kernel and a {times(self.strides)} stride{with_flags}"
