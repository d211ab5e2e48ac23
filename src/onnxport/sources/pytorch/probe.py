"""The module and its graph side by side, at sizes other than the example's."""

import math
from typing import Literal

import numpy as np

from onnxport.core.arrays import distance, finite, rms
from onnxport.core.running import Run
from onnxport.errors import RunError
from onnxport.processing import Array, Tensors
from onnxport.sources.pytorch.guards import Shapes

Outcome = Literal["agrees", "differs", "unknown"]
"""It is unknown where the module does not run, or where its own answer changes with rounding."""
_LIMIT, _HALF_LIMIT, _SHARE_OF_TIES = 1e-4, 1e-2, 1e-3


def values_at(shapes: Shapes, examples: Tensors) -> Tensors:
    """Integers repeat the example's, since they may be indices that must stay valid."""
    random = np.random.default_rng(0)
    return {
        name: np.asarray(random.random(shapes[str(name)])).astype(example.dtype)
        if example.dtype.kind == "f"
        else np.resize(example, shapes[str(name)])
        for name, example in examples.items()
    }


class Probe:
    def __init__(self, module: Run, graph: Run, examples: Tensors, tolerance: float | None) -> None:
        self._module, self._graph, self._examples, self._tolerance = module, graph, examples, tolerance
        self.tried: list[tuple[Shapes, Outcome]] = []

    def __call__(self, shapes: Shapes) -> Outcome:
        outcome = next((outcome for known, outcome in self.tried if known == shapes), None)
        if outcome is None:
            self.tried.append((shapes, outcome := self._compare(shapes)))
        return outcome

    def _compare(self, shapes: Shapes) -> Outcome:
        if any(size < 1 for shape in shapes.values() for size in shape):
            return "unknown"
        values = values_at(shapes, self._examples)
        try:
            expected = self._module(values)
        except RunError:
            return "unknown"
        try:
            error = self._excess(expected, self._graph(values))
        except RunError:
            return "differs"
        if error <= 1:
            return "agrees"
        # A norm over two or three values, as at the smallest sizes, can blow rounding up.
        nudged = {name: _nudged(value) if value.dtype.kind == "f" else value for name, value in values.items()}
        try:
            return (
                "differs"
                if error == math.inf or error > 30 * self._excess(expected, self._module(nudged))
                else "unknown"
            )
        except RunError:
            return "unknown"

    def _excess(self, expected: Tensors, actual: Tensors) -> float:
        """The largest error of any output, as a multiple of its limit."""
        return max(self._output_excess(value, actual[name]) for name, value in expected.items())

    def _output_excess(self, expected: Array, actual: Array) -> float:
        if expected.shape != actual.shape:
            return math.inf
        if expected.dtype.kind != "f":
            return np.count_nonzero(expected != actual) / max(expected.size, 1) / _SHARE_OF_TIES
        if (np.isfinite(expected) != np.isfinite(actual)).any():
            return math.inf
        limit = self._tolerance or (_LIMIT if expected.itemsize >= 4 else _HALF_LIMIT)
        return rms(distance(expected, actual)) / (rms(finite(expected)) or 1) / limit


def _nudged(value: Array) -> Array:
    directions = np.random.default_rng(1).integers(-1, 2, value.shape) * 2
    return np.asarray(np.nextafter(value, directions.astype(value.dtype)))
