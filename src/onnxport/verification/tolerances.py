"""What an output is held to: the limits of its number format, or a budget for its task's measure."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from onnxport.core.manifest import Limits, Manifest
from onnxport.core.options import Options, Precision
from onnxport.tasks import task_with_measure

_RELATIVE_L2: dict[Precision, float] = {"fp32": 1e-4, "fp16": 1e-2}
_LOST_CHANNEL = 0.5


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

    @classmethod
    def of(cls, precision: Precision, options: Options) -> Self:
        by_accuracy = options.max_drop is not None and options.min_agreement is None
        return cls(precision, options.tolerance, options.budget_for(precision), options.measure, by_accuracy)

    @property
    def limits(self) -> Limits:
        if self.budget is not None:
            # Three times the error of two embeddings whose cosine is just the budget.
            limit = self.tolerance or round(min(max(0.25, 3 * math.sqrt(2 * (1 - self.budget))), 0.9), 2)
            return Limits(relative_l2=limit, worst_element=2.0, worst_channel=max(limit, _LOST_CHANNEL))
        limit = self.tolerance or _RELATIVE_L2[self.precision]
        local = min(float(f"{10 * limit:.6g}"), max(limit, _LOST_CHANNEL))
        return Limits(relative_l2=limit, worst_element=local, worst_channel=local)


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
