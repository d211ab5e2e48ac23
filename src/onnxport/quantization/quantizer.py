"""The quantisation stage: calibrate, try each repair on held-back samples, and write the QDQ graph."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.records import Repair
from onnxport.core.running import Sample, evenly
from onnxport.passes.editor import Editor
from onnxport.passes.shapes import infer_shapes
from onnxport.quantization.draft import Draft
from onnxport.quantization.placement import place
from onnxport.quantization.qdq import Parameters, write_qdq
from onnxport.quantization.repairs.channel_split import split_channels
from onnxport.quantization.repairs.equalization import equalize
from onnxport.quantization.repairs.gates import separate_gates
from onnxport.quantization.repairs.ranges import ranges_by_effect, widest_ranges
from onnxport.quantization.repairs.stems import fold_slices
from onnxport.quantization.repairs.weight_rounding import compensate_weights
from onnxport.quantization.rules import QuantizationRules
from onnxport.quantization.statistics import calibrate
from onnxport.quantization.trials import Trials

_MAX_HELD_BACK = 32
_SURVEY_SAMPLES = 16
"""Enough to see where a graph needs a rewrite."""
_REWRITES: Sequence[tuple[str, Callable[[ir.Model, Draft], list[str]], float]] = (
    ("stem", lambda onnx, draft: fold_slices(onnx), 1.05),
    ("gates", separate_gates, 0.95),
    ("equalization", equalize, 0.98),
    ("gates", separate_gates, 0.95),
    ("channel-split", split_channels, 0.95),
)
"""The exact repairs, each with the largest ratio of errors at which it is kept. A stem saves cycles, and a split costs some."""


class Quantizer:
    """Quantises one float32 graph under a runtime's rules. A quarter of the samples is held back to judge repairs."""

    def __init__(self, model: Model, rules: QuantizationRules, samples: Sequence[Sample], job: Job) -> None:
        self._rules, self._job = rules, job
        step = max(4, len(samples) // _MAX_HELD_BACK)
        self._fitting = [sample for index, sample in enumerate(samples) if index % step != step - 1]
        self._held_back = Trials(model, samples[step - 1 :: step] or samples, job)
        self.held_back_count = len(self._held_back.samples)
        self.repairs: list[Repair] = []
        # Whole samples and tensors go to the cores. BLAS's own threads would only wait for each other.
        with threadpool_limits(1, "blas"):
            self.plain, self.draft = self._repair(_prepared(model.clone()))

    def _repair(self, model: Model) -> tuple[Draft, Draft]:
        """Return the draft with no repair, and that with all that help."""
        survey = evenly(self._fitting, _SURVEY_SAMPLES)
        draft = self._calibrated(model, survey)
        plain = self._changed(draft, ranges=widest_ranges(draft.placement, draft.statistics))
        draft = self._better("ranges", [], plain, draft, 1)
        for name, rewrite, limit in _REWRITES:
            model = draft.model.clone()
            if changed := rewrite(model.onnx, draft):
                draft = self._better(name, changed, draft, self._calibrated(_prepared(model), survey), limit)
        draft = self._calibrated(draft.model, self._fitting, with_moments=True)
        rounded = self._changed(draft, weights=compensate_weights(draft))
        return plain, self._better("weight-rounding", [], draft, rounded, 1)

    def _calibrated(self, model: Model, samples: Sequence[Sample], *, with_moments: bool = False) -> Draft:
        placement = place(model.onnx.graph, self._rules, model.kept_in_float)
        statistics = calibrate(model, placement, samples, self._job, with_moments=with_moments)
        owners = {str(value.name): str(owner.name) for value, owner in placement.owners.items()}
        parameters = Parameters(owners, ranges_by_effect(model, placement, statistics, self._rules))
        return self._changed(Draft(model, self._rules, placement, statistics, parameters, math.inf))

    def _changed(self, draft: Draft, **changes: Any) -> Draft:
        """Return the draft with these of its parameters replaced, and with its error measured."""
        log.info("Trying a repair")
        parameters = replace(draft.parameters, **changes)
        onnx = write_qdq(draft.model.onnx, self._rules, parameters, draft.model.kept_in_float)
        return replace(draft, parameters=parameters, error=self._held_back.error_of(onnx))

    def _better(self, name: str, tensors: list[str], before: Draft, after: Draft, limit: float) -> Draft:
        """Record a repair, and return the draft to go on with. It is kept below `limit` times the earlier error."""
        kept = after.error <= limit * before.error
        errors = {"error_before": before.error, "error_after": after.error}
        self.repairs.append(Repair(name=name, tensors=tensors, kept=kept, **errors))
        return after if kept else before


def _prepared(model: Model) -> Model:
    """Give every node a name, and every tensor its type and shape."""
    Editor(model.onnx).name_nodes()
    infer_shapes(model.onnx)
    return model
