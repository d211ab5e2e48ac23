"""What ordinary rounding does to the source itself. It is measured only for a sample that is over a limit."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import onnx_ir as ir

from onnxport.core.arrays import distance, finite, rms
from onnxport.core.job import Job
from onnxport.core.manifest import Limits
from onnxport.core.model import Model
from onnxport.core.running import Runner, Sample
from onnxport.core.streams import over_stream
from onnxport.errors import RunError
from onnxport.formats.onnx.tensors import swap_tensors
from onnxport.passes.observe import scratch_runner, without_output_shapes
from onnxport.passes.ties import Decision, instrument_decisions
from onnxport.processing import Array, Tensors
from onnxport.program.answers import with_labels
from onnxport.program.ports import Input, Interface, Output

_HALF = np.finfo(np.float16)

_FEW = 0.05
"""So small a share of an output can be left out, since a fault does not keep to the places where the source ties."""


@dataclass(frozen=True)
class RoundingTolerance:
    """The other answers that rounding can give the source for one sample, each computed when it is first asked for."""

    at_ties: Callable[[], list[Tensors]]
    """Its graph's own answer, and then those with the ties decided the other way. Empty without ties."""
    half_weights: Callable[[], list[Tensors]]
    """Its graph's own answer, and then that with the weights rounded to fp16. Empty if it does not run."""


class SourceRounding:
    """Gives the `RoundingTolerance` of each sample in one check. `source` is the reference as a graph, if any."""

    def __init__(self, source: Model | None, limits: Limits, job: Job) -> None:
        self._source = source
        self._stream = source.stream if source else None
        self._limit = limits.relative_l2
        self._job = job

    def rounding_tolerance(self, sample: Sample) -> RoundingTolerance | None:
        if self._source is None:
            return None
        return RoundingTolerance(cache(lambda: self._at_ties(sample)), cache(lambda: self._half_weights(sample)))

    def _at_ties(self, sample: Sample) -> list[Tensors]:
        runner, decisions = self._with_decisions
        if runner is None:
            return []
        answers = []
        values = sample.values
        with suppress(RunError), runner.open() as run:
            answers.append(run(values | {each.shift: np.zeros((), np.float32) for each in decisions}))
            shifts = [each.shifts([answers[0].pop(name) for name in each.operands], self._limit) for each in decisions]
            for chosen in zip(*shifts, strict=True):
                if any(shift.any() for shift in chosen):
                    answers.append(run(values | {d.shift: shift for d, shift in zip(decisions, chosen, strict=True)}))
        return self._labelled(answers, values) if len(answers) > 1 else []

    def _half_weights(self, sample: Sample) -> list[Tensors]:
        answers = []
        values = sample.values
        try:
            for runner in self._before_and_after_halving:
                with runner.open() as run:
                    answers.append(run(values))
        except RunError:
            return []
        return self._labelled(answers, values)

    def _labelled(self, answers: list[Tensors], values: Tensors) -> list[Tensors]:
        return [with_labels(answer, self._copy[1], values) for answer in answers]

    @cached_property
    def _copy(self) -> tuple[ir.Model, Interface]:
        assert self._source is not None
        return without_output_shapes(self._source.onnx), self._source.interface()

    @cached_property
    def _with_decisions(self) -> tuple[Runner | None, list[Decision]]:
        graph = self._copy[0].clone()
        ports = self._copy[1]
        if self._stream or not (decisions := instrument_decisions(graph)):
            return None, []
        interface = Interface(
            inputs=[*ports.inputs, *(Input(name=each.shift) for each in decisions)],
            outputs=[*ports.outputs, *(Output(name=name) for each in decisions for name in each.operands)],
        )
        return scratch_runner(graph, self._job).through(interface), decisions

    @cached_property
    def _before_and_after_halving(self) -> list[Runner]:
        graph, interface = self._copy
        halved = graph.clone()
        swap_tensors(halved, _rounded)
        steps = [scratch_runner(each, self._job).through(interface) for each in (graph, halved)]
        return [over_stream(each, interface, self._stream) for each in steps]


def _rounded(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Round a weight to the digits of fp16. Values outside its range, such as an epsilon, stay as they are."""
    if tensor.dtype != ir.DataType.FLOAT or tensor.size == 1:
        return tensor

    def compute() -> ir.TensorProtocol:
        weight: Array = tensor.numpy()
        in_range = (np.abs(weight) >= _HALF.tiny) & (np.abs(weight) <= _HALF.max)
        return ir.Tensor(np.where(in_range, np.where(in_range, weight, 0).astype(np.float16), weight))

    return ir.LazyTensor(compute, tensor.dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def decided_by_ties(expected: Array, actual: Array, answers: Sequence[Array], limit: float) -> Array:
    """Return a mask of the values that differ only because the source is at a tie, as before an ArgMax or a Floor.

    `answers` are the source's own, and then those with its ties decided the other way. `limit` is the relative error
    within which two values are the same.
    """
    answers = [answer for answer in answers if answer.shape == expected.shape]
    reach = limit * rms(finite(expected)) if expected.dtype.kind == "f" else 0

    def same(one: Array, other: Array) -> Array:
        result: Array = (distance(one, other) <= reach) & (np.isfinite(one) == np.isfinite(other))
        return result

    tied = np.zeros(expected.shape, bool)
    for answer in answers[1:]:
        tied |= ~same(answers[0], answer)
    if np.count_nonzero(tied) > _FEW * tied.size:  # Then both sides must give one of the source's answers.
        for side in (expected, actual):
            tied &= np.any([same(side, answer) for answer in answers], axis=0)
    tied &= ~same(expected, actual)
    return tied
