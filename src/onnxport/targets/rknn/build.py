"""Building a .rknn file, in each of the number formats that its chip has."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.errors import RunError
from onnxport.core.interface import Interface
from onnxport.core.ladder import Ladder, Recipe
from onnxport.core.model import Model
from onnxport.core.options import Precision
from onnxport.core.progress import log
from onnxport.core.route import Built, Job
from onnxport.core.running import Candidate, Sample, tasks_of
from onnxport.core.steps import Array
from onnxport.formats.onnx import write_onnx
from onnxport.passes.precision.ranges import feeds_of, measure_ranges, warn_of_mixed_scales
from onnxport.targets.onnx_file import onnx_candidate
from onnxport.targets.rknn.build_log import Layer
from onnxport.targets.rknn.chips import CPU_LIST_VERSION, FP16_CHIPS, cpu_operators
from onnxport.targets.rknn.inputs import device_interface, normalization_config
from onnxport.targets.rknn.toolkit import LOG_NAME, Toolkit, tensor_names

_NO_BOARD = "The simulator ran the build that was saved: it cannot load the file itself. Nothing ran on a board."
_SAMPLES_FOR_MMSE = 20
"""It takes about four seconds for each, on a small model."""


def ladder(model: Model, job: Job, calibration: Sequence[Sample]) -> Ladder:
    build = Builder(model, job, calibration).build
    recipes = [
        Recipe("int8", "int8", partial(build, "int8")),
        Recipe("hybrid-proposal", "int8", partial(build, "int8", method="proposal"), mixed=True),
        Recipe("int8-mmse", "int8", partial(build, "int8", quantized_algorithm="mmse")),
        *(
            Recipe(f"auto-hybrid-{at}", "int8", partial(build, "int8", method="auto", auto_hybrid_cos_thresh=at), True)
            for at in (0.99, 0.999, 0.9995)
        ),
        Recipe("int16", "int8", partial(build, "int8", quantized_dtype="w16a16i_dfp"), mixed=True),
    ]
    has_fp16 = job.options.chip in FP16_CHIPS
    return Ladder([*recipes, Recipe("fp16", "fp16", partial(build, "fp16"))] if has_fp16 else recipes)


class Builder:
    """Keeps one toolkit process for all the builds of an export."""

    def __init__(self, model: Model, job: Job, calibration: Sequence[Sample] = ()) -> None:
        self._model, self._job, self._calibration = model, job, calibration
        self._onnx = model.interface()
        self._device = device_interface(self._onnx)
        self._toolkit: Toolkit | None = None

    def build(self, precision: Precision, folder: Path, method: str = "plain", **settings: Any) -> Built:
        job, chip = self._job, str(self._job.options.chip)
        onnx_path, path = (folder / f"{job.options.name}.{suffix}" for suffix in ("onnx", "rknn"))
        write_onnx(self._model.onnx, onnx_path)
        normalization, dataset = normalization_config(self._onnx), None
        if precision == "int8":
            warn_of_mixed_scales(self._model.onnx, self._ranges, job)
            dataset = self._dataset(_SAMPLES_FOR_MMSE if "quantized_algorithm" in settings else None)
        if self._toolkit is None or not self._toolkit.worker.is_alive():
            log.info("Starting rknn-toolkit2")
            self._toolkit = Toolkit(job)
        toolkit = self._toolkit
        log.info("Building for the %s", chip)
        layers = toolkit.build(onnx_path, path, {"target_platform": chip, **normalization, **settings}, dataset, method)
        (folder / LOG_NAME).write_text(toolkit.last_log, encoding="utf-8")
        _check_tensor_order(path, self._device, toolkit.worker.log)
        off_npu = [layer for layer in layers if layer.device != "NPU"]
        _warn_of_placement(off_npu if layers else None, chip, job)

        advice = [f"The board needs a runtime (librknnrt) that reads files of toolkit {toolkit.version}."]
        if precision == "int8":
            advice.insert(0, "Ask the runtime for float outputs (want_float = 1), and leave pass_through off.")
        if normalization:
            advice.insert(0, f"Do not normalise the pixels: {path.name} applies the mean and std itself.")
        simulator, tasks = toolkit.simulator(self._device), tasks_of(self._device)
        return Built(
            path.name,
            self._device,
            [
                onnx_candidate(onnx_path, self._onnx),
                Candidate(path.name, simulator, precision, tasks=tasks, note=_NO_BOARD),
            ],
            companions={onnx_path.name: self._onnx},
            details={"chip": chip, **normalization, "layers": len(layers), "cpu_operators": [*map(asdict, off_npu)]},
            versions={"rknn-toolkit2": toolkit.version},
            advice=advice,
        )

    @cached_property
    def _ranges(self) -> dict[str, float]:
        return measure_ranges(self._model.onnx, feeds_of(self._onnx.inputs, self._calibration[:8]), self._job)

    def _dataset(self, most: int | None) -> list[list[Array]]:
        """Calibration wants raw pixels as inference does, but in NCHW where inference wants NHWC."""
        samples = self._calibration[:: -(-len(self._calibration) // most) if most else 1]
        return [
            [np.ascontiguousarray(x.transpose(0, 3, 1, 2) if x.ndim == 4 else x) for x in feed.values()]
            for feed in feeds_of(self._device.inputs, samples)
        ]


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
