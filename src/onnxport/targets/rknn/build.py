"""Building a .rknn file, in each of the number formats that its chip has."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from onnxport.core.errors import RunError
from onnxport.core.findings import grouped
from onnxport.core.interface import Interface
from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.progress import log
from onnxport.core.running import Runner, Sample, Tensors
from onnxport.core.stages import plan_stages
from onnxport.core.target import Built, QuantizationPlan, Scheme
from onnxport.formats.onnx import write_onnx
from onnxport.passes.observe import scratch_runner
from onnxport.passes.precision.ranges import feeds_of, measure_ranges, warn_of_mixed_scales
from onnxport.processing import run_calls
from onnxport.targets.onnx_file import chain_candidate
from onnxport.targets.rknn.build_log import Layer, compiler_errors
from onnxport.targets.rknn.calibration import add_fingerprint, calibration_inputs, write_calibration
from onnxport.targets.rknn.chips import CPU_LIST_VERSION, FP16_CHIPS, cpu_operators
from onnxport.targets.rknn.details import QUANTIZERS, Details, Quantizer, calibration_file, onnx_file
from onnxport.targets.rknn.environment import PACKAGE
from onnxport.targets.rknn.findings import error_finding
from onnxport.targets.rknn.inputs import device_interface, normalization_config
from onnxport.targets.rknn.toolkit import LOG_NAME, Toolkit, simulated, tensor_names

_MOST_CALIBRATION_VALUES = 1 << 28
"""The toolkit reads its samples from files, and one bird's-eye map can take 50 MB."""


def quantization_plan(model: Model, job: Job, calibration: Sequence[Sample]) -> QuantizationPlan:
    build = Builder(model, job, calibration).build
    schemes = [Scheme(name, "int8", partial(build, quantizer=each), each.mixed) for name, each in QUANTIZERS.items()]
    return QuantizationPlan([*schemes, Scheme("fp16", "fp16", build)] if job.options.chip in FP16_CHIPS else schemes)


class Builder:
    """One .rknn for each stage of the model. The last is the main file."""

    def __init__(self, model: Model, job: Job, calibration: Sequence[Sample] = ()) -> None:
        *encoders, last = model.stages()
        self._job, self._calibration = job, calibration
        self._stages = [_Stage(each, f"{job.options.name}.encoder.rknn", job) for each in encoders]
        self._stages.append(_Stage(last, f"{job.options.name}.rknn", job))

    def build(self, folder: Path, quantizer: Quantizer | None = None) -> Built:
        """In fp16 without a quantiser."""
        job, chip, samples, parts = self._job, str(self._job.options.chip), self._calibration, []
        for stage in self._stages[:-1]:
            # An encoder takes metres beside centimetres, which one int8 scale cannot hold.
            parts.append(stage.build(folder, None if chip in FP16_CHIPS else quantizer, samples))
            samples = [replace(each, content=partial(stage.values_after, each)) for each in samples]
        main = self._stages[-1]
        details = main.build(folder, quantizer, samples)
        (folder / LOG_NAME).write_text("".join(stage.toolkit.last_log for stage in self._stages), encoding="utf-8")
        for part in parts:
            details.layers += part.layers
            details.cpu_operators[:0], details.compiler_errors[:0] = part.cpu_operators, part.compiler_errors
        for warning in grouped([*map(error_finding, details.compiler_errors)]):
            job.warn(warning)
        _warn_of_placement(details.cpu_operators if details.layers else None, chip, job)

        sources = {onnx_file(stage.file): stage.onnx for stage in self._stages}
        simulator = simulated([(each.toolkit, each.device) for each in self._stages], main.file, bool(quantizer))
        return Built(
            main.file,
            main.device,
            [chain_candidate(folder, sources, onnx_file(main.file)), simulator],
            other_parts={stage.file: stage.device for stage in self._stages[:-1]},
            equivalents=sources,
            stages=[stage.file for stage in self._stages] if parts else [],
            details=details,
            versions={PACKAGE: main.toolkit.version},
            advice=self._advice(details, parts),
        )

    def _advice(self, details: Details, parts: list[Details]) -> list[str]:
        main, advice = self._stages[-1], []
        if details.mean_values:
            advice.append(f"Do not normalise the pixels: {main.file} applies the mean and std itself.")
        if details.calibration:
            advice.append("Ask the runtime for float outputs (want_float = 1), and leave pass_through off.")
            in_fp16 = [stage for stage, part in zip(self._stages, parts, strict=False) if not part.calibration]
            advice += [f"{stage.file} stays in fp16." for stage in in_fp16]
        advice.append(f"The board needs a runtime (librknnrt) that reads files of toolkit {main.toolkit.version}.")
        for name in filter(None, (part.calibration for part in (*parts, details))):
            advice.append(f"{name} holds your calibration samples, for `run` and `eval`. The board does not need it.")
        return advice


