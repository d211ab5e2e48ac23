"""Searching for inputs that reach a site, starting from the samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import TypeGuard

import numpy as np

from onnxport.core.model import Model
from onnxport.core.running import Sample
from onnxport.data.domains import Choices, Indices, Mask, Signal, domain_from_port
from onnxport.data.generated import generate_picture, nudge
from onnxport.passes.domains import input_domains
from onnxport.processing import Array, Tensors
from onnxport.program.images import fitting, image_axes, image_layout
from onnxport.program.ports import Input
from onnxport.verification.coverage.probes import Probe, Reach
from onnxport.verification.coverage.sites import Bound, Branch, Table

_STARTS = 8
_MAX_SAMPLES_FOR_A_TABLE = 64
_STEPS, _PATIENCE = 800, 150
_PICTURE_RANGES = ((0, 1), (-2, 2), (0, 255), (-1, 1))
_PATCHES = (2, 3, 5, 8, 16, 40)
_STEPS_APART = 200
_MARGIN = 0.25
"""A value that barely passes a bound hardly moves the output."""


class Steering:
    """Searches for inputs that reach a site. Each search is seeded, and gives samples that the probe confirmed."""

    def __init__(self, model: Model, samples: Sequence[Sample]) -> None:
        self._ports = model.interface().inputs
        self._domains = input_domains(model)
        if any(port.kind == "text" for port in self._ports):  # The samples hold the text, and not its tokens.
            self._domains = {}
        self._starts = sorted(samples, key=lambda sample: sample.extreme)[:_STARTS]
        self._has_real_samples = not all(sample.generated for sample in samples)
        """Real samples say which range the model meets, and the climbs stay inside it."""
        self._random = np.random.default_rng(0)
        self._continuous_ports = [port for port in self._ports if self._is_continuous(port)]

    def to_branches(self, branches: Sequence[Branch], probe: Probe) -> Iterator[Sample]:
        """Yield samples that run these branches."""
        waiting = list(branches)
        for trial in self._trials():
            reach = Reach()
            reach.add(probe(trial.values))
            if taken := [branch for branch in waiting if reach.covers(branch)]:
                yield replace(trial, name=f"steered: to {taken[0]}")
                waiting = [branch for branch in waiting if branch not in taken]
            if not waiting:
                return

    def to_rows(self, table: Table, wanted: Array, probe: Probe) -> Iterator[Sample]:
        """Yield samples that read rows of the table. `wanted` says for each row whether to read it."""
        wanted = wanted.copy()
        start = self._starts[0]
        made = 0
        for port in self._ports:
            domain = self._domains.get(port.name)
            while isinstance(domain, Indices) and wanted.any() and made < _MAX_SAMPLES_FOR_A_TABLE:
                values = start.values
                old = values[port.key]
                rows = self._random.permutation(np.flatnonzero(wanted)) - table.rows + domain.first + domain.count
                indices = np.resize(rows, old.shape).clip(domain.first, None).astype(old.dtype)
                values = self._unmasked(values | {port.key: indices})
                reach = Reach()
                reach.add(probe(values))
                if not (wanted & reach.rows_read(table)).any():
                    break
                wanted &= ~reach.rows_read(table)
                made += 1
                yield Sample(f"steered: to {table}, {made}", values, generated=True)

    def past(self, bound: Bound, probe: Probe) -> Iterator[Sample]:
        """Yield a sample for each side of the bound that the given samples do not pass by a margin."""

        def beyond(side: int, values: Tensors) -> float:
            reading = probe(values).get(bound)
            return float((side * (reading - bound.at)).max()) if _is_usable(reading) else -np.inf

        trials = [(trial, probe(trial.values).get(bound)) for trial in self._starting_points()]
        seen = [(trial, reading) for trial, reading in trials if _is_usable(reading)]
        if not seen:
            return
        first_reading = seen[0][1]
        margin = _MARGIN * (abs(bound.at) or float(np.ptp(first_reading)) / 4)
        for side, word in ((1, "above"), (-1, "below")):
            # An ordinary input that gets there is a fairer test than an extreme one that gets further.
            scores = [min(float((side * (reading - bound.at)).max()), margin) for _, reading in seen]
            best = seen[int(np.argmax(scores))][0]
            score = max(scores)
            if score >= margin and any(best is start for start in self._starts):
                continue
            values, score = self._climb(self._fitted(best.values), score, margin, partial(beyond, side), _STEPS)
            if score > 0:
                yield self._sample(f"steered: {word} {bound}", values, extreme=best.extreme)

    def apart(self, difference: Callable[[Tensors], float], enough: float) -> tuple[Sample, float]:
        """Return the input on which two models differ most, and its `difference`. The search ends at `enough`."""
        best = self._starts[0]
        score = -np.inf
        for trial in self._starting_points():
            if (found := difference(trial.values)) > score:
                best, score = trial, found
            if score >= enough:
                break
        values, score = self._climb(self._fitted(best.values), score, enough, difference, _STEPS_APART)
        return self._sample("steered: to the largest difference", values, extreme=True), score

    def _climb(
        self, values: Tensors, score: float, goal: float, measure: Callable[[Tensors], float], steps: int
    ) -> tuple[Tensors, float]:
        """Raise `measure` towards `goal` by hill climbing, and return the best input with its score.

        Each of up to `steps` steps repaints a part of the input, and keeps that unless the score falls.
        """
        if not self._continuous_ports:
            return values, score
        idle = 0
        for _ in range(steps):
            if score >= goal or idle > _PATIENCE:
                break
            tried = self._repainted(values)
            idle = idle + 1
            if (new := measure(tried)) >= score:
                if new > score:
                    idle = 0
                values, score = tried, new
        return values, score

    def _starting_points(self) -> Iterator[Sample]:
        """Return the inputs that a climb may start from."""
        return chain(self._starts, self._pictures(), () if self._has_real_samples else self._trials())

    def _pictures(self) -> Iterator[Sample]:
        """Yield generated pictures. Without --mean and --std their range is unknown, so each usual one is tried."""
        values = self._fitted(self._starts[0].values)
        for port in self._continuous_ports:
            if port.kind != "image" and (self._has_real_samples or not image_layout(port)):
                continue
            old = values[port.key]
            is_first = image_layout(port) == "NCHW"
            shape = np.moveaxis(old, -1, 1).shape if port.kind == "image" and is_first else old.shape
            for across, (low, high) in product(_PATCHES, _PICTURE_RANGES):
                picture = generate_picture(port, shape, across, self._random)
                if port.kind != "image":
                    picture = np.moveaxis(picture, -1, 1) if is_first else picture
                    if old.dtype.kind == "f":
                        picture = low + picture * ((high - low) / 255)
                    picture = picture.astype(old.dtype)
                yield self._sample("", values | {port.key: picture})

    def _is_continuous(self, port: Input) -> bool:
        """Whether any value in the input's range is valid, as for a picture or a recording."""
        domain = self._domains.get(port.name) or domain_from_port(port)
        is_number = port.kind == "image" or str(port.dtype).startswith(("float", "uint8", "int8"))
        return isinstance(domain, Signal) or (domain is None and is_number)

    def _trials(self) -> Iterator[Sample]:
        """Yield the simple ways to another branch: each value of each setting, and inputs of another size or sign."""
        start = self._starts[0]
        values = self._fitted(start.values)
        for port in self._ports:
            if isinstance(domain := self._domains.get(port.name), Choices):
                for choice in domain.values:
                    yield self._sample("", values | {port.key: np.full_like(values[port.key], choice)})
        for port in self._continuous_ports:
            old = values[port.key]
            if port.kind == "image" or old.dtype.kind != "f":
                low, high = self._range(port, old)
                noise = self._random.choice([low, high], old.shape)
                for new in (np.full(old.shape, low), np.full(old.shape, high), noise):
                    yield self._sample("", values | {port.key: new.astype(old.dtype)})
                continue
            for scale in (1, 10, 0, 100, 1000):
                signed = [np.abs(old), -np.abs(old), -old] if scale else [old]
                for new in signed:
                    with np.errstate(over="ignore"):
                        scaled = np.asarray(new * scale, old.dtype)
                    yield self._sample("", values | {port.key: scaled}, extreme=scale > 1)

    def _sample(self, name: str, values: Tensors, *, extreme: bool = False) -> Sample:
        nudged = {key: nudge(value, self._random) for key, value in values.items()} if extreme else None
        return Sample(name, values, generated=True, extreme=extreme, nudged=nudged)

    def _fitted(self, values: Tensors) -> Tensors:
        """Return the inputs with pictures at the network's size, and without the pictures behind tensors."""
        steps = {port.key: fitting(port) if port.kind == "image" else None for port in self._ports}
        return {key: step.apply(values[key]) if step else values[key] for key, step in steps.items()}

    def _unmasked(self, values: Tensors) -> Tensors:
        """Set every attention mask to ones, since a row that is read under a mask moves no output."""
        masks = [port.key for port in self._ports if self._domains.get(port.name) == Mask(ones_are_kept=True)]
        return values | {key: np.ones_like(values[key]) for key in masks}

    def _range(self, port: Input, values: Array) -> tuple[float, float]:
        if isinstance(domain := self._domains.get(port.name) or domain_from_port(port), Signal):
            return domain.low, domain.high
        if values.dtype.kind in "iu":
            return np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
        if port.kind == "image":
            return 0, 255
        min_extent = 0 if self._has_real_samples else 1
        return min(float(values.min(initial=0)), -min_extent), max(float(values.max(initial=0)), min_extent)

    def _repainted(self, values: Tensors) -> Tensors:
        """Return the inputs with a random patch of one of them made brighter or darker."""
        random = self._random
        port = self._continuous_ports[random.integers(len(self._continuous_ports))]
        old = values[port.key]
        if not old.size:
            return values
        low, high = self._range(port, old)
        layout = "NHWC" if port.kind == "image" else image_layout(port)
        channels = image_axes(layout)[2] if layout else None
        sizes = [max(1, round(size * 2 ** -random.uniform(0.5, 5))) for size in old.shape]
        corners = [random.integers(size - part + 1) for size, part in zip(old.shape, sizes, strict=True)]
        box = tuple(
            slice(None) if axis == channels else slice(corner, corner + part)
            for axis, (corner, part) in enumerate(zip(corners, sizes, strict=True))
        )
        colour = [size if axis == channels and random.random() < 0.7 else 1 for axis, size in enumerate(old.shape)]
        new = old.astype(np.float64)
        new[box] += random.choice([-1, 1], colour) * (high - low) * random.choice([0.1, 0.3, 1])
        return values | {port.key: np.asarray(new.clip(low, high), old.dtype)}


def _is_usable(reading: Array | None) -> TypeGuard[Array]:
    return bool(reading is not None and reading.size and np.isfinite(reading).all())
