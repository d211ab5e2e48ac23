"""The number formats in which a model can be built."""

from collections.abc import Iterable
from enum import StrEnum


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"
    W8A16 = "w8a16"
    """Weights in 8-bit integers, and activations in 16-bit ones."""
    W8A8 = "w8a8"

    @property
    def is_quantized(self) -> bool:
        return self not in (Precision.FP32, Precision.FP16)

    @staticmethod
    def coarsest(formats: "Iterable[Precision]") -> "Precision":
        """Return an integer format if there is one, and otherwise the narrowest float."""
        return min(formats, key=lambda each: (not each.is_quantized, each is Precision.FP32))