class _Stage:
    """Keeps one toolkit process for all the builds of its file."""

    def __init__(self, model: Model, file: str, job: Job) -> None:
        self._model, self.file, self._job = model, file, job
        self.onnx = model.interface()
        self.device = device_interface(self.onnx)
        self._toolkit: Toolkit | None = None
        self._ranges: dict[str, float] | None = None

    @property
    def toolkit(self) -> Toolkit:
        assert self._toolkit is not None
        return self._toolkit

    def build(self, folder: Path, quantizer: Quantizer | None, samples: Sequence[Sample]) -> Details:
        job, chip, inputs = self._job, str(self._job.options.chip), len(self.device.inputs)
        path, source, calibration = (folder / name(self.file) for name in (str, onnx_file, calibration_file))
        write_onnx(self._model.onnx, source)
        details, dataset = Details(chip=chip, **normalization_config(self.device)), None
        if quantizer:
            self._ranges = self._ranges or measure_ranges(
                self._model.onnx, feeds_of(self.onnx.inputs, samples[:8]), job
            )
            warn_of_mixed_scales(self._model.onnx, self._ranges, job)
            write_calibration(calibration, feeds_of(self.device.inputs, self._some_of(samples, quantizer)))
            details.calibration, dataset = calibration.name, calibration_inputs(calibration, inputs)
        if self._toolkit is None or not self._toolkit.worker.is_alive():
            log.info("Starting rknn-toolkit2")
            self._toolkit = Toolkit(job)
        log.info("Building for the %s", chip)
        layers = self.toolkit.build(source, path, details.config(), dataset, quantizer)
        _check_tensor_order(path, self.device, self.toolkit.worker.log)
        details.layers, details.cpu_operators = len(layers), [layer for layer in layers if layer.device != "NPU"]
        details.compiler_errors = compiler_errors(self.toolkit.last_log)
        if quantizer:
            add_fingerprint(calibration, self.toolkit.simulate(next(calibration_inputs(calibration, inputs))))
        return details

    def _some_of(self, samples: Sequence[Sample], quantizer: Quantizer) -> Sequence[Sample]:
        size = sum(math.prod(n for n in port.shape or () if isinstance(n, int)) for port in self.device.inputs)
        most = min(quantizer.most_samples or len(samples), max(_MOST_CALIBRATION_VALUES // size, 8))
        return samples[:: -(-len(samples) // most)]

    def values_after(self, sample: Sample) -> Tensors:
        """What the next stage starts from, in float."""
        (plan,) = plan_stages([self.onnx])
        known = run_calls(plan.before, sample.values)
        with self._in_float.open() as run:
            results = run({port: known[name] for port, name in plan.inputs.items()})
        return known | {name: results[port] for port, name in plan.outputs.items()}

    @cached_property
    def _in_float(self) -> Runner:
        return scratch_runner(self._model.onnx, self._job)


def _check_tensor_order(path: Path, device: Interface, log: Path) -> None:
    """The device binds tensors by position, and the simulator does not read the file."""
    expected = ([port.name for port in device.inputs], [port.name for port in device.outputs])
    found = tensor_names(path)
    if found is not None and found != expected:
        raise RunError(f"{path.name} has the inputs and outputs {found}, and the model has {expected}.", log=log)


def _warn_of_placement(off_npu: list[Layer] | None, chip: str, job: Job) -> None:
    if off_npu is None:
        job.warn("The toolkit printed no layer table, so it is unknown which operators run on the CPU.")
        return
    counts = Counter(layer.operator for layer in off_npu)
    if counts:
        job.warn(
            "These operators run on the CPU, not the NPU: " + ", ".join(f"{n} {op}" for op, n in counts.items()) + "."
        )
    if unlisted := sorted(counts.keys() - cpu_operators(chip)):
        job.warn(
            f"Rockchip's list of CPU operators for the {chip} (runtime {CPU_LIST_VERSION}) lacks "
            f'{", ".join(unlisted)}. The board may stop with "Unsupport CPU op", whatever the simulator says.'
        )
