"""Kneron's NPUs as a target: an ONNX file that is ready for their toolchain, which does not run here."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from onnxport.core.findings import Finding, Findings, grouped
from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.target import Artifacts, Target
from onnxport.errors import OnnxportError
from onnxport.formats.onnx import read_onnx, write_onnx
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.standard import STANDARD_OPTIONS, check_rewrite_options
from onnxport.processing import ChannelOrder
from onnxport.program.ports import optional
from onnxport.targets.kneron.bake import PIXEL_OFFSET, bake
from onnxport.targets.kneron.chips import Chip, find_chip
from onnxport.targets.kneron.code import CODE
from onnxport.targets.kneron.findings import OPSETS, faulty_nodes, findings_of, megabytes_at_8_bits
from onnxport.targets.kneron.passes import kneron_passes
from onnxport.targets.onnx_file import onnx_candidate, reopen_onnx


class _Details(BaseModel):
    chip: str
    opset: int | None
    pixel_offset: int | None = optional()
    channel_order: str | None = optional()
    findings: list[Finding] = []
    megabytes_at_8_bits: float = 0


def _check_options(job: Job) -> None:
    find_chip(job.options.chip)
    check_rewrite_options(job, OPSETS[-1])
    job.reduced_precision = (
        True  # The file is fp32, but Kneron's compiler quantises it. So a detector's head is cut off.
    )


def _next_step(chip: Chip, file: str) -> str:
    return (
        f"Kneron's compiler did not run. In their toolchain, pass {file} through kneronnxopt.optimize, then "
        f'ktc.ModelConfig(..., "{chip.name[2:]}", onnx_model=...), its analysis() and ktc.compile(). '
        "For a detector, give analysis() percentage=1.0 and percentage_16b=1.0, or it clips the highest scores."
    )


def _build(model: Model, job: Job, folder: Path) -> Artifacts:
    if model.unfit_for_int8:
        raise OnnxportError(model.unfit_for_int8[0], "End the graph where boxes and scores are apart, with --outputs.")
    chip, name = find_chip(job.options.chip), job.options.name
    details = _Details(chip=chip.name, opset=model.onnx.opset_imports.get(""))
    advice, unbaked = [_next_step(chip, f"{name}.onnx")], {}
    if job.options.bake_normalization:
        write_onnx(model.onnx, folder / f"{name}.unbaked.onnx")
        unbaked[f"{name}.unbaked.onnx"] = model.interface()
        job.record("bake-normalization", bake(model))
        order = next(step.order for port in model.inputs for step in port.preprocess if isinstance(step, ChannelOrder))
        details.pixel_offset, details.channel_order = PIXEL_OFFSET, order
        advice.insert(0, f"{name}.onnx takes {order.upper()} pixels minus {PIXEL_OFFSET}, for calibration too.")
    write_onnx(model.onnx, folder / f"{name}.onnx")

    findings = findings_of(model.onnx, chip)
    for line in grouped(findings):
        job.warn(line)
    details.findings, details.megabytes_at_8_bits = findings, megabytes_at_8_bits(model.onnx)
    interfaces = {f"{name}.onnx": model.interface(), **unbaked}
    candidates = [onnx_candidate(folder / file, interface) for file, interface in interfaces.items()]
    return Artifacts(f"{name}.onnx", model.interface(), candidates, equivalents=unbaked, details=details, advice=advice)


def _check(path: Path, job: Job) -> Findings:
    chip, model = find_chip(job.options.chip), Model.of(read_onnx(path).model)
    fix_shapes(model, replace(job, static_shapes=False))
    infer_shapes(model.onnx)
    size = f"{megabytes_at_8_bits(model.onnx):.1f} MB at 8 bits" + (f", of {chip.megabytes}" if chip.megabytes else "")
    basis = f"{path.name} was checked against {chip.source}, for the {chip}. Its weights take {size}."
    findings = findings_of(model.onnx, chip, _mended_by_export(model, chip, job))
    return Findings(target="kneron", basis=f"{basis} {_next_step(chip, path.name)}", findings=findings)


def _mended_by_export(model: Model, chip: Chip, job: Job) -> set[str | None]:
    trial, job = model.clone(), replace(job, warnings=[], doubts=[])
    with suppress(OnnxportError):
        fix_shapes(trial, job)
        for step in kneron_passes(job):
            step.run(trial, job)
        before, after = ({node.outputs[0].name for node, _ in faulty_nodes(each.onnx, chip)} for each in (model, trial))
        # A node that an export writes out as several is mended only if all of those run.
        return {name for name in before if not any(f"{left}_".startswith(f"{name}_") for left in after)}
    return set()


TARGET = Target(
    name="kneron",
    accepts=("dense graph",),
    options=STANDARD_OPTIONS | {"chip"},
    precisions=("fp32",),
    checked_in="onnxruntime. Kneron's compiler does not run.",
    passes=kneron_passes,
    build=_build,
    reopen=reopen_onnx,
    static_shapes=True,
    check=_check,
    check_options=_check_options,
    caveats=("Kneron's compiler and its quantisation, which come after this file.",),
    findings=lambda manifest: manifest.target.details(_Details).findings,
    code=CODE,
)
