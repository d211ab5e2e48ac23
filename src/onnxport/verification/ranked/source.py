"""Running the tail of a source's graph with noise on its scores, to see which rows rounding can move."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.running import RowPool, Run, Runner, Sample
from onnxport.errors import RunError
from onnxport.passes.graph import remove_dead, set_interface, values_by_name
from onnxport.passes.observe import scratch_runner, without_output_shapes
from onnxport.passes.rankings import BIAS, NOISE, RankedGraph, Ranking, has_ranking, instrument_rankings
from onnxport.processing import Tensors
from onnxport.program.ports import Input, Interface, Output
from onnxport.verification.ranked.pool import PoolBuilder, find_layouts

_RUNS_FOR_LAYOUTS = 8
_FEW_RUNS = 48
_MANY_RUNS = 512
_LARGEST_POOL = 64
"""As a multiple of the rows of one answer. A tie of more rows is not explored."""
_MAX_PAIRS = 1 << 30
"""Rows times values of one answer. Matching takes time in proportion to it."""
_LAST_RUNS, _STRAGGLERS = 64, 16


class SourceRankings:
    """The ranked outputs of `source`, which is the reference as a graph."""

    def __init__(self, source: Model, job: Job) -> None:
        self._source, self._job = source, job
        self._keys = {port.name: port.key for port in source.outputs}
        self._tail: Runner | None = None
        self._last: tuple[Sample, Tensors] | None = None

    @cached_property
    def _graph(self) -> RankedGraph | None:
        with suppress(RunError):
            return (
                instrument_rankings(without_output_shapes(self._source.onnx))
                if has_ranking(self._source.onnx)
                else None
            )
        return None

    @property
    def groups(self) -> list[list[str]]:
        """The keys of the outputs that share each ranking."""
        rankings = self._graph.rankings if self._graph else []
        return [[self._keys[name] for name in each.outputs] for each in rankings]

    @property
    def mixes_rows(self) -> bool:
        return self._graph is not None and any(each.mixes_rows for each in self._graph.rankings)

    def pools(self, sample: Sample, group: int, limit: float) -> Iterator[RowPool]:
        """Yield a pool from a few runs, with noise of `limit` on the scores, and then a fuller one if there is any.

        There is none if the graph does not run, or if its outputs have no rows.
        """
        assert self._graph is not None
        with suppress(RunError):
            boundary = self._boundary(sample, self._graph)
            if self._tail is None:
                self._tail = self._open_tail(self._graph, boundary)
            with self._tail.open() as run:
                batch = next((len(value) for value in sample.values.values() if np.ndim(value)), 1)
                yield from self._pools(run, boundary, self._graph.rankings[group], limit, batch)

    def _pools(self, run: Run, boundary: Tensors, ranking: Ranking, limit: float, batch: int) -> Iterator[RowPool]:
        def noisy(noise: float, bias: float = 0.0) -> Tensors:
            return run(boundary | {NOISE: np.array(noise, np.float32), BIAS: np.array(bias, np.float32)})

        def own(outputs: Tensors) -> Tensors:
            return {self._keys[name]: outputs[self._keys[name]] for name in ranking.outputs}

        exact = noisy(0)
        shapes = [(exact[self._keys.get(name, name)].shape, axis) for name, axis in ranking.top_ks.items()]
        top_ks = {(math.prod(shape[:axis]), shape[axis]) for shape, axis in shapes}
        # The router of a mixture of experts ranks too, but leaves no rows in the output.
        if ranking.mixes_rows and not any(k in value.shape for _, k in top_ks for value in own(exact).values()):
            return
        runs = [own(each) for each in (exact, noisy(0, limit), noisy(0, -limit))]
        runs += [own(noisy(limit)) for _ in range(_RUNS_FOR_LAYOUTS)]
        if not (layouts := find_layouts(runs, top_ks, batch)):
            return
        name, (lead, axis) = next(iter(layouts.items()))
        count = max(math.prod(each[name].shape[:lead]) * each[name].shape[axis] for each in runs)
        if count * sum(value.size for value in runs[0].values()) > _MAX_PAIRS:
            return
        builder = PoolBuilder(layouts, mixes_rows=ranking.mixes_rows)
        for outputs in runs + [own(noisy(limit)) for _ in range(_FEW_RUNS - len(runs))]:
            builder.add(outputs)
        yield builder.pool(is_complete=True)
        if ranking.mixes_rows:  # Each run takes as long as the layers do.
            return
        for _ in range(_MANY_RUNS - _FEW_RUNS):
            if builder.counts[-1] <= _LARGEST_POOL * max(count, _STRAGGLERS):
                builder.add(own(noisy(limit)))
        yield builder.pool(is_complete=builder.counts[-1] - builder.counts[-_LAST_RUNS:][0] <= _STRAGGLERS)

    def _boundary(self, sample: Sample, graph: RankedGraph) -> Tensors:
        """Return the tensors that the tail takes, for this sample. Those of the last sample are cached."""
        if self._last is None or self._last[0] is not sample:
            with self._head.open() as run:
                found = run(sample.values)
            self._last = sample, {name: found[f"boundary {index}"] for index, name in enumerate(graph.boundary)}
        return self._last[1]

    @cached_property
    def _head(self) -> Runner:
        assert self._graph is not None
        model = self._graph.model.clone()
        names = self._graph.boundary
        values = values_by_name(model.graph)
        inputs = [value for value in model.graph.inputs if value.name not in (NOISE, BIAS)]
        set_interface(model.graph, inputs, [values[name] for name in names])
        remove_dead(model.graph)
        outputs = [Output(name=name, source_name=f"boundary {index}") for index, name in enumerate(names)]
        interface = Interface(inputs=self._source.interface().inputs, outputs=outputs)
        return scratch_runner(model, self._job).through(interface)

    def _open_tail(self, graph: RankedGraph, boundary: Tensors) -> Runner:
        model = graph.tail({str(name): ir.DataType.from_numpy(value.dtype) for name, value in boundary.items()})
        ports = {port.name: port for port in self._source.outputs}
        interface = Interface(
            inputs=[Input(name=str(value.name)) for value in model.graph.inputs],
            outputs=[ports.get(str(value.name)) or Output(name=str(value.name)) for value in model.graph.outputs],
        )
        return scratch_runner(model, self._job).through(interface)
