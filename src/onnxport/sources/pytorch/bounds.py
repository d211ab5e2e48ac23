"""The sizes at which a graph is right. Each guard is tried on both sides, since most of them change no answer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np

from onnxport.core.arrays import distance, finite, rms
from onnxport.core.running import Run
from onnxport.errors import RunError
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Bound
from onnxport.sources.pytorch.guards import Axes, DynamicDimensions, Formula, Shapes, Sizes

Outcome = Literal["agrees", "differs", "unknown"]
"""It is unknown where the module does not run, or where its own answer changes with rounding."""
_LIMIT = 1e-4
_HALF_LIMIT = 1e-2
_SHARE_OF_TIES = 1e-3
_NEAR = 128
"""How many sizes in a row are searched for a guard that comes and goes."""
_MAX_SIZE = 1 << 24
"""The size at which the search ends."""
_MAX_AXIS_LENGTH = 4200
_MAX_VALUES = 1 << 24
"""These two limit an input that is tried, unless the example is nearly as large. Attention needs a length's square."""


def values_at(shapes: Shapes, examples: Tensors) -> Tensors:
    """Return random inputs of these shapes.

    Integers repeat the example's, since they may be indices that must stay valid.
    """
    random = np.random.default_rng(0)
    return {
        name: np.asarray(random.random(shapes[str(name)])).astype(example.dtype)
        if example.dtype.kind == "f"
        else np.resize(example, shapes[str(name)])
        for name, example in examples.items()
    }


class Probe:
    """Runs the module and its graph side by side at the shapes that it is called with, and remembers the outcomes."""

    def __init__(self, module: Run, graph: Run, examples: Tensors, tolerance: float | None) -> None:
        self._module, self._graph, self._examples, self._tolerance = module, graph, examples, tolerance
        self.tried: list[tuple[Shapes, Outcome]] = []

    def __call__(self, shapes: Shapes) -> Outcome:
        outcome = next((outcome for known, outcome in self.tried if known == shapes), None)
        if outcome is None:
            outcome = self._compare(shapes)
            self.tried.append((shapes, outcome))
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
        if error == math.inf:
            return "differs"
        # A norm over two or three values, as at the smallest sizes, can blow rounding up.
        nudged = {name: _nudged(value) if value.dtype.kind == "f" else value for name, value in values.items()}
        try:
            rounding = self._excess(expected, self._module(nudged))
        except RunError:
            return "unknown"
        return "differs" if error > 30 * rounding else "unknown"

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


@dataclass(frozen=True)
class Mismatch:
    """Input shapes at which the graph is wrong, and that no bound can leave out."""

    shapes: Shapes
    guard: str | None = None
    """None where all guards hold, so that the exporter froze a size without knowing it."""


