from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

Array = NDArray[Any]


class Step(BaseModel):
    """Something the caller does outside the model. Verification runs the very same code."""

    model_config = ConfigDict(frozen=True)

    def apply(self, value: Array) -> Array:
        raise NotImplementedError

    def describe(self) -> str:
        """The step as an instruction, starting with a lower-case verb."""
        raise NotImplementedError


class LabelStep(Step):
    """A step from a network's scores towards labels. The source's own output is the value before the first."""

    def for_input(self, height: int, width: int) -> "LabelStep":
        """The step for an input of this size, where it depends on that."""
        return self
