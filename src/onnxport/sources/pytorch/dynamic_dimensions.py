"""Exporting a module with dynamic dimensions: where its graph is right, and how the manifest and checks say so."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Reference, Runner, Sample
from onnxport.core.source import ImportedModel
from onnxport.data.reader import out_of_bounds
from onnxport.errors import OnnxportError, RunError
from onnxport.options.pytorch import TracingOptions
from onnxport.passes.observe import scratch_runner, without_output_shapes
from onnxport.processing import Tensors
from onnxport.program.images import pixels_for
from onnxport.program.ports import Bound, Input, shape_text
from onnxport.sources.pytorch.bounds import BoundSearch, Mismatch, Probe, all_stay_dynamic, frozen_size, values_at
from onnxport.sources.pytorch.call import FlatCall
from onnxport.sources.pytorch.export import (
    FixedAxis,
    dynamic_axes,
    export_module,
    export_with_guards,
    trace_module,
    value_read_in_python,
)
from onnxport.sources.pytorch.guards import DynamicDimensions, Shapes, without_guards

_PART = "dynamic dimensions"
_MAX_SAMPLES = 12
_MAX_GUARD_LENGTH = 100
"""A longer one comes from torch's own layers, and tells the user nothing."""


@dataclass
class SizeChecks:
    """What the search adds to the comparison."""

    examples: Tensors = field(default_factory=dict)
    agreeing: list[Shapes] = field(default_factory=list)
    failing: list[tuple[Reference, Candidate]] = field(default_factory=list)

    def added_to(self, imported: ImportedModel, input_names: Sequence[str]) -> ImportedModel:
        """Return the imported model with the sizes that were tried among its samples, and with any failing check."""

        def extended(reference: Reference) -> Reference:
            ports = reference.interface.inputs
            if [port.name for port in ports] != list(input_names):  # The graph was cut at other inputs.
                return reference
            return replace(reference, samples=cache(lambda: self._samples(reference.samples(), ports)))

        own_checks = [(extended(reference), candidate) for reference, candidate in imported.own_checks]
        return replace(
            imported, references=list(map(extended, imported.references)), own_checks=own_checks + self.failing
        )

    def _samples(self, usual: list[Sample], ports: Sequence[Input]) -> list[Sample]:
        """Add a sample for each size that agreed, and drop the generated ones that are beyond a bound.

        The user's own samples stay even beyond a bound: a model that is wrong on them has to fail.
        """
        samples = {each.name: each for each in usual}
        # Noise is no fair test of a small number format.
        added = [Sample(_name(each), self._values(each, ports), generated=True, extreme=True) for each in self.agreeing]
        kept = [*usual, *(each for each in added if each.name not in samples)]
        return [each for each in kept if not (each.generated and out_of_bounds(each, ports))]

    def _values(self, shapes: Shapes, ports: Sequence[Input]) -> Callable[[], Tensors]:
        def read() -> Tensors:
            tensors = values_at(shapes, self.examples)
            return {p.key: pixels_for(tensors[p.name], p) if p.kind == "image" else tensors[p.name] for p in ports}

        return read


def export_checked(call: FlatCall, module: Runner, options: TracingOptions, job: Job) -> tuple[Model, SizeChecks]:
    """Export the call, and try other sizes of its dynamic dimensions. `module` runs the call in PyTorch."""
    if not options.dynamic:
        return Model.of(export_module(call, options, job)), SizeChecks()
    return _DynamicExport(call, module, options, job).run()


