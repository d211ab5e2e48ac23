"""The number formats that a target can build, from the smallest to the safest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from onnxport.core.options import Precision
from onnxport.core.running import Sample

if TYPE_CHECKING:
    from onnxport.core.route import Built


@dataclass(frozen=True)
class Recipe:
    name: str
    precision: Precision
    build: Callable[[Path], Built | None]
    """Writes into the folder. None means that it would add nothing to the recipes around it."""
    mixed: bool = False
    """Not wholly in its precision, so only `auto` tries it."""


@dataclass(frozen=True)
class Ladder:
    recipes: Sequence[Recipe]
    baseline: Callable[[Path], Built] | None = None
    """Builds what the recipes are judged against, where that is not the source. It is held to the source first."""
    more_samples: Callable[[Sequence[Sample]], list[Sample]] = lambda samples: []
    """Harder cases for the comparison with the baseline, made from a probe's samples."""
