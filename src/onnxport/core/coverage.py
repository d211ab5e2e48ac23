"""How much of the source the compared inputs reached."""

from pydantic import BaseModel

from onnxport.program.ports import optional


class Share(BaseModel):
    reached: int
    total: int


class Coverage(BaseModel):
    """A figure is None where the model has no such part, or where it was not measured."""

    branches: Share | None = optional()
    table_rows: Share | None = optional()
    activations: Share | None = optional()
    """The bounds of clips and activations that were met on both sides."""
    steered_samples: int = optional(0)
    unchanged: list[str] = optional([])
    """The branches and tables that were not reached in full, and are the same in both models."""
    unproven: list[str] = optional([])
    """What was not reached, and is not the same in both models."""
