"""Building a .rknn file, in each of the number formats that its chip has."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from onnxport.core.errors import RunError
from onnxport.core.findings import grouped
from onnxport.core.interface import Interface
from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.options import Precision
from onnxport.core.progress import log
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Built, QuantizationPlan, Scheme
from onnxport.formats.onnx import write_onnx
from onnxport.passes.precision.ranges import feeds_of, measure_ranges, warn_of_mixed_scales
from onnxport.targets.onnx_file import onnx_candidate
from onnxport.targets.rknn.build_log import Layer, compiler_errors
from onnxport.targets.rknn.calibration import add_fingerprint, calibration_inputs, write_calibration
from onnxport.targets.rknn.chips import CPU_LIST_VERSION, FP16_CHIPS, cpu_operators
from onnxport.targets.rknn.details import QUANTIZERS, Details, Quantizer
from onnxport.targets.rknn.environment import PACKAGE
from onnxport.targets.rknn.findings import error_finding
from onnxport.targets.rknn.inputs import device_interface, normalization_config
from onnxport.targets.rknn.toolkit import LOG_NAME, NO_BOARD, Toolkit, tensor_names


def quantization_plan(model: Model, job: Job, calibration: Sequence[Sample]) -> QuantizationPlan:
    build = Builder(model, job, calibration).build
    schemes = [Scheme(name, "int8", partial(build, quantizer=each), each.mixed) for name, each in QUANTIZERS.items()]
    return QuantizationPlan([*schemes, Scheme("fp16", "fp16", build)] if job.options.chip in FP16_CHIPS else schemes)


class Builder:
    """Keeps one toolkit process for all the builds of an export."""

    def __init__(self, model: Model, job: Job, calibration: Sequence[Sample] = ()) -> None:
        self._model, self._job, self._calibration = model, job, calibration
        self._onnx = model.interface()
        self._device = device_interface(self._onnx)
        self._toolkit: Toolkit | None = None

    def build(self, folder: Path, quantizer: Quantizer | None = None) -> Built:
        """In fp16 without a quantiser."""
        job, chip, inputs = self._job, str(self._job.options.chip), len(self._device.inputs)
        onnx_path, path, calibration = (
            folder / f"{job.options.name}.{end}" for end in ("onnx", "rknn", "calibration.npz")
        )
        write_onnx(self._model.onnx, onnx_path)
        details, dataset = Details(chip=chip, **normalization_config(self._device)), None
        if quantizer:
            warn_of_mixed_scales(self._model.onnx, self._ranges, job)
            samples = self._calibration[
                :: -(-len(self._calibration) // (quantizer.most_samples or len(self._calibration)))
            ]
            write_calibration(calibration, feeds_of(self._device.inputs, samples))
            details.calibration, dataset = calibration.name, calibration_inputs(calibration, inputs)
        if self._toolkit is None or not self._toolkit.worker.is_alive():
            log.info("Starting rknn-toolkit2")
            self._toolkit = Toolkit(job)
        toolkit = self._toolkit
        log.info("Building for the %s", chip)
        layers = toolkit.build(onnx_path, path, details.config(), dataset, quantizer)
        (folder / LOG_NAME).write_text(toolkit.last_log, encoding="utf-8")
        _check_tensor_order(path, self._device, toolkit.worker.log)
        details.layers, details.cpu_operators = len(layers), [layer for layer in layers if layer.device != "NPU"]
        details.compiler_errors = compiler_errors(toolkit.last_log)
        for warning in grouped([*map(error_finding, details.compiler_errors)]):
            job.warn(warning)
        _warn_of_placement(details.cpu_operators if layers else None, chip, job)

        advice = [f"The board needs a runtime (librknnrt) that reads files of toolkit {toolkit.version}."]
        if quantizer:
            add_fingerprint(calibration, toolkit.simulate(next(calibration_inputs(calibration, inputs))))
            advice.insert(0, "Ask the runtime for float outputs (want_float = 1), and leave pass_through off.")
            advice.append(
                f"{calibration.name} holds your calibration samples, for `run` and `eval`. The board does not need it."
            )
        if details.mean_values:
            advice.insert(0, f"Do not normalise the pixels: {path.name} applies the mean and std itself.")
        precision: Precision = "int8" if quantizer else "fp16"
        simulated = Candidate(
            path.name, toolkit.simulator(self._device), precision, interface=self._device, note=NO_BOARD
        )
        return Built(
            path.name,
            self._device,
            [onnx_candidate(onnx_path, self._onnx), simulated],
            equivalents={onnx_path.name: self._onnx},
            details=details,
            versions={PACKAGE: toolkit.version},
            advice=advice,
        )

    @cached_property
    def _ranges(self) -> dict[str, float]:
        return measure_ranges(self._model.onnx, feeds_of(self._onnx.inputs, self._calibration[:8]), self._job)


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
