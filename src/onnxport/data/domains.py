"""The values that an input may take where its type does not say, and drawing them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxport.processing import Array
from onnxport.program.ports import Input

Shape = tuple[int, ...]
Random = np.random.Generator


@dataclass(frozen=True)
class Indices:
    """Rows of a table: `count` numbers from `first`."""

    count: int
    first: int = 0

    def draw(self, shape: Shape, number: int) -> Array:
        """Return the indices for the generated sample with this `number`.

        It goes on where the one before it stopped, so that no row comes twice before all came.
        """
        size = math.prod(shape)
        steps = np.arange(number * size, (number + 1) * size, dtype=np.int64)
        rounds, places = np.divmod(steps, self.count)
        # A stride near the golden ratio spreads any few draws over the whole table. Each round starts a row further.
        stride = next(n for n in range(int(self.count * 0.618), self.count + 1) if math.gcd(n, self.count) == 1)
        return np.asarray(self.first + (places * stride + rounds - 1) % self.count).reshape(shape)


@dataclass(frozen=True)
class Choices:
    """A setting, such as a sample rate: the values on each side of the comparisons that the graph makes with it."""

    values: tuple[float, ...]


@dataclass(frozen=True)
class Mask:
    """Ones and then zeros along the last axis. No row hides everything."""

    ones_are_kept: bool = False
    """Known only for some names. Otherwise a row of ones may be the one that hides everything."""

    def draw(self, shape: Shape, number: int, random: Random) -> Array:
        """Return the mask for the generated sample with this `number`."""
        width = shape[-1] if shape else 1
        if self.ones_are_kept and (width < 2 or number % 4 == 1):
            return np.ones(shape)
        if width < 2:
            return np.asarray(random.integers(0, 2, shape))
        return np.asarray(np.arange(width) < random.integers(1, width, (*shape[:-1], 1)))


@dataclass(frozen=True)
class Signal:
    """Measurements in whole numbers, such as audio."""

    low: int
    high: int

    def scaled(self, values: Array) -> Array:
        """Map values of a size near 1 to whole numbers from `low` to `high`."""
        quarter = (self.high - self.low) / 4
        return np.asarray(np.clip(np.rint(self.low + quarter * (2 + values)), self.low, self.high))


@dataclass(frozen=True)
class Length:
    """How much of another input is not padding."""

    max_length: int | None = None
    """None where that input's dimension is dynamic."""


Domain = Indices | Choices | Mask | Signal | Length
Domains = Mapping[str, Domain]
"""By the name of the input."""


def domain_from_port(port: Input) -> Domain | None:
    """Infer an input's domain from its name and its type alone."""
    name, rank = port.name.lower(), len(port.shape or [])
    is_integer = str(port.dtype).startswith(("int", "uint", "bool"))
    if "mask" in name and (rank == 2 or "attention_mask" in name or (is_integer and rank and port.dtype != "uint8")):
        return Mask(ones_are_kept="attention_mask" in name)
    if port.dtype == "bool" and rank > 1:
        return Mask()
    if port.dtype in ("int32", "int64") and rank < 2 and re.search(r"(?<![a-z])len(s|gths?)?(?![a-z])", name):
        return Length()
    if port.dtype in ("int16", "uint16"):
        return Signal(np.iinfo(port.dtype).min, np.iinfo(port.dtype).max)
    return None