class _DynamicExport:
    def __init__(self, call: FlatCall, module: Runner, options: TracingOptions, job: Job) -> None:
        self._call, self._module, self._options, self._job = call, module, options, job
        self._axes = dynamic_axes(call, options)
        self._examples: Tensors = {
            name: each.numpy() for name, each in zip(call.input_names, call.examples(), strict=True)
        }
        self._shapes = {str(name): each.shape for name, each in self._examples.items()}
        self._unguarded = without_guards(self._shapes, self._axes)

    def run(self) -> tuple[Model, SizeChecks]:
        try:
            graph, guarded = export_with_guards(self._call, self._options, self._job)
        except FixedAxis:
            if (traced := self._dynamic_trace(self._unguarded)) is None:
                raise
            graph, guarded = traced, None
        log.info("Trying other sizes")
        # The comparison reports a graph that does not load, or that is wrong at every size.
        with suppress(RunError), self._probing(graph) as probe:
            if probe(self._shapes) != "differs":
                mismatch = frozen_size(guarded or self._unguarded, probe)
                if not mismatch:
                    return self._bounded(graph, guarded, probe)
                if not guarded or (traced := self._dynamic_trace(guarded)) is None:
                    return self._failing(graph, mismatch)
                with self._probing(traced) as other:
                    return self._bounded(traced, guarded, other)
        self._job.doubt(
            "The exporter's graph is wrong at the example's size, so its other sizes were not tried. "
            "Leave out --dynamic, or give a wider --tolerance if the difference is only rounding."
        )
        return Model.of(graph), SizeChecks()

    @contextmanager
    def _probing(self, graph: ir.Model) -> Iterator[Probe]:
        with self._module.open() as run_module, self._runner(graph).open() as run_graph:
            yield Probe(run_module, run_graph, self._examples, self._options.tolerance)

    def _runner(self, graph: ir.Model) -> Runner:
        return scratch_runner(without_output_shapes(graph), self._job)

    def _dynamic_trace(self, sizes: DynamicDimensions) -> ir.Model | None:
        """Return the older exporter's graph, if every dimension stays dynamic in it.

        The current exporter freezes an LSTM's length.
        """
        traced = None if value_read_in_python(self._call) else trace_module(self._call, self._axes, self._job)
        if traced is None:
            return None
        with suppress(RunError), self._probing(traced) as probe:
            if probe(self._shapes) == "agrees" and all_stay_dynamic(sizes, probe):
                self._job.record("export", "traced with torch's older exporter")
                self._job.warn(
                    "torch's current exporter froze a dynamic dimension, so the older one traced the module."
                )
                return traced
        return None

    def _bounded(self, graph: ir.Model, guarded: DynamicDimensions | None, probe: Probe) -> tuple[Model, SizeChecks]:
        """Search for the sizes at which the graph is right, and state them as the bounds of its inputs."""
        model, search = Model.of(graph), BoundSearch(guarded or self._unguarded, self._axes, probe)
        if mismatch := search.run(has_guards=guarded is not None):
            return self._failing(graph, mismatch)
        for port in model.inputs:
            _set_bounds(model, port, search.bounds(port.name))
        if stated := _bounds_text(model):
            guards = " and ".join(dict.fromkeys(guard.text for guard in search.needed))
            self._job.warn(
                f"The model is right only when {stated}. The graph holds the path that the example took through the "
                f"module{f', where {guards}' if guards else ''}. For other sizes, export with one of them as --shape."
            )
        agreeing = [each for each, outcome in probe.tried if outcome == "agrees" and each != self._shapes]
        return model, SizeChecks(self._examples, agreeing[-_MAX_SAMPLES:])

    def _failing(self, graph: ir.Model, mismatch: Mismatch) -> tuple[Model, SizeChecks]:
        """Report a graph that is wrong at some sizes, and add a check that fails on those.

        It is a check of its own, because a smaller number format is judged on real samples only.
        """
        cause = "torch's exporter froze a size of the example"
        if mismatch.guard and len(mismatch.guard) <= _MAX_GUARD_LENGTH:
            cause = f"The graph holds only the path that the module takes when {mismatch.guard}"
        changed = {
            word: self._shapes[name][axis]
            for name, axes in self._axes.items()
            for axis, word in axes.items()
            if mismatch.shapes[name][axis] != self._shapes[name][axis]
        }
        remedy = f"Leave {' and '.join(changed)} out of --dynamic, and export one model for each size."
        if 1 in changed.values():
            remedy += " Or try a --shape with 2 there: torch often takes a size of 1 for a constant."
        problem = f"{cause}, so the model is wrong at {_text(mismatch.shapes)}. {remedy}"
        if self._job.verifies:
            self._job.warn(problem)
        else:  # The check that would fail does not run.
            self._job.doubt(problem)
        sample = Sample(_name(mismatch.shapes), values_at(mismatch.shapes, self._examples), generated=True)
        candidate = Candidate("the exported graph", self._runner(graph), part=_PART)
        return Model.of(graph), SizeChecks(failing=[(Reference(lambda: [sample], self._module, _PART), candidate)])


def state_ranges(model: Model, program: Any, tensors: Sequence[Any], job: Job) -> None:
    """State the ranges of an exported program as the bounds of the model's inputs. `tensors` are the program's inputs.

    A program has lost its module, so nothing beyond its ranges can be tried.
    """
    for port, measured, tensor in zip(model.inputs, model.interface().inputs, tensors, strict=True):
        bounds = {}
        for axis, size in enumerate(tensor.shape):
            limits = None if isinstance(size, int) else program.range_constraints.get(size.node.expr)
            if limits is None:
                continue
            # torch writes 2 for a size that has no lower limit.
            low, high = (int(each) if each.is_Integer else 0 for each in (limits.lower, limits.upper))
            bound = Bound(min=low if low > 2 else None, max=high or None)
            fixed = (measured.shape or [])[axis]
            if isinstance(fixed, int) and not bound.admits(fixed):
                raise OnnxportError(
                    f"Axis {axis} of input {port.name!r} is fixed at {fixed}, and in the program it is {bound}.",
                    "Give a --shape in that range, or export the module itself.",
                )
            if bound != Bound() and not isinstance(fixed, int):
                bounds[axis] = bound
        _set_bounds(model, port, bounds)
    if stated := _bounds_text(model):
        job.warn(f"The program holds only when {stated}, so the model has the same bounds.")


def _set_bounds(model: Model, port: Input, bounds: dict[int, Bound]) -> None:
    shape = next(each.shape for each in model.interface().inputs if each.name == port.name) or []
    port.bounds = {str(shape[axis]): bound for axis, bound in bounds.items()}


def _bounds_text(model: Model) -> str:
    texts = [f"{name} is {bound}" for port in model.inputs for name, bound in port.bounds.items()]
    return " and ".join(dict.fromkeys(texts))


def _text(shapes: Shapes) -> str:
    return ", ".join(map(shape_text, shapes.values()))


def _name(shapes: Shapes) -> str:
    return f"generated: at {_text(shapes)}"
