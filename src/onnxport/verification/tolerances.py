"""What an output is held to: the limits of its number format, or a budget for its task's measure."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from onnxport.core.manifest import Limits, Manifest
from onnxport.core.options import Options, Precision
from onnxport.core.running import HalfFormat, Reference
from onnxport.tasks import task_with_measure

_RELATIVE_L2: dict[Precision, float] = {"fp32": 1e-4, "fp16": 1e-2}
_IN_BF16 = 8e-2
"""It has three bits fewer than fp16."""
_LOST_CHANNEL = 0.5
_BEYOND_THE_WEIGHTS = 3
"""A build rounds the tensors between the layers too, and rounds fused weights in its own way."""
_WIDEST = 5
"""A model that is more sensitive than this many times the limit does not suit fp16."""


@dataclass(frozen=True)
class Tolerances:
    precision: Precision = "fp32"
    tolerance: float | None = None
    budget: float | None = None
    """The least mean agreement. With one, the limits only catch what a task's measure cannot see."""
    measure: str | Callable[..., Any] | None = None
    """The user's choice, for every output of numbers."""
    by_accuracy: bool = False
    """Whether accuracy against labels judges the task's answer, in place of the budget."""
    arithmetic: HalfFormat | None = None
    """The format that the source computes the output in, where that is not fp32."""

    @classmethod
    def of(cls, precision: Precision, options: Options) -> Self:
        by_accuracy = options.max_drop is not None and options.min_agreement is None
        return cls(precision, options.tolerance, options.budget_for(precision), options.measure, by_accuracy)

    @classmethod
    def for_reference(cls, precision: Precision, options: Options, reference: Reference) -> Self:
        """In 16 bits, rounding picks other queries in a detector like RT-DETR. Only its boxes can be compared then."""
        own = cls.of(precision, options)
        is_half = precision == "fp16" or bool(reference.half_outputs)
        if reference.mixes_rows and is_half and own.budget is None and own.tolerance is None:
            return replace(own, budget=options.budget)
        return own

    def computed_in(self, arithmetic: HalfFormat | None) -> Self:
        """No build can be closer to the source than the source's own rounding."""
        if arithmetic is None:
            return self
        return replace(self, precision="fp16" if self.precision == "fp32" else self.precision, arithmetic=arithmetic)

    @property
    def limits(self) -> Limits:
        if self.budget is not None:
            # Three times the error of two embeddings whose cosine is just the budget.
            limit = self.tolerance or round(min(max(0.25, 3 * math.sqrt(2 * (1 - self.budget))), 0.9), 2)
            return Limits(relative_l2=limit, worst_element=2.0, worst_channel=max(limit, _LOST_CHANNEL))
        limit = self.tolerance or (_IN_BF16 if self.arithmetic == "bf16" else _RELATIVE_L2[self.precision])
        local = min(float(f"{10 * limit:.6g}"), max(limit, _LOST_CHANNEL))
        return Limits(relative_l2=limit, worst_element=local, worst_channel=local)


def widened(limits: Limits, by_weights: float) -> Limits:
    """The limits of fp16 for a sample whose answer moves by `by_weights` when the source's weights are rounded."""
    limit = min(_BEYOND_THE_WEIGHTS * by_weights, _WIDEST * limits.relative_l2)
    return Tolerances(tolerance=float(f"{limit:.2g}")).limits if limit > limits.relative_l2 else limits


def tolerance_of(manifest: Manifest) -> float | None:
    """The one that an export was given, or the limit that it measured for a model that is sensitive to fp16."""
    by_budget = manifest.options.keys() & {"min_agreement", "max_drop"} or manifest.options.get("precision") == "auto"
    limits = [check.limits.relative_l2 for check in manifest.checks if check.precision == "fp16" and not by_budget]
    measured = max((limit for limit in limits if _RELATIVE_L2["fp16"] < limit < _IN_BF16), default=None)
    return manifest.options.get("tolerance") or measured


def with_budget_of(manifest: Manifest | None, options: Options) -> Options:
    """A bundle is judged again by the budget that it was made under, unless the options name another."""
    if manifest is None or manifest.budget is None:
        return options
    by_agreement = any(output.min_agreement for check in manifest.checks for output in check.outputs)
    if not by_agreement and manifest.budget.max_drop is None:
        return options
    measure = manifest.options.get("measure")
    recorded = {
        "min_agreement": manifest.budget.min_agreement,
        "measure": measure if task_with_measure(measure) else None,  # A Python function is known by its name only.
    }
    return Options.parse(recorded | {name: getattr(options, name) for name in options.given()})
