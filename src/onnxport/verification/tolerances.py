"""The limits on the error of a tensor, for each number format."""

import math
from dataclasses import dataclass, replace
from typing import Self

from onnxport.core.manifest import Limits, Manifest
from onnxport.core.running import HalfFormat
from onnxport.options.general import AUTO
from onnxport.precision import Precision

_RELATIVE_L2 = {Precision.FP32: 1e-4, Precision.FP16: 1e-2}
_IN_BF16 = 8e-2
"""It has three bits fewer than fp16."""
_LOST_CHANNEL = 0.5
_BEYOND_THE_WEIGHTS = 3
"""A build rounds the tensors between the layers too, and rounds fused weights in its own way."""
_WIDEST = 5
"""A model that is more sensitive than this many times the limit does not suit fp16."""


@dataclass(frozen=True)
class Tolerances:
    precision: Precision = Precision.FP32
    tolerance: float | None = None
    """The user's own limit for the relative L2 error."""
    threshold: float | None = None
    """The least mean agreement of the check. With one, the limits only catch what a task's measure cannot see."""
    source_format: HalfFormat | None = None
    """The format that the source computes the output in, where that is not fp32."""

    def computed_in(self, source_format: HalfFormat | None) -> Self:
        """For an output that the source computes in 16 bits. No build can be closer to it than its own rounding."""
        if source_format is None:
            return self
        precision = Precision.FP16 if self.precision is Precision.FP32 else self.precision
        return replace(self, precision=precision, source_format=source_format)

    @property
    def has_threshold(self) -> bool:
        return self.threshold is not None

    @property
    def limits(self) -> Limits:
        if self.threshold is not None:
            # Three times the error of two embeddings whose cosine is just the threshold.
            limit = self.tolerance or round(min(max(0.25, 3 * math.sqrt(2 * (1 - self.threshold))), 0.9), 2)
            return Limits(relative_l2=limit, worst_element=2.0, worst_channel=max(limit, _LOST_CHANNEL))
        limit = self.tolerance or (_IN_BF16 if self.source_format == "bf16" else _RELATIVE_L2[self.precision])
        local = min(float(f"{10 * limit:.6g}"), max(limit, _LOST_CHANNEL))
        return Limits(relative_l2=limit, worst_element=local, worst_channel=local)


def widened(limits: Limits, by_weights: float) -> Limits:
    """The limits of fp16 for a sample whose answer moves by `by_weights` when the source's weights are rounded."""
    limit = min(_BEYOND_THE_WEIGHTS * by_weights, _WIDEST * limits.relative_l2)
    return Tolerances(tolerance=float(f"{limit:.2g}")).limits if limit > limits.relative_l2 else limits


def tolerance_of(manifest: Manifest) -> float | None:
    """The tolerance that an export was given, or the limit that it measured for a model that is sensitive to fp16."""
    options = manifest.options
    if options.get("tolerance") or options.keys() & {"min_agreement", "max_drop"} or options.get("precision") == AUTO:
        return options.get("tolerance")
    limits = [check.limits.relative_l2 for check in manifest.checks if check.precision is Precision.FP16]
    return max((limit for limit in limits if _RELATIVE_L2[Precision.FP16] < limit < _IN_BF16), default=None)
