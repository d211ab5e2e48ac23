"""Rockchip's NPUs as a target, through rknn-toolkit2."""

from itertools import chain
from pathlib import Path

from onnxport.core.findings import ChipResult, Finding, Findings
from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.running import Candidate
from onnxport.core.target import Target
from onnxport.errors import RunError
from onnxport.formats.onnx import read_onnx
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.precision.formats import quantized_operators
from onnxport.passes.standard import STANDARD_OPTIONS, check_rewrite_options
from onnxport.passes.unfit_branches import EMPTY_UNFIT_BRANCHES
from onnxport.targets.onnx_file import chain_candidate
from onnxport.targets.rknn import environment
from onnxport.targets.rknn.build import Builder, quantization_plan
from onnxport.targets.rknn.chips import FORMATS, find_chip, require_format
from onnxport.targets.rknn.code import CODE
from onnxport.targets.rknn.compiler import Compiler
from onnxport.targets.rknn.cost import cost_of
from onnxport.targets.rknn.details import QUANTIZERS, Details, onnx_file, onnx_stages
from onnxport.targets.rknn.findings import findings_of, raise_doubts
from onnxport.targets.rknn.inputs import noise_dataset
from onnxport.targets.rknn.rebuild import rebuild
from onnxport.targets.rknn.rewriting import NEWEST_OPSET, passes
from onnxport.targets.rknn.settings import toolkit_settings


def _check_options(job: Job) -> None:
    options, chip = job.options, find_chip(job.options.chip)
    if quantizer := QUANTIZERS.get(options.recipe or ""):
        for number_format in quantizer.formats:
            require_format(chip, number_format)
    elif options.precision != "auto" and options.recipe in (None, "fp16"):
        require_format(chip, options.precision or "fp16")
    check_rewrite_options(job, NEWEST_OPSET)
    toolkit_settings(options.toolkit_option)
    environment.toolkit_python()


def _check(path: Path, job: Job) -> Findings:
    chip = find_chip(job.options.chip)
    environment.toolkit_python()
    model = Model.of(read_onnx(path).model)
    is_int8 = job.options.precision == "int8" or (not job.options.precision and "fp16" not in FORMATS[chip])
    row = ChipResult(chip=chip, precision="int8" if is_int8 else "fp16")
    if row.precision not in FORMATS[chip]:
        finding = Finding(problem=f"The {chip} has no {row.precision}.", remedy=f"Use --precision {FORMATS[chip][0]}.")
        return Findings(target="rknn", basis=f"Nothing was built for the {chip}.", findings=[finding], chips=[row])
    try:
        for step in chain([EMPTY_UNFIT_BRANCHES] if fix_shapes(model, job) else [], passes(job)):
            step.run(model, job)
        has_scales = bool(quantized_operators(model.onnx))
        dataset = noise_dataset(model) if is_int8 and not has_scales else None
        details, compiled = Compiler(model, job).compile(job.scratch / "model.rknn", dataset)
        row.precision, row.cost = "int8" if has_scales else row.precision, cost_of([compiled], job)
        findings = findings_of(details)
        if not details.layers:
            findings.append(
                Finding(problem="The toolkit printed no layer table.", remedy="Read its log with --verbose.")
            )
    except RunError as error:
        findings = [Finding(problem=error.message, remedy=error.hint)]
    basis = f"{path.name} went through a trial {row.precision} build. Nothing ran on a board."
    return Findings(target="rknn", basis=basis, findings=findings, chips=[row])


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    raise_doubts(manifest.target.details(Details), job)
    return [chain_candidate(folder, onnx_stages(manifest), onnx_file(str(manifest.target.file)))]


TARGET = Target(
    name="rknn",
    accepts=("dense graph", "pillar network"),
    options=STANDARD_OPTIONS | {"chip", "toolkit_option"},
    precisions=("fp16", "int8"),
    checked_in="Rockchip's simulator",
    passes=passes,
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
    findings=lambda manifest: findings_of(manifest.target.details(Details)),
    code=CODE,
)
