"""Kneron's chips, and what limits.toml says of each."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from onnxport.errors import OnnxportError, did_you_mean

CHIPS = ("kl520", "kl530", "kl630", "kl720", "kl730")
_NEWER = ("kl530", "kl630", "kl730")


@dataclass(frozen=True)
class Chip:
    name: str
    operators: dict[str, dict[str, Any]]
    """The operators that the NPU runs, each with its conditions."""
    megabytes: int | None
    source: str

    def __str__(self) -> str:
        return self.name.upper()


@cache
def find_chip(name: str | None) -> Chip:
    """Return the chip that --chip names, with its limits. Raises if there is no such chip."""
    if name is None:
        raise OnnxportError("--to kneron needs --chip.", f"Choose one of: {', '.join(CHIPS)}")
    if name not in CHIPS:
        raise OnnxportError(
            f"--chip {name}: Kneron has no such chip.", did_you_mean(name, CHIPS, f"It has: {', '.join(CHIPS)}")
        )
    limits = tomllib.loads(files(__package__).joinpath("limits.toml").read_text(encoding="utf-8"))
    least_to_most_specific = ("all", "newer", name) if name in _NEWER else ("all", name)
    operators = {
        operator: entries[key]
        for key in least_to_most_specific
        for operator, entries in limits["operators"].items()
        if key in entries
    }
    return Chip(name, operators, limits["memory"].get(name), limits["source"])
