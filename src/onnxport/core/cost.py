"""What a build takes of its chip, as the vendor's compiler reports it. None of it is measured on a board."""

from pydantic import BaseModel

from onnxport.program.ports import optional


class LayerCost(BaseModel):
    name: str
    operator: str
    cycles: int


class Cost(BaseModel):
    """Sizes are in bytes. For a chain of files, each figure is the sum. A figure that nobody gives is left out."""

    basis: str
    """Where the figures come from, and what they leave out."""
    file_size: int
    weight_memory: int | None = optional()
    working_memory: int | None = optional()
    macs: int | None = optional()
    """Multiply-accumulates for one input."""
    cycles: int | None = optional()
    clock_mhz: int | None = optional()
    estimated_ms: float | None = optional()
    """The cycles at that clock."""
    heaviest_layers: list[LayerCost] | None = optional()
    cpu_operators: dict[str, int] | None = optional()
    """How many layers of each operator do not run on the NPU."""
