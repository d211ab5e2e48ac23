"""Building a .rknn file, in each of the number formats that its chip has."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.running import Runner, Sample
from onnxport.core.target import Artifacts
from onnxport.passes.observe import scratch_runner
from onnxport.passes.precision.ranges import feeds_of, joins_tensors, measure_ranges, warn_of_mixed_scales
from onnxport.processing import Tensors
from onnxport.program import Program
from onnxport.program.statements import execute, statements_of
from onnxport.targets.onnx_file import onnx_candidate
from onnxport.targets.rknn.build_log import Compiled, cost_of
from onnxport.targets.rknn.chips import FP16_CHIPS, LITE_CHIPS, runtime_advice
from onnxport.targets.rknn.compiler import Compiler, report_findings
from onnxport.targets.rknn.details import Details, Quantizer, calibration_file, onnx_file
from onnxport.targets.rknn.environment import PACKAGE
from onnxport.targets.rknn.options import RknnOptions
from onnxport.targets.rknn.rebuild import add_fingerprint, calibration_inputs, write_calibration
from onnxport.targets.rknn.toolkit import LOG_NAME, simulated

_MAX_CALIBRATION_VALUES = 1 << 28
"""The toolkit reads its samples from files, and one bird's-eye map can take 50 MB."""
_FLOAT_OUTPUTS = "Ask the runtime for float outputs (want_float = 1), and leave pass_through off."
_ZERO_COPY = (
    "The {chip} has no float outputs: a program shares its buffers with the NPU, and unpacks and dequantises them. "
    "`onnxport code --language c` writes that program."
)


class Builder:
    """Builds one .rknn for each network of a chain. The last is the main file."""

    def __init__(self, model: Model, options: RknnOptions, job: Job) -> None:
        *encoders, last = map(model.part, model.program.order)
        self._job, self._chip = job, str(options.chip)
        self._stages = [_Stage(each, f"{options.name}.encoder.rknn", options, job) for each in encoders]
        self._stages.append(_Stage(last, f"{options.name}.rknn", options, job))

    def build(self, folder: Path, samples: Sequence[Sample], quantizer: Quantizer | None = None) -> Artifacts:
        """Write the files into `folder`, calibrated on `samples`.

        Without a quantiser, the build is in fp16 or has the scales of the source.
        """
        job, chip = self._job, self._chip
        parts = []
        for stage in self._stages[:-1]:
            # An encoder takes metres beside centimetres, which one int8 scale cannot hold.
            parts.append(stage.build(folder, None if chip in FP16_CHIPS else quantizer, samples))
            samples = [replace(each, content=partial(stage.values_after, each)) for each in samples]
        main = self._stages[-1]
        details = main.build(folder, quantizer, samples)
        compiled = [stage.compiled for stage in self._stages]
        (folder / LOG_NAME).write_text("".join(each.log for each in compiled), encoding="utf-8")
        for part in parts:
            details.layers += part.layers
            details.cpu_operators = part.cpu_operators + details.cpu_operators
            details.compiler_errors = part.compiler_errors + details.compiler_errors
            details.disabled_rules = list(dict.fromkeys(part.disabled_rules + details.disabled_rules))
        report_findings(details, job)

        program = Program.chain({stage.file: stage.device for stage in self._stages})
        program = program.with_networks({onnx_file(stage.file): stage.onnx for stage in self._stages})
        is_int8 = bool(quantizer) or details.source_scales
        simulator = simulated(program, {stage.file: stage.toolkit for stage in self._stages}, main.file, is_int8)
        return Artifacts(
            program,
            main.file,
            program.order,
            [onnx_candidate(folder, program.in_other_form(onnx_file), onnx_file(main.file)), simulator],
            details=details,
            versions={PACKAGE: main.toolkit.version},
            advice=self._advice(details, parts),
            precision=simulator.precision,
            cost=cost_of(compiled, job),
        )

    def _advice(self, details: Details, parts: list[Details]) -> list[str]:
        main = self._stages[-1]
        advice = []
        if details.mean_values:
            advice.append(f"Do not normalise the pixels: {main.file} applies the mean and std itself.")
        if details.calibration or details.source_scales:
            advice.append(_FLOAT_OUTPUTS if details.chip in LITE_CHIPS else _ZERO_COPY.format(chip=details.chip))
            in_fp16 = [stage for stage, part in zip(self._stages, parts, strict=False) if not part.calibration]
            advice += [f"{stage.file} stays in fp16." for stage in in_fp16]
        advice.append(runtime_advice(details.chip, main.toolkit.version))
        for name in [part.calibration for part in (*parts, details) if part.calibration]:
            advice.append(f"{name}, in the private folder, holds your calibration samples for `run` and `eval`.")
        return advice


class _Stage(Compiler):
    """A graph of the chain, which is calibrated on what the earlier ones give."""

    compiled: Compiled
    """The last build."""

    def __init__(self, model: Model, file: str, options: RknnOptions, job: Job) -> None:
        super().__init__(model, options, job)
        self.file, self.onnx = file, model.interface()
        self._ranges: dict[str, float] | None = None

    def build(self, folder: Path, quantizer: Quantizer | None, samples: Sequence[Sample]) -> Details:
        if quantizer is None:
            details, self.compiled = self.compile(folder / self.file)
            return details
        job, graph = self._job, self.model.onnx
        inputs = len(self.device.inputs)
        if joins_tensors(graph):
            self._ranges = self._ranges or measure_ranges(graph, self.onnx.inputs, samples[:8], job)
            warn_of_mixed_scales(graph, self._ranges, job)
        calibration = folder / calibration_file(self.file)
        write_calibration(calibration, feeds_of(self.device.inputs, self._calibration_subset(samples, quantizer)))
        details, self.compiled = self.compile(folder / self.file, calibration_inputs(calibration, inputs), quantizer)
        details.calibration = calibration.name
        add_fingerprint(calibration, self.toolkit.simulate(next(calibration_inputs(calibration, inputs))))
        return details

    def _calibration_subset(self, samples: Sequence[Sample], quantizer: Quantizer) -> Sequence[Sample]:
        """Pick evenly spaced samples, no more than the quantiser and the disk can take."""
        size = sum(math.prod(n for n in port.shape or () if isinstance(n, int)) for port in self.device.inputs)
        count = min(quantizer.max_samples or len(samples), max(_MAX_CALIBRATION_VALUES // size, 8))
        return samples[:: math.ceil(len(samples) / count)]

    def values_after(self, sample: Sample) -> Tensors:
        """Run this stage in float, and return the values that the next stage starts from."""
        with self._in_float.open() as run:
            return execute(statements_of(self.model.measured()), sample.values, lambda name, feeds: run(feeds))

    @cached_property
    def _in_float(self) -> Runner:
        return scratch_runner(self.model.onnx, self._job)
