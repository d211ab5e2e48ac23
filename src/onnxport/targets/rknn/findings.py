"""What a build shows of the board: where layers run, and the errors that the simulator hides."""

from pathlib import Path

import numpy as np

from onnxport.core.findings import Finding
from onnxport.core.interface import Input
from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.processing import Array
from onnxport.targets.rknn.build_log import CompilerError, Layer, compiler_errors
from onnxport.targets.rknn.chips import CPU_LIST_VERSION, INT8_ONLY_CHIPS, cpu_operators
from onnxport.targets.rknn.inputs import device_interface
from onnxport.targets.rknn.toolkit import Toolkit


def trial_findings(model: Model, onnx: Path, job: Job) -> list[Finding]:
    """A chip without fp16 gets an int8 build. Where layers run does not depend on what calibrated it."""
    chip, toolkit = str(job.options.chip), Toolkit(job)
    dataset = [[*map(_noise, device_interface(model.interface()).inputs)]] if chip in INT8_ONLY_CHIPS else None
    layers = toolkit.build(onnx, onnx.with_suffix(".rknn"), {"target_platform": chip}, dataset)
    findings = [error_finding(error) for error in compiler_errors(toolkit.last_log)]
    findings += [placement(layer, chip) for layer in layers if layer.device != "NPU"]
    if not layers:
        findings.append(Finding(problem="The toolkit printed no layer table.", remedy="Read its log with --verbose."))
    return findings


def _noise(port: Input) -> Array:
    shape = [size for size in port.shape or [] if isinstance(size, int)]
    return np.asarray(np.random.default_rng(0).random(shape)).astype(port.dtype or "float32")


def placement(layer: Layer, chip: str) -> Finding:
    problem = f"It runs on the {layer.device}."
    if layer.operator not in cpu_operators(chip):
        problem += (
            f" Rockchip's list of CPU operators (runtime {CPU_LIST_VERSION}) lacks it, so the board may refuse it."
        )
    remedy = "If it is near the end, cut it off with `onnxport export --outputs`."
    return Finding(node=layer.name, operator=layer.operator, problem=problem, remedy=remedy)


def error_finding(error: CompilerError) -> Finding:
    problem = (
        f'Rockchip\'s compiler logged {error.count} error(s) and built the model all the same: "{error.message}". '
        "The simulator does not show them, and the board may give wrong answers."
    )
    cause = "A size, kernel or stride is too large for a register of the NPU. " if "REGTASK" in error.message else ""
    remedy = "Test it on a board: `onnxport export --save-samples`, then `onnxport verify --device-outputs`."
    return Finding(problem=problem, remedy=cause + remedy)
