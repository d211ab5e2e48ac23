"""Calibrating a graph, and trying each repair on samples that the calibration has not seen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.records import Quantization, Repair
from onnxport.core.running import Sample, evenly
from onnxport.passes.editor import Editor
from onnxport.passes.shapes import infer_shapes
from onnxport.quantization.draft import Draft
from onnxport.quantization.explanation import tensor_effects, worst_tensors
from onnxport.quantization.layers import layers_of
from onnxport.quantization.placement import place
from onnxport.quantization.qdq import Parameters, write_qdq
from onnxport.quantization.repairs.channel_split import split_channels
from onnxport.quantization.repairs.equalization import equalize
from onnxport.quantization.repairs.gates import separate_gates
from onnxport.quantization.repairs.ranges import ranges_by_effect, widest_ranges
from onnxport.quantization.repairs.stems import fold_slices
from onnxport.quantization.repairs.weight_rounding import compensate_weights
from onnxport.quantization.rules import QuantizationRules
from onnxport.quantization.statistics import Statistics, calibrate
from onnxport.quantization.trials import Trials, held_back

_SURVEY_SAMPLES = 16
"""Enough to see where a graph needs a rewrite."""
_ROWS_PER_LAYER = 8192


@dataclass(frozen=True)
class Rewrite:
    """A repair that changes the graph, but not what it computes in float."""

    name: str
    apply: Callable[[ir.Model, Draft], dict[str, float]]
    """Changes a copy of the draft's graph. For each tensor that it mends, it gives the estimated fall of its effect."""
    limit: float
    """It is kept if the error is below this many times the earlier one. Above 1 if it saves cycles."""


def _rewrites(rules: QuantizationRules) -> list[Rewrite]:
    gates = Rewrite("gates", separate_gates, 1 - rules.price_of_layers)
    return [
        Rewrite("stem", fold_slices, 1.1),
        gates,
        Rewrite("equalization", equalize, 0.97),
        gates,  # One bad tensor hides the next.
        Rewrite("channel-split", split_channels, 1 - rules.price_of_layers),
    ]


def would_keep_all(record: Quantization, rules: QuantizationRules) -> bool:
    """Whether each rewrite that was kept gains enough under these rules too."""
    limits = {rewrite.name: rewrite.limit for rewrite in _rewrites(rules)}
    return all(each.error_after < limits.get(each.name, 1) * each.error_before for each in record.repairs if each.kept)


def quantize(model: Model, rules: QuantizationRules, samples: Sequence[Sample], job: Job) -> tuple[Draft, Quantization]:
    """Return the best draft for a model of one float32 graph, and the record of how it was found.

    A quarter of the samples is held back to judge the repairs. If there are fewer than four, all do both jobs.
    """
    # Whole samples and tensors go to the cores. BLAS's own threads would only wait for each other.
    with threadpool_limits(1, "blas"):
        return _Quantizer(model, rules, samples, job).run()


class _Quantizer:
    def __init__(self, model: Model, rules: QuantizationRules, samples: Sequence[Sample], job: Job) -> None:
        self._model, self._rules, self._job = model, rules, job
        judging = held_back(samples)
        apart = set(map(id, judging)) if len(judging) < len(samples) else set()
        fitting = [index for index, sample in enumerate(samples) if id(sample) not in apart]
        surveyed = evenly(fitting, _SURVEY_SAMPLES)
        self._survey = [samples[index] for index in surveyed]
        self._others = [samples[index] for index in fitting if index not in surveyed]
        self._rows = max(_ROWS_PER_LAYER // len(fitting), 16) if rules.takes_scales else 0
        self._held_back = Trials(model, judging, job)
        self._repairs: list[Repair] = []

    def run(self) -> tuple[Draft, Quantization]:
        draft = self._calibrated(self._model.clone(), self._survey, Statistics())
        plain = self._with_widest_ranges(draft)
        error_before, effects_before, worst = plain.error, tensor_effects(plain), worst_tensors(plain)
        ranges_help = draft.error < plain.error
        if ranges_help:
            self._better("ranges", plain, draft)
        del plain
        draft = self._rewritten(draft)
        if self._others:
            draft = self._calibrated(draft.model, self._others, draft.statistics)
        if not ranges_help:  # They may now, since the worst tensors are mended.
            draft = self._better("ranges", self._with_widest_ranges(draft), draft)
        if self._rules.takes_scales:
            draft = self._better("weight-rounding", draft, self._changed(draft, weights=compensate_weights(draft)))
        return draft, Quantization(
            held_back=len(self._held_back.samples),
            error_before=error_before,
            error_after=draft.error,
            repairs=self._repairs,
            effects_before=effects_before,
            effects_after=tensor_effects(draft),
            worst_tensors=worst,
        )

    def _rewritten(self, draft: Draft) -> Draft:
        rejected: set[tuple[str, ...]] = set()
        for rewrite in _rewrites(self._rules):
            model = draft.model.clone()
            gains = rewrite.apply(model.onnx, draft)
            is_promising = sum(gains.values()) >= (1 - rewrite.limit**2) * sum(draft.effects.values())
            if gains and is_promising and (rewrite.name, *gains) not in rejected:
                changed = self._calibrated(model, self._survey, Statistics())
                draft = self._better(rewrite.name, draft, changed, rewrite.limit, list(gains))
                if draft is not changed:
                    rejected.add((rewrite.name, *gains))
        return draft

    def _calibrated(self, model: Model, samples: Sequence[Sample], statistics: Statistics) -> Draft:
        """Add the samples to `statistics`, and return the draft with the ranges that follow from those."""
        Editor(model.onnx).name_nodes()
        infer_shapes(model.onnx)
        for layer in layers_of(model.onnx.graph):  # Inference gives up after an operator that it does not know.
            layer.input.dtype = layer.output.dtype = ir.DataType.FLOAT
        placement = place(model.onnx.graph, self._rules, model.kept_in_float)
        calibrate(statistics, model, placement, samples, self._rows, self._job)
        owners = {str(value.name): str(owner.name) for value, owner in placement.owners.items()}
        parameters = Parameters(owners, ranges_by_effect(model, placement, statistics, self._rules))
        return self._changed(Draft(model, self._rules, placement, statistics, parameters, math.inf))

    def _with_widest_ranges(self, draft: Draft) -> Draft:
        return self._changed(draft, ranges=widest_ranges(draft.placement, draft.statistics))

    def _changed(self, draft: Draft, **changes: Any) -> Draft:
        """Return the draft with these of its parameters replaced, and with its error measured."""
        log.info("Trying a repair")
        parameters = replace(draft.parameters, **changes)
        onnx = write_qdq(draft.model.onnx, self._rules, parameters, draft.model.kept_in_float)
        return replace(draft, parameters=parameters, error=self._held_back.error_of(onnx))

    def _better(self, name: str, before: Draft, after: Draft, limit: float = 1, tensors: Sequence[str] = ()) -> Draft:
        """Record a repair, and return the draft to go on with."""
        kept = after.error < limit * before.error
        self._repairs.append(
            Repair(name=name, tensors=list(tensors), error_before=before.error, error_after=after.error, kept=kept)
        )
        return after if kept else before
