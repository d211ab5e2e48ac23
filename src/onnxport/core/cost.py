"""What a build takes of its chip, as the vendor's compiler reports it. None of it is measured on a board."""

from pydantic import BaseModel


class LayerCost(BaseModel):
    name: str
    operator: str
    cycles: int


class Cost(BaseModel):
    """Sizes are in bytes. For a chain of files, each figure is the sum."""

    basis: str
    """Where the figures come from, and what they leave out."""
    file_size: int
    weight_memory: int
    working_memory: int
    macs: int
    """Multiply-accumulates for one input."""
    cycles: int
    clock_mhz: int
    estimated_ms: float
    """The cycles at that clock."""
    heaviest_layers: list[LayerCost]
    cpu_operators: dict[str, int]
    """How many layers of each operator do not run on the NPU."""