@dataclass(frozen=True)
class _Line:
    """Some of the dynamic dimensions, growing or shrinking in proportion. A point on it is the largest of them."""

    example: Sizes
    names: tuple[str, ...]
    direction: int

    @property
    def start(self) -> int:
        return max(self.example[name] for name in self.names)

    def at(self, point: int) -> Sizes:
        """Return the size of every dimension at a point of the line."""
        return {**self.example, **{name: max(1, self.example[name] * point // self.start) for name in self.names}}

    def onward(self, point: int) -> range:
        """Return the points from `point` on that are searched one by one."""
        return range(point, max(0, point + self.direction * _NEAR), self.direction)

    def first_break(self, guard: Formula) -> int | None:
        """Return the point nearest to the example at which the guard fails, or None if none is found."""
        marks = {*self.onward(self.start), *range(1, _NEAR), *(1 << power for power in range(_MAX_SIZE.bit_length()))}
        marks |= {number + step for number in guard.numbers for step in (-1, 0, 1) if 1 < number < _MAX_SIZE}
        held = self.start
        for point in sorted((each for each in marks if (each - held) * self.direction > 0), reverse=self.direction < 0):
            if guard(self.at(point)):
                held = point
                continue
            while abs(point - held) > 1:
                middle = (point + held) // 2
                held, point = (middle, point) if guard(self.at(middle)) else (held, middle)
            return point
        return None


def _other_values(sizes: DynamicDimensions, probe: Probe) -> Iterator[tuple[Shapes, Outcome]]:
    """Try each dimension at one other size that the guards and the module allow. Yields the shapes and the outcome."""
    for name, size in sizes.example.items():
        others = (size + 7, size + 32, 2 * size, size + 1, size - 1) if name != "batch" else (size + 1,)
        changed = [sizes.example | {name: other} for other in others]
        allowed = [sizes.shapes(each) for each in changed if not sizes.broken(each)]
        yield next(((each, probe(each)) for each in allowed if probe(each) != "unknown"), ({}, "unknown"))


def frozen_size(sizes: DynamicDimensions, probe: Probe) -> Mismatch | None:
    """Return shapes at which the graph is wrong although all guards hold, if there are any."""
    return next((Mismatch(shapes) for shapes, outcome in _other_values(sizes, probe) if outcome == "differs"), None)


def all_stay_dynamic(sizes: DynamicDimensions, probe: Probe) -> bool:
    """Whether the graph agrees with the module at another size of each dimension."""
    return all(outcome == "agrees" for _, outcome in _other_values(sizes, probe))


class BoundSearch:
    """Narrows each dynamic dimension to the range around the example in which the graph agrees with the module."""

    def __init__(self, sizes: DynamicDimensions, axes: Axes, probe: Probe) -> None:
        self._sizes, self._axes, self._probe = sizes, axes, probe
        self._low, self._high = dict.fromkeys(sizes.example, 1), dict.fromkeys(sizes.example, _MAX_SIZE)
        self._mismatches: list[Mismatch] = []
        self.needed: list[Formula] = []
        """The guards that the bounds come from."""

    def run(self, *, has_guards: bool) -> Mismatch | None:
        """Search for the bounds. Returns a mismatch that no bound can leave out, if there is one.

        `has_guards` is false for a trace, which records none.
        """
        single_lines = [line for name in self._low for line in self._lines((name,))]
        crossed = [] if has_guards else list(single_lines)
        for line, point, guard in self._breaks():
            if self._admits(line.at(point)) and self._cross(line, point, guard):
                crossed.append(line)
        # torch never saw the code beyond a guard, so there may be branches that it has no guard for.
        for line in {(each.names, each.direction): each for each in crossed if len(each.names) == 1}.values():
            self._explore(line)
        for line in single_lines:
            self._try_edge(line)
        return self._unbounded()

    def bounds(self, input_name: str) -> dict[int, Bound]:
        """Return the bound of each axis of the input that has one."""
        found = {}
        for axis, size in enumerate(self._sizes.formulas[input_name]):
            low = size(self._low) if any(self._low[name] > 1 for name in size.names) else None
            high = size(self._high) if size.names and all(self._high[name] < _MAX_SIZE for name in size.names) else None
            if low or high:
                found[axis] = Bound(min=low, max=high)
        return found

    def _lines(self, names: Sequence[str]) -> list[_Line]:
        return [_Line(self._sizes.example, tuple(names), direction) for direction in (1, -1)]

    def _breaks(self) -> list[tuple[_Line, int, Formula]]:
        """Where each guard first fails, nearest first. A limit on a product of sizes is met by all of them together."""
        found = []
        for guard in self._sizes.guards:
            for names in dict.fromkeys([guard.names, *((name,) for name in guard.names)]):
                found += [(line, point, guard) for line in self._lines(names) if (point := line.first_break(guard))]
        return sorted(found, key=lambda each: (-len(each[0].names), abs(each[1] - each[0].start)))

    def _cross(self, line: _Line, point: int, guard: Formula) -> bool:
        """Whether the module runs and the graph is still right beyond the guard. Other guards hold if they can."""
        beyond = [sizes for sizes in map(line.at, line.onward(point)) if not guard(sizes) and self._admits(sizes)]
        fewest = min(map(self._sizes.broken, beyond))
        beyond = [sizes for sizes in beyond if self._sizes.broken(sizes) == fewest]
        # Two paths can agree by chance at one size: a stride of 2 hides one more column of padding.
        farther = beyond[2 : 3 + line.start // 5]
        nearest, *others = map(self._sizes.shapes, beyond[:2] + farther[-1:])
        tried = [nearest, *filter(self._affordable, others)]
        for shapes in tried:
            if not self._affordable(shapes) or self._probe(shapes) == "differs":  # What is not tried is not promised.
                self._narrow(line, point - line.direction)
                self.needed.append(guard)
                self._mismatches.append(Mismatch(shapes, guard.text))
                return False
        return any(self._probe(shapes) == "agrees" for shapes in tried)

    def _explore(self, line: _Line) -> None:
        """Doubles or halves one size, and bisects at the first difference."""
        right = line.start
        max_factor = 4 if line.names == ("batch",) else max(8, 2048 // line.start)
        for factor in (1 << power for power in range(1, max_factor.bit_length())):
            point = line.start * factor if line.direction > 0 else line.start // factor
            shapes = self._sizes.shapes(line.at(point))
            if point < 1 or not self._admits(line.at(point)) or not self._affordable(shapes):
                return
            if (outcome := self._probe(shapes)) == "differs":
                while abs(point - right) > 1:
                    middle = (point + right) // 2
                    agrees = self._probe(self._sizes.shapes(line.at(middle))) == "agrees"
                    right, point = (middle, point) if agrees else (right, middle)
                self._narrow(line, right)
                return
            right = point if outcome == "agrees" else right

    def _try_edge(self, line: _Line) -> None:
        """Probe the near side of a bound, at the last size that all guards allow."""
        edge = (self._high if line.direction > 0 else self._low)[line.names[0]]
        if edge in (1, _MAX_SIZE):
            return
        inward = (line.at(edge - line.direction * step) for step in range(_NEAR))
        sizes = next((each for each in inward if self._admits(each) and not self._sizes.broken(each)), None)
        if sizes and self._affordable(shapes := self._sizes.shapes(sizes)):
            self._probe(shapes)

    def _unbounded(self) -> Mismatch | None:
        """Find a mismatch from a guard that leaves a size no room, or that the bounds do not keep, such as for even
        sizes.
        """
        for guard, mismatch in zip(self.needed, self._mismatches, strict=True):
            ends = [(self._low[name], self._high[name]) for name in guard.names]
            corners = (dict(zip(guard.names, corner, strict=True)) for corner in product(*ends))
            is_kept = all(low < high for low, high in ends) and all(map(guard, corners))
            if not is_kept and self._affordable(mismatch.shapes):
                return mismatch
        return next((each for each in self._untied() if self._probe(each.shapes) == "differs"), None)

    def _untied(self) -> Iterator[Mismatch]:
        """Yield shapes with one axis changed that torch took to equal another, or to follow from another."""
        example = self._sizes.shapes(self._sizes.example)
        for name, axes in self._axes.items():
            for axis, word in axes.items():
                if (text := self._sizes.formulas[name][axis].text) != word:
                    shape = tuple(size + 32 if index == axis else size for index, size in enumerate(example[name]))
                    yield Mismatch(example | {name: shape}, f"{word} == {text}")

    def _narrow(self, line: _Line, point: int) -> None:
        limits, tighter = (self._high, min) if line.direction > 0 else (self._low, max)
        for name in line.names:
            limits[name] = tighter(limits[name], line.at(point)[name])

    def _admits(self, sizes: Sizes) -> bool:
        return all(self._low[name] <= size <= self._high[name] for name, size in sizes.items())

    def _affordable(self, shapes: Shapes) -> bool:
        example = self._sizes.shapes(self._sizes.example)
        return all(
            math.prod(shape) <= max(_MAX_VALUES, 4 * math.prod(example[name]))
            and all(size <= max(_MAX_AXIS_LENGTH, 8 * usual) for size, usual in zip(shape, example[name], strict=True))
            for name, shape in shapes.items()
        )
