"""Running a changed graph on a few samples, to measure the error of its answers."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.parallel import parallel_map
from onnxport.core.running import Run, Sample
from onnxport.data.cache import CachedTensors, TensorCache
from onnxport.passes.observe import scratch_runner
from onnxport.program.statements import feed_for
from onnxport.quantization.answer_error import AnswerError

_HELD_BACK_EVERY = 4
_MAX_HELD_BACK = 32


def held_back(samples: Sequence[Sample]) -> list[Sample]:
    """Return the quarter of the calibration samples that nothing is fitted to. Fewer than four must do both jobs."""
    step = max(_HELD_BACK_EVERY, math.ceil(len(samples) / _MAX_HELD_BACK))
    return list(samples[step - 1 :: step] or samples)


class Trials:
    """Holds the float model's answers to the samples."""

    def __init__(self, model: Model, samples: Sequence[Sample], job: Job) -> None:
        self.samples = samples
        self._job = job
        interface = model.interface()
        self._answer_error = AnswerError(interface)
        cache = TensorCache(job.scratch)

        def keep(run: Run, sample: Sample) -> tuple[CachedTensors, CachedTensors, CachedTensors]:
            values = sample.values
            feeds = feed_for(interface.inputs, values)
            answer = self._answer_error.answer(run(feeds), values)
            return cache.keep(feeds), cache.keep(answer), cache.keep(self._answer_error.importance(answer))

        self._kept = list(scratch_runner(model.onnx, job).each("Running the float model", keep, samples))

    def error_of(self, onnx: ir.Model) -> float:
        """Return the error of a graph's answers: the mean, over the samples, of the root of the squared error."""

        def error(run: Run, index: int) -> float:
            feeds, expected, importance = self._kept[index]
            actual = self._answer_error.answer(run(feeds.load()), self.samples[index].values)
            return self._answer_error.squared_error(expected, importance, actual)

        with scratch_runner(onnx, self._job).open() as run:
            errors = list(parallel_map(partial(error, run), range(len(self.samples))))
        return float(np.sqrt(errors).mean())
