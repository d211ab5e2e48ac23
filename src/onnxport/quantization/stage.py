"""What a target uses of the quantiser: QDQ graphs, and the schemes that compile them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.records import Quantization
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, MixedSchemes, Scheme
from onnxport.errors import OnnxportError
from onnxport.passes.observe import scratch_runner
from onnxport.passes.opset import convert_opset
from onnxport.passes.precision.formats import computes_in_half
from onnxport.passes.precision.half import to_full
from onnxport.passes.precision.ranges import joins_tensors, measure_ranges, warn_of_mixed_scales
from onnxport.precision import Precision
from onnxport.quantization.draft import Draft
from onnxport.quantization.explanation import with_source_names
from onnxport.quantization.mixed import Mix, mixes_of
from onnxport.quantization.qdq import write_qdq
from onnxport.quantization.quantizer import quantize, would_keep_all
from onnxport.quantization.rules import QuantizationRules, Rounding

PER_CHANNEL_OPSET = 13
_ERROR_STEP = 0.75
"""The search tries mixes whose squared errors are at least this far apart."""
_MAX_WIDE_CYCLES = 0.8
_SAMPLES_FOR_A_WARNING = 8


@dataclass(frozen=True)
class Quantized:
    onnx: ir.Model
    """The QDQ graph. It has the inputs and the outputs of the float one."""
    record: Quantization


Compile = Callable[[Quantized, Path], Artifacts]
"""Writes a target's files for a QDQ graph into a folder."""


class Stage:
    """Quantises one model of one graph under a runtime's rules. It calibrates on the first samples given."""

    def __init__(self, model: Model, rules: QuantizationRules, job: Job) -> None:
        self._model, self._rules, self._job = model, rules, job
        self._results: dict[float, tuple[Draft, Quantization]] = {}
        self._mixes: list[Mix] = []

    def quantized(self, samples: Sequence[Sample], wide_layers: int = 0) -> Quantized:
        """Return the QDQ graph, with the smallest mix that leaves `wide_layers` layers in float, or the widest."""
        draft, record = self._calibrated(samples, is_mixed=bool(wide_layers))
        in_float = set(draft.model.kept_in_float)
        if wide_layers:
            mixes, count = self._all_mixes(samples), len(draft.placement.layers)
            if not mixes or wide_layers >= count:
                raise OnnxportError(
                    f"With {wide_layers} layers kept in higher precision, none would be {self._rules.precision}.",
                    f"Choose an N below {count}." if mixes else f"Use --recipe {self._rules.precision}.",
                )
            mix = [each for each in mixes if len(each.layers) >= wide_layers][:1] or mixes[-1:]
            in_float.update(mix[0].nodes)
            record = record.model_copy(update={"wide_layers": mix[0].layers})
        return Quantized(write_qdq(draft.model.onnx, self._rules, draft.parameters, in_float), record)

    def repaired(self, samples: Sequence[Sample]) -> Quantized:
        """Return the float graph after the exact repairs, for a vendor's tool that chooses the scales itself."""
        draft, record = self._calibrated(samples)
        return Quantized(draft.model.onnx, record)

    def scheme(self, compile_qdq: Compile, wide_layers: int = 0) -> Scheme:
        """Return the scheme that is named after the precision, or `int8-keep-N` with N `wide_layers`."""
        precision = self._rules.precision

        def build(folder: Path, samples: Sequence[Sample]) -> Artifacts:
            quantized = self.quantized(samples, wide_layers)
            self._warn_of_mixed_scales(self._calibrated(samples, is_mixed=bool(wide_layers))[0].model, samples)
            return replace(
                compile_qdq(quantized, folder), quantization=with_source_names(quantized.record, quantized.onnx.graph)
            )

        name = MixedSchemes.name_of(precision, wide_layers) if wide_layers else str(precision)
        return Scheme(name, precision, build, mixed=bool(wide_layers))

    def mixed_schemes(self, compile_qdq: Compile) -> MixedSchemes:
        return MixedSchemes(self._rules.precision, partial(self.scheme, compile_qdq), self._counts, self._simulated)

    def _warn_of_mixed_scales(self, model: Model, samples: Sequence[Sample]) -> None:
        rounds_outputs = self._rules.rounding is not Rounding.INSIDE_LAYERS
        if rounds_outputs and self._rules.activation_type.bitwidth == 8 and joins_tensors(model.onnx):
            ranges = measure_ranges(model.onnx, model.interface().inputs, samples[:_SAMPLES_FOR_A_WARNING], self._job)
            warn_of_mixed_scales(model.onnx, ranges, self._job)

    def _counts(self, samples: Sequence[Sample]) -> list[int]:
        counts: list[int] = []
        error_share = 1.0
        for mix in self._all_mixes(samples):
            # With a third of the weights at four bytes, fp16 is as small.
            is_large = self._rules.wide_format is Precision.FP32 and 3 * mix.weight_share >= 1
            if is_large or mix.cycle_share > _MAX_WIDE_CYCLES:
                break
            if mix.error_share <= _ERROR_STEP * error_share and len(mix.layers) > max(counts, default=0):
                counts.append(len(mix.layers))
                error_share = mix.error_share
        return counts

    def _simulated(self, wide_layers: int, samples: Sequence[Sample]) -> Candidate:
        interface = self._model.interface()
        runner = scratch_runner(self.quantized(samples, wide_layers).onnx, self._job).through(interface)
        return Candidate(f"{wide_layers} wide layers", runner, self._rules.precision, interface=interface)

    def _all_mixes(self, samples: Sequence[Sample]) -> list[Mix]:
        draft = self._calibrated(samples, is_mixed=True)[0]
        if not self._mixes and draft.placement.layers:
            # Of the mixes with the same layers, the last also widens what lies between them.
            by_count = {len(mix.layers): mix for mix in mixes_of(draft)}
            self._mixes = [mix for count, mix in by_count.items() if 0 < count < len(draft.placement.layers)]
        return self._mixes

    def _calibrated(self, samples: Sequence[Sample], *, is_mixed: bool = False) -> tuple[Draft, Quantization]:
        rules = self._rules
        if is_mixed and rules.price_in_a_mix:
            plain = self._results.get(rules.price_of_layers)
            rules = replace(rules, price_of_layers=rules.price_in_a_mix)
            if plain and would_keep_all(plain[1], rules):
                return plain
        if rules.price_of_layers not in self._results:
            model = self._model.clone()
            if computes_in_half(model.onnx):
                to_full(model.onnx)
            if model.onnx.opset_imports.get("", 0) < PER_CHANNEL_OPSET:
                convert_opset(model, PER_CHANNEL_OPSET)
            self._results[rules.price_of_layers] = quantize(model, rules, samples, self._job)
        return self._results[rules.price_of_layers]
