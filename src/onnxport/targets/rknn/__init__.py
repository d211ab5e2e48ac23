"""Rockchip's NPUs as a target, through rknn-toolkit2."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from onnxport.core.errors import RunError
from onnxport.core.findings import Finding, Findings
from onnxport.core.interface import Interface
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.progress import log
from onnxport.core.route import Built, Job, Pass, Target
from onnxport.core.running import Candidate, tasks_of
from onnxport.formats.onnx import read_onnx, write_onnx
from onnxport.passes.bake import BAKE_NORMALIZATION
from onnxport.passes.channels_first import CHANNELS_FIRST
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.metadata import SET_METADATA
from onnxport.passes.standard import STANDARD_OPTIONS, check_rewrite_options, standard_passes
from onnxport.targets.onnx_file import onnx_candidate
from onnxport.targets.rknn import environment
from onnxport.targets.rknn.build_log import Layer
from onnxport.targets.rknn.chips import CPU_LIST_VERSION, check_chip, cpu_operators
from onnxport.targets.rknn.inputs import (
    DROP_UNUSED_INPUTS,
    device_interface,
    normalization_config,
)
from onnxport.targets.rknn.quirks import SQUARE_AS_POWER
from onnxport.targets.rknn.toolkit import LOG_NAME, Toolkit, tensor_names

_NEWEST_OPSET = 19
_NO_BOARD = "The simulator ran the build that was saved: it cannot load the file itself. Nothing ran on a board."


def _check_options(job: Job) -> None:
    check_chip(job.options.chip)
    check_rewrite_options(job, _NEWEST_OPSET)
    environment.toolkit_python()


def _passes(job: Job) -> Iterator[Pass]:
    yield CHANNELS_FIRST
    yield from standard_passes(job, newest_opset=_NEWEST_OPSET)
    if job.options.bake_normalization:
        yield BAKE_NORMALIZATION
    yield from (DROP_UNUSED_INPUTS, SQUARE_AS_POWER.as_pass(), SET_METADATA)


def _build(model: Model, job: Job, folder: Path) -> Built:
    chip = check_chip(job.options.chip)
    onnx_path, path = (folder / f"{job.options.name}.{suffix}" for suffix in ("onnx", "rknn"))
    write_onnx(model.onnx, onnx_path)
    onnx = model.interface()
    device, normalization = device_interface(onnx), normalization_config(onnx)

    log.info("Starting rknn-toolkit2")
    toolkit = Toolkit(job)
    log.info("Building for the %s", chip)
    layers = toolkit.build(onnx_path, path, {"target_platform": chip, **normalization})
    (folder / LOG_NAME).write_text(toolkit.worker.output(), encoding="utf-8")
    _check_tensor_order(path, device, toolkit.worker.log)
    off_npu = [layer for layer in layers if layer.device != "NPU"]
    _warn_of_placement(off_npu if layers else None, chip, job)

    advice = [f"The board needs a runtime (librknnrt) that reads files of toolkit {toolkit.version}."]
    if normalization:
        advice.insert(0, f"Do not normalise the pixels: {path.name} applies the mean and std itself.")
    simulated = Candidate(path.name, toolkit.simulator(device), "fp16", tasks=tasks_of(device), note=_NO_BOARD)
    return Built(
        path.name,
        device,
        [onnx_candidate(onnx_path, onnx), simulated],
        companions={onnx_path.name: onnx},
        details={
            "chip": chip,
            **normalization,
            "layers": len(layers),
            "cpu_operators": [*map(asdict, off_npu)],
        },
        versions={"rknn-toolkit2": toolkit.version},
        advice=advice,
    )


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


def _check(path: Path, job: Job) -> Findings:
    _check_options(job)
    chip, model = check_chip(job.options.chip), Model.of(read_onnx(path).model)
    fix_shapes(model, job)
    basis = f"{path.name} went through a trial build for the {chip}. Nothing ran on a board."
    try:
        for step in _passes(job):
            step.run(model, job)
        write_onnx(model.onnx, job.scratch / "trial.onnx")
        layers = Toolkit(job).build(job.scratch / "trial.onnx", job.scratch / "trial.rknn", {"target_platform": chip})
    except RunError as error:
        return Findings(target="rknn", basis=basis, findings=[Finding(problem=error.message, remedy=error.hint)])
    findings = [_placement(layer, chip) for layer in layers if layer.device != "NPU"]
    if not layers:
        findings.append(Finding(problem="The toolkit printed no layer table.", remedy="Read its log with --verbose."))
    return Findings(target="rknn", basis=basis, findings=findings)


def _placement(layer: Layer, chip: str) -> Finding:
    problem, remedy = f"It runs on the {layer.device}.", "If it is near the end, cut it off with --outputs."
    if layer.operator not in cpu_operators(chip):
        problem += (
            f" Rockchip's list of CPU operators (runtime {CPU_LIST_VERSION}) lacks it, so the board may refuse it."
        )
    return Finding(node=layer.name, operator=layer.operator, problem=problem, remedy=remedy)


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    files = ", ".join(manifest.companions)
    job.warn(f"A saved .rknn cannot run on a PC, so {files} ran in place of {manifest.target.file}.")
    return [onnx_candidate(folder / file, interface) for file, interface in manifest.companions.items()]


TARGET = Target(
    name="rknn",
    options=STANDARD_OPTIONS | {"chip"},
    precisions=("fp16",),
    passes=_passes,
    build=_build,
    reopen=_reopen,
    static_shapes=True,
    check=_check,
    check_options=_check_options,
    missing=environment.missing,
)
