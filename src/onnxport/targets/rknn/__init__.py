"""Rockchip's NPUs as a target, through rknn-toolkit2."""

from collections.abc import Iterator
from pathlib import Path

from onnxport.core.errors import RunError
from onnxport.core.findings import Finding, Findings
from onnxport.core.job import Job, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.running import Candidate
from onnxport.core.target import Target
from onnxport.formats.onnx import read_onnx, write_onnx
from onnxport.passes.bake import BAKE_NORMALIZATION
from onnxport.passes.channels_first import CHANNELS_FIRST
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.metadata import SET_METADATA
from onnxport.passes.standard import STANDARD_OPTIONS, check_rewrite_options, standard_passes
from onnxport.targets.onnx_file import onnx_candidate
from onnxport.targets.rknn import environment
from onnxport.targets.rknn.build import Builder, quantization_plan
from onnxport.targets.rknn.build_log import Layer
from onnxport.targets.rknn.chips import CPU_LIST_VERSION, check_chip, cpu_operators
from onnxport.targets.rknn.code import snippets
from onnxport.targets.rknn.details import Details
from onnxport.targets.rknn.inputs import DROP_UNUSED_INPUTS
from onnxport.targets.rknn.quirks import SQUARE_AS_POWER
from onnxport.targets.rknn.rebuild import rebuild
from onnxport.targets.rknn.toolkit import Toolkit

_NEWEST_OPSET = 19


def _check_options(job: Job) -> None:
    check_chip(job.options.chip, job.options.precision in (None, "fp16") and not job.options.recipe)
    check_rewrite_options(job, _NEWEST_OPSET)
    environment.toolkit_python()


def _passes(job: Job) -> Iterator[Pass]:
    yield CHANNELS_FIRST
    yield from standard_passes(job, newest_opset=_NEWEST_OPSET)
    if job.options.bake_normalization:
        yield BAKE_NORMALIZATION
    yield from (DROP_UNUSED_INPUTS, SQUARE_AS_POWER.as_pass(), SET_METADATA)


def _check(path: Path, job: Job) -> Findings:
    _check_options(job)
    chip, model = str(job.options.chip), Model.of(read_onnx(path).model)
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


def _findings(manifest: Manifest) -> list[Finding]:
    details = manifest.target.details(Details)
    return [_placement(layer, details.chip) for layer in details.cpu_operators]


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    return [onnx_candidate(folder / file, interface) for file, interface in manifest.companions.items()]


TARGET = Target(
    name="rknn",
    accepts=("dense graph",),
    options=STANDARD_OPTIONS | {"chip"},
    precisions=("fp16", "int8"),
    passes=_passes,
    build=lambda model, job, folder: Builder(model, job).build(folder),
    quantization=quantization_plan,
    reopen=_reopen,
    rebuild=rebuild,
    static_shapes=True,
    check=_check,
    check_options=_check_options,
    missing=environment.missing,
    toolchain=environment.TOOLCHAIN,
    caveats=("Loading the saved file, which the simulator cannot do.",),
    findings=_findings,
    code=snippets,
)
