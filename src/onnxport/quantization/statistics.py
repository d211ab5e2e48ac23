"""Calibration: one forward and one backward pass for each sample, summed into records of a fixed size."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import onnx_ir as ir

from onnxport.core.arrays import finite
from onnxport.core.job import Job
from onnxport.core.messages import with_progress
from onnxport.core.model import Model
from onnxport.core.parallel import parallel_map, trimming_heap
from onnxport.core.running import Run, Sample
from onnxport.passes.constants import size_along, tensor_of
from onnxport.passes.observe import ending_at, scratch_runner
from onnxport.processing import Array, Tensors
from onnxport.program.statements import feed_for
from onnxport.quantization.activations import activation_after
from onnxport.quantization.answer_error import AnswerError
from onnxport.quantization.gradients.network import BackwardPass
from onnxport.quantization.histograms import Histograms
from onnxport.quantization.layer_inputs import InputMoments, input_rows
from onnxport.quantization.placement import Placement

_QUICK_SECONDS = 3.0


@dataclass
class TensorStatistics:
    low: Array
    high: Array
    sensitivity: Array
    """These three are by channel. This one is the sum of the squared gradients."""
    histograms: Histograms
    """Before an activation function, their gradients are those after it."""

    def add(self, other: Self) -> None:
        self.low = np.minimum(self.low, other.low)
        self.high = np.maximum(self.high, other.high)
        self.sensitivity += other.sensitivity
        self.histograms.add(other.histograms)

    @property
    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest value. The range always holds 0, as padding must be exact."""
        return float(self.low.min()), float(self.high.max())


@dataclass
class Statistics:
    samples: int = 0
    tensors: dict[str, TensorStatistics] = field(default_factory=dict)
    moments: dict[str, InputMoments] = field(default_factory=dict)
    """By the name of the layer."""


def calibrate(
    statistics: Statistics, model: Model, placement: Placement, samples: Sequence[Sample], rows: int, job: Job
) -> None:
    """Add the samples to `statistics`. `rows` is how many positions of each layer's input one sample gives."""
    calibrator = _Calibrator(model, placement, rows)
    runner = scratch_runner(ending_at(model.onnx, [str(value.name) for value in calibrator.needed]), job)
    first_seed = statistics.samples
    with runner.open() as run:

        @np.errstate(all="ignore")  # What overflows is left out.
        def measure(index: int) -> _Measured:
            return calibrator.measure(run, samples[index].values, np.random.default_rng(first_seed + index))

        with closing(parallel_map(measure, range(len(samples)), quick_seconds=_QUICK_SECONDS)) as results:
            for _ in trimming_heap(with_progress("Calibrating", samples)):
                _add(statistics, next(results))


def _add(statistics: Statistics, measured: "_Measured") -> None:
    statistics.samples += 1
    for name, tensor in measured.tensors.items():
        if name in statistics.tensors:
            statistics.tensors[name].add(tensor)
        else:
            statistics.tensors[name] = tensor
    for name, rows in measured.rows.items():
        statistics.moments.setdefault(name, InputMoments()).add(*rows)


@dataclass
class _Measured:
    tensors: dict[str, TensorStatistics] = field(default_factory=dict)
    rows: dict[str, tuple[Array, Array, Array]] = field(default_factory=dict)


class _Calibrator:
    """Measures single samples."""

    def __init__(self, model: Model, placement: Placement, rows: int) -> None:
        self._graph = model.onnx.graph
        self._interface = model.interface()
        self._error = AnswerError(self._interface)
        self._backward = BackwardPass(self._graph)
        self._scaled = set(placement.scaled)
        self._rows = rows
        self._layers = {layer.output: layer for layer in placement.layers} if rows else {}
        self._after = {
            value: activation.output
            for value in self._scaled
            if (activation := activation_after(value)) and activation.function
        }
        computed = [value for node in self._graph for value in node.outputs if value.name]
        unneeded = self._backward.skipped - self._scaled
        inner = [value for value in computed if value not in unneeded and tensor_of(value) is None]
        self.needed = [value for value in dict.fromkeys([*inner, *self._graph.outputs]) if not value.is_graph_input()]

    def measure(self, run: Run, sample: Tensors, random: np.random.Generator) -> _Measured:
        feeds = feed_for(self._interface.inputs, sample)
        by_name = feeds | run(feeds)
        values = {value: by_name[str(value.name)] for value in (*self._graph.inputs, *self.needed)}
        outputs: Tensors = {str(value.name): values[value] for value in self._graph.outputs}
        seeds = self._error.seeds(outputs, sample, random)
        measured = _Measured()
        waiting: dict[ir.Value, Array] = {}
        activated = set(self._after.values())
        at_outputs = {value: seeds[str(value.name)] for value in self._graph.outputs if value.name in seeds}
        for value, gradient in self._backward.run(values, at_outputs):
            if value in activated:
                waiting[value] = gradient
            if value in self._scaled:
                after = waiting.pop(self._after[value], gradient) if value in self._after else gradient
                measured.tensors[str(value.name)] = self._of_tensor(value, values[value], gradient, after)
            layer = self._layers.get(value)
            if layer and (rows := input_rows(layer, values[layer.input], np.square(gradient), self._rows, random)):
                measured.rows[layer.name] = rows
        for value in self._scaled:  # Those that no gradient reaches.
            if value.name not in measured.tensors:
                zeros = np.zeros_like(values[value])
                measured.tensors[str(value.name)] = self._of_tensor(value, values[value], zeros, zeros)
        return measured

    def _of_tensor(self, tensor: ir.Value, values: Array, gradient: Array, after: Array) -> TensorStatistics:
        """Summarise one sample's values. `after` is the gradient after the tensor's activation function, if any."""
        channels = size_along(tensor, 1) or 1
        values, gradient, after = (_by_channel(each, channels) for each in (values, gradient, after))
        low, high = values.min(1, initial=0), values.max(1, initial=0)
        if not np.isfinite([low, high]).all():  # As in an attention mask.
            values = np.nan_to_num(values, posinf=0, neginf=0)
            low, high = values.min(1, initial=0), values.max(1, initial=0)
        if not low.any():  # The zeros of a Relu have no rounding error.
            gradient = gradient * (values != 0)
        sensitivity = np.einsum("cp,cp->c", gradient, gradient).astype(np.float64)
        histograms = Histograms.of(values, after, max(-low.min(), high.max()))
        return TensorStatistics(low, high, finite(sensitivity), histograms)


def _by_channel(values: Array, channels: int) -> Array:
    """Return [channels, positions]."""
    return (values.swapaxes(0, 1) if channels > 1 else values).reshape(channels, values.size // channels)
