"""What a processing step is: calls of plain NumPy functions on named values.

Verification makes those calls, and a generated Python program is their source, so a step is written only once. Such a
function may use NumPy, its arguments, other such functions and what it imports itself, and nothing else.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from onnxport.processing.keys import Key

Array = NDArray[Any]
Tensors = dict[Key, Array]
Values = dict[Key, Any]


def optional(default: Any = None) -> Any:
    """A field that stays out of the JSON while it has its default."""
    return Field(default=default, exclude_if=lambda value: value == default)


@dataclass(frozen=True)
class Call:
    """One call of a function on named values. Its results get the names in `gives`."""

    function: Callable[..., Any]
    takes: tuple[Key, ...]
    """The names of the values that are its positional arguments."""
    gives: tuple[Key, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Its keyword arguments: numbers, text, and lists of them."""
    shared: bool = False
    """Several steps need its results, and only the first one computes them."""

    def is_needed(self, known: Collection[Key]) -> bool:
        """Whether the call must be made, when the values named in `known` exist already."""
        return not (self.shared and all(name in known for name in self.gives))


def run_calls(calls: Iterable[Call], values: Mapping[Key, Any]) -> Values:
    """The given values, and all that the calls make of them."""
    known = dict(values)
    for call in calls:
        if call.is_needed(known):
            result = call.function(*(known[name] for name in call.takes), **call.settings)
            known.update(zip(call.gives, result if len(call.gives) > 1 else [result], strict=True))
    return known


class Step(BaseModel):
    """Something that the caller does outside the model."""

    model_config = ConfigDict(frozen=True)

    function: ClassVar[Callable[..., Array]]
    """For a step from one array to another. The step's fields are its keyword arguments."""
    keeps_pixels: ClassVar[bool] = False
    """Whether it turns uint8 pixels, [N, H, W, C], into others."""
    decides: ClassVar[bool] = False
    """Whether it turns an output's scores into the answer. The scores are then compared too, as they show more."""

    def calls(self, source: Key, result: Key) -> list[Call]:
        """Return the calls that lead from the value named `source` to the one named `result`.

        They may take and give other values too.
        """
        return [Call(type(self).function, (source,), (result,), self.settings())]

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self if name != "op"}

    def describe(self) -> str:
        """The step as an instruction, starting with a lower-case verb."""
        raise NotImplementedError

    def apply(self, value: Array) -> Array:
        return apply_steps([self], value)


class LabelStep(Step):
    """A step from a network's scores towards labels. The source's own output is the value before the first."""


class AnswerStep(Step):
    """A step from all of a model's outputs towards its answer. It names the values that it takes and gives itself."""

    def answer_calls(self) -> list[Call]:
        raise NotImplementedError


def calls_of(steps: Iterable[Step], source: Key, result: Key) -> list[Call]:
    """Return the calls of a chain of steps. The first step takes `source`, and each later one takes `result`."""
    return [call for index, step in enumerate(steps) for call in step.calls(result if index else source, result)]


def apply_steps(steps: Iterable[Step], value: Array, others: Mapping[Key, Any] | None = None) -> Array:
    """Apply the steps to one array. `others` holds the further values that they take."""
    result: Array = run_calls(calls_of(steps, "", ""), {**(others or {}), "": value})[""]
    return result
