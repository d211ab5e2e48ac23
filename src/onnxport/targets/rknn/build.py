"""Building a .rknn file, in each of the number formats that its chip has."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.messages import layer_text, some_of
from onnxport.core.model import Model
from onnxport.core.running import Runner, Sample
from onnxport.core.target import Artifacts, MixedSchemes, Scheme
from onnxport.errors import RunError
from onnxport.passes.observe import scratch_runner
from onnxport.passes.precision.ranges import feeds_of, joins_tensors, measure_ranges, warn_of_mixed_scales
from onnxport.precision import Precision
from onnxport.processing import Tensors
from onnxport.program import Program
from onnxport.program.statements import execute, statements_of
from onnxport.quantization.stage import Quantized, Stage
from onnxport.targets.onnx_file import onnx_candidate
from onnxport.targets.rknn.before_qdq import ready_for_qdq
from onnxport.targets.rknn.build_log import Compiled, cost_of
from onnxport.targets.rknn.chips import FP16_CHIPS, LITE_CHIPS, runtime_advice
from onnxport.targets.rknn.compiler import Compiler, report_findings
from onnxport.targets.rknn.details import QUANTIZERS, Details, Quantizer, calibration_file, onnx_file
from onnxport.targets.rknn.environment import PACKAGE
from onnxport.targets.rknn.options import RknnOptions
from onnxport.targets.rknn.qdq import rules_for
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
        self._networks = [_Network(each, f"{options.name}.encoder.rknn", options, job) for each in encoders]
        self._networks.append(_Network(last, f"{options.name}.rknn", options, job))

    def build(self, folder: Path, samples: Sequence[Sample], quantizer: Quantizer | None = None) -> Artifacts:
        """Write the files into `folder`, which the toolkit calibrates on `samples`.

        Without a quantiser, the build is in fp16 or has the scales of the source.
        """
        parts, samples = self._build_encoders(folder, samples, quantizer)
        details = self._networks[-1].build(folder, quantizer, samples)
        return self._artifacts(folder, details, parts, bool(quantizer and quantizer.mixed))

    def own_schemes(self) -> tuple[Scheme, MixedSchemes | None]:
        """Return the int8 scheme of onnxport's quantiser, and its mixed ones if the chip and the model allow those."""
        main, rules = self._networks[-1], rules_for(self._chip)
        stage = Stage(ready_for_qdq(main.model), rules, self._job)

        def compile_qdq(parts: list[Details], quantized: Quantized, folder: Path) -> Artifacts:
            return self._artifacts(folder, main.build_qdq(folder, quantized), parts, bool(quantized.record.wide_layers))

        def build(folder: Path, samples: Sequence[Sample]) -> Artifacts | None:
            parts, samples = self._build_encoders(folder, samples, QUANTIZERS["int8-toolkit"])
            return stage.scheme(partial(compile_qdq, parts)).build(folder, samples)

        has_mixed = rules.wide_format and len(self._networks) == 1
        mixed = stage.mixed_schemes(partial(compile_qdq, [])) if has_mixed else None
        return Scheme("int8", Precision.INT8, build), mixed

    def _build_encoders(
        self, folder: Path, samples: Sequence[Sample], quantizer: Quantizer | None
    ) -> tuple[list[Details], Sequence[Sample]]:
        """Build the networks before the last. Return their details, and the samples that the last one gets."""
        parts = []
        for network in self._networks[:-1]:
            # An encoder takes metres beside centimetres, which one int8 scale cannot hold.
            parts.append(network.build(folder, None if self._chip in FP16_CHIPS else quantizer, samples))
            samples = [replace(each, content=partial(network.values_after, each)) for each in samples]
        return parts, samples

    def _artifacts(self, folder: Path, details: Details, parts: list[Details], is_mixed: bool) -> Artifacts:
        """Describe the last build. `details` are those of the main file, and `parts` those of the others."""
        job, main = self._job, self._networks[-1]
        compiled = [network.compiled for network in self._networks]
        (folder / LOG_NAME).write_text("".join(each.log for each in compiled), encoding="utf-8")
        for part in parts:
            details.layers += part.layers
            details.cpu_operators = part.cpu_operators + details.cpu_operators
            details.compiler_errors = part.compiler_errors + details.compiler_errors
            details.disabled_rules = list(dict.fromkeys(part.disabled_rules + details.disabled_rules))
        report_findings(details, job)
        if details.float_layers and not is_mixed:
            counts = Counter(layer.operator for layer in details.float_layers)
            listed = ", ".join(f"{count} {operator}" for operator, count in counts.items())
            job.warn(f"The build is not wholly int8. The compiler keeps these layers in a float format: {listed}.")

        program = Program.chain({network.file: network.device for network in self._networks})
        program = program.with_networks({onnx_file(network.file): network.onnx for network in self._networks})
        if details.qdq:
            program = program.with_networks({details.qdq: main.onnx})
        is_int8 = details.is_quantized
        simulator = simulated(
            program, {network.file: network.toolkit for network in self._networks}, main.file, is_int8
        )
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
        main = self._networks[-1]
        advice = []
        if details.mean_values:
            advice.append(f"Do not normalise the pixels: {main.file} applies the mean and std itself.")
        if details.is_quantized:
            advice.append(_FLOAT_OUTPUTS if details.chip in LITE_CHIPS else _ZERO_COPY.format(chip=details.chip))
            in_fp16 = [network for network, part in zip(self._networks, parts, strict=False) if not part.calibration]
            advice += [f"{network.file} stays in fp16." for network in in_fp16]
        advice.append(runtime_advice(details.chip, main.toolkit.version))
        for name in [part.calibration for part in (*parts, details) if part.calibration]:
            advice.append(f"{name}, in the private folder, holds your calibration samples for `run` and `eval`.")
        return advice


class _Network(Compiler):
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

    def build_qdq(self, folder: Path, quantized: Quantized) -> Details:
        """Build a QDQ graph. Raises if the compiler leaves a convolution of a wholly int8 graph in fp16."""
        details, self.compiled = self.compile(folder / self.file, qdq=quantized.onnx)
        in_fp16 = (layer for layer in details.float_layers if layer.operator.startswith("Conv"))
        convolutions = [*dict.fromkeys(layer_text(layer.operator, layer.name) for layer in in_fp16)]
        if convolutions and not quantized.record.wide_layers:
            raise RunError(
                f"This build is not int8: the compiler left these layers in fp16: {some_of(convolutions)}.",
                log=self.toolkit.worker.log,
            )
        return details

    def _calibration_subset(self, samples: Sequence[Sample], quantizer: Quantizer) -> Sequence[Sample]:
        """Pick evenly spaced samples, no more than the quantiser and the disk can take."""
        size = sum(math.prod(n for n in port.shape or () if isinstance(n, int)) for port in self.device.inputs)
        count = min(quantizer.max_samples or len(samples), max(_MAX_CALIBRATION_VALUES // size, 8))
        return samples[:: math.ceil(len(samples) / count)]

    def values_after(self, sample: Sample) -> Tensors:
        """Run this network in float, and return the values that the next network starts from."""
        with self._in_float.open() as run:
            return execute(statements_of(self.model.measured()), sample.values, lambda name, feeds: run(feeds))

    @cached_property
    def _in_float(self) -> Runner:
        return scratch_runner(self.model.onnx, self._job)
