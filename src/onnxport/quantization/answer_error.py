"""The error of a task's answers, as a smooth function of the network's outputs. It needs no labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxport.processing import Array, Call, Key, Tensors, Values, calls_of, run_calls
from onnxport.program.answers import size_calls
from onnxport.program.ports import Interface, Output
from onnxport.quantization.gradients.steps import NotTraceable, Traced, gradients
from onnxport.tasks import FALLBACK, find_task, task_with_measure
from onnxport.tasks.choice import task_of_interface
from onnxport.tasks.parts import DecodedMeasure, Measure


class AnswerError:
    """The squared error of one sample is `sum(importance * (actual - expected) ** 2)`, over the values of its answer.

    The task's measure gives the importance. `interface` is that of the network.
    """

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._decoded: DecodedMeasure | None = None
        self._calls: list[Call] = []
        if interface.answer_key:
            measure = find_task(task_of_interface(interface).name).for_interface(interface).measure
            assert isinstance(measure, DecodedMeasure)
            # The last network of a LiDAR chain takes a map, so its measure is that of pictures, with other values.
            given = {key for call in interface.answer_calls for key in call.gives}
            for count, call in enumerate(interface.answer_calls, 1):
                if given.issuperset(measure.smooth_values) and set(measure.smooth_values).intersection(call.gives):
                    self._decoded, self._calls = measure, interface.answer_calls[:count]

    def squared_error(self, expected: Mapping[Key, Array], importance: Mapping[Key, Array], actual: Values) -> float:
        """Return the error between two answers. `importance` is that of the expected one.

        A value counts by the larger of its importance on either side, since a build can invent a box too.
        """
        total = 0.0
        for key, factors in self.importance(actual).items():
            wanted = expected[key]
            if wanted.shape != actual[key].shape:
                return 1.0
            with np.errstate(all="ignore"):
                total += float(np.nansum(np.maximum(factors, importance[key]) * np.square(actual[key] - wanted)))
        return total

    def seeds(self, outputs: Tensors, sample: Tensors, random: np.random.Generator) -> Tensors:
        """Return the gradient of a random projection of the answer, for each output that holds floats.

        Followed back to any value, its expected square is the factor with which that value's squared error counts.
        """
        floats = {name: value for name, value in outputs.items() if value.dtype.kind == "f"}
        traced = {name: Traced(value.astype(np.float32, copy=False)) for name, value in floats.items()}
        try:
            answer = self.answer({**outputs, **traced}, sample)
        except NotTraceable:
            return {name: _projection(each, outputs[name], random) for name, each in self._of_outputs(outputs).items()}
        plain = {key: value.value if isinstance(value, Traced) else value for key, value in answer.items()}
        projections = [
            (answer[key], _projection(importance, plain[key], random))
            for key, importance in self.importance(plain).items()
            if isinstance(answer[key], Traced)
        ]
        with np.errstate(all="ignore"):
            found = gradients(projections, list(traced.values()))
        return {name: gradient.astype(np.float32) for name, gradient in zip(traced, found, strict=True)}

    def answer(self, outputs: Mapping[Key, Any], sample: Tensors) -> Values:
        """Return the values whose error counts. Without a decoded answer, they are the outputs themselves."""
        if self._decoded is None:
            return dict(outputs)
        values = run_calls(size_calls(self._interface), sample)
        calls = []
        for port in self._interface.outputs:
            values[port.key] = outputs[port.name]
            calls += calls_of(port.score_steps, port.key, port.key)
        with np.errstate(all="ignore"):
            values = run_calls([*calls, *self._calls], values)
            parts = self._decoded.smooth_answer([values[key] for key in self._decoded.smooth_values])
        return {str(index): part for index, part in enumerate(parts)}

    def importance(self, answer: Values) -> dict[Key, Array]:
        """Return the factor of each value's squared error."""
        if self._decoded:
            found = self._decoded.importances(list(answer.values()), self._interface)
            return dict(zip(answer, found, strict=True))
        return self._of_outputs(answer)

    def _of_outputs(self, outputs: Values) -> dict[Key, Array]:
        importances: dict[Key, Array] = {}
        for port in self._interface.outputs:
            value = outputs[port.name]
            if value.dtype.kind == "f" and value.size:
                finite = np.nan_to_num(value.astype(np.float32), posinf=0, neginf=0)
                importances[port.name] = self._measure_of(port, value).importance(finite, port)
        return importances

    def _measure_of(self, port: Output, value: Array) -> Measure:
        """Return the measure that the output is known to have. A guess from its shape could neglect what matters."""
        task = task_with_measure(self._interface.measures.get(port.labels_key) or port.task)
        return task.measure if task and value.ndim >= task.measure.min_axes else find_task(FALLBACK).measure


def _projection(importance: Array, value: Array, random: np.random.Generator) -> Array:
    signs = 2 * random.integers(2, size=value.shape, dtype=np.int8) - 1
    return np.asarray(np.nan_to_num(np.sqrt(importance) * signs, posinf=0, neginf=0), np.float32)
