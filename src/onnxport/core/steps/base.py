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
