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
from onnxport.targets.onnx_file import chain_candidate
from onnxport.targets.rknn import environment
from onnxport.targets.rknn.build import Builder, quantization_plan
from onnxport.targets.rknn.chips import INT8_ONLY_CHIPS, check_chip
from onnxport.targets.rknn.code import snippets
from onnxport.targets.rknn.details import Details, onnx_file, onnx_stages
from onnxport.targets.rknn.findings import error_finding, placement, trial_findings
from onnxport.targets.rknn.inputs import DROP_UNUSED_INPUTS
from onnxport.targets.rknn.quirks import SQUARE_AS_POWER
from onnxport.targets.rknn.rebuild import rebuild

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
    check_chip(job.options.chip, needs_fp16=False)
    environment.toolkit_python()
    chip, model = str(job.options.chip), Model.of(read_onnx(path).model)
    fix_shapes(model, job)
    build = "trial int8 build" if chip in INT8_ONLY_CHIPS else "trial build"
    basis = f"{path.name} went through a {build} for the {chip}. Nothing ran on a board."
    try:
        for step in _passes(job):
            step.run(model, job)
        write_onnx(model.onnx, job.scratch / "trial.onnx")
        findings = trial_findings(model, job.scratch / "trial.onnx", job)
    except RunError as error:
        findings = [Finding(problem=error.message, remedy=error.hint)]
    return Findings(target="rknn", basis=basis, findings=findings)


def _findings(manifest: Manifest) -> list[Finding]:
    details = manifest.target.details(Details)
    placements = [placement(layer, details.chip) for layer in details.cpu_operators]
    return [*map(error_finding, details.compiler_errors), *placements]


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    return [chain_candidate(folder, onnx_stages(manifest), onnx_file(str(manifest.target.file)))]


TARGET = Target(
    name="rknn",
    accepts=("dense graph", "pillar network"),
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
