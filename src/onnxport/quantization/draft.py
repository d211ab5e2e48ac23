"""A float graph on its way to integers, with what has been measured and decided for it."""

from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.processing import Array
from onnxport.quantization.effects import Effects
from onnxport.quantization.placement import Placement
from onnxport.quantization.qdq import Parameters
from onnxport.quantization.rules import QuantizationRules
from onnxport.quantization.statistics import Statistics


@dataclass(frozen=True)
class Draft:
    model: Model
    rules: QuantizationRules
    placement: Placement
    statistics: Statistics
    parameters: Parameters
    error: float
    """Of the answers on the held-back samples: the mean of each sample's root squared error."""

    @cached_property
    def effects(self) -> dict[str, float]:
        """The squared error of the answers that each tensor's rounding is estimated to cause, in graph order."""
        return {str(value.name): self._effect(value) for value in self.placement.scaled}

    def gain_from_scaling(self, name: str, factors: Array) -> float:
        """Estimate how far a tensor's effect falls if its channels are multiplied by `factors`, within its range."""
        sensitivity = self.statistics.tensors[name].sensitivity
        return self.effects[name] * float((sensitivity * (1 - factors**-2)).sum() / (sensitivity.sum() or 1))

    def _effect(self, value: ir.Value) -> float:
        name = str(value.name)
        return Effects(value, self.statistics.tensors[name], self.rules).of_range(self.parameters.ranges[name])
