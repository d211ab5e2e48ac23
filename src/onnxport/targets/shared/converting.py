"""What the targets share that hand one ONNX graph to a vendor's converter."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import mkdtemp
from typing import Protocol, TypeVar

import onnx_ir as ir

from onnxport.core.cost import Cost
from onnxport.core.findings import ChipResult, Finding, Findings
from onnxport.core.install import install_extra
from onnxport.core.job import Job, Missing, Pass
from onnxport.core.model import Model
from onnxport.core.options import Precision
from onnxport.core.running import Sample
from onnxport.core.target import Artifacts
from onnxport.data.generated import generate_samples
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.onnx import read_onnx, write_onnx
from onnxport.passes.bake import BAKE_NORMALIZATION
from onnxport.passes.constants import static_shape
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.domains import input_domains
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.inline_branches import INLINE_BRANCHES
from onnxport.passes.macs import count_macs
from onnxport.passes.plain_inputs import DROP_UNUSED_INPUTS
from onnxport.passes.precision.formats import already_quantized
from onnxport.passes.simplify import Simplifier
from onnxport.passes.standard import STANDARD_OPTIONS, standard_passes
from onnxport.passes.unfit_branches import EMPTY_UNFIT_BRANCHES
from onnxport.runners.worker import WorkerTimedOut
from onnxport.targets.shared.bisection import NOTE_SOURCE_TENSORS, with_node

T = TypeVar("T")
CONVERTER_OPTIONS = STANDARD_OPTIONS - {"meta"}


class Build(Protocol):
    def __call__(
        self, model: Model, job: Job, folder: Path, precision: Precision, calibration: Sequence[Sample] = ()
    ) -> Artifacts: ...


def converter_passes(job: Job, newest_opset: int, default_opset: int | None = None) -> Iterator[Pass]:
    yield from (NOTE_SOURCE_TENSORS, EXPAND_CONTRIB)
    yield from standard_passes(job, default_opset=default_opset, newest_opset=newest_opset)
    changes = len(job.changes)
    yield INLINE_BRANCHES
    if job.options.simplify and len(job.changes) > changes:
        yield from Simplifier(job).passes()
    if job.options.bake_normalization:
        yield BAKE_NORMALIZATION
    yield DROP_UNUSED_INPUTS


def refuse_quantized(model: Model, job: Job) -> None:
    if cause := already_quantized(model.onnx):
        raise OnnxportError(
            f"{cause} This build for {job.target} starts from a float model.",
            "Export it with --dequantize to turn it back into one, or start from the float model.",
        )


def converted(model: Model, job: Job, folder: Path, convert: Callable[[ir.Model, Path], T]) -> T:
    """What `convert` makes of the graph. If it fails, the error names the first node that it cannot take."""
    try:
        return convert(model.onnx, folder)
    except WorkerTimedOut:  # Each step of a bisection could take as long.
        raise
    except RunError as error:
        raise with_node(error, model, lambda part: convert(part, Path(mkdtemp(dir=job.scratch)))) from None


def scratch_file(onnx: ir.Model, job: Job) -> str:
    path = Path(mkdtemp(dir=job.scratch), "model.onnx").absolute()
    write_onnx(onnx, path)
    return str(path)


def counted_cost(model: Model, files: Iterable[Path], runtime: str) -> Cost:
    """For a runtime that reports neither memory nor cycles."""
    is_static = all(static_shape(value) is not None for value in model.onnx.graph.inputs)
    counted = "onnxport counted the multiply-accumulates in the ONNX graph."
    return Cost(
        basis=f"{runtime} gives no memory or cycles on a PC. "
        + (counted if is_static else "The multiply-accumulates depend on the size of the input: fix it with --shape."),
        file_size=sum(file.stat().st_size for file in files),
        macs=count_macs(model.onnx) if is_static else None,
    )


def trial_build(
    path: Path, job: Job, passes: Callable[[Job], Iterable[Pass]], build: Build, precision: Precision
) -> Findings:
    """`check`. Whether a quantised format builds does not depend on the samples, so a generated one calibrates."""
    model, row = Model.of(read_onnx(path).model), ChipResult(chip=job.options.chip, precision=precision)
    if any(node.op_type == "EPContext" for node in model.onnx.graph):
        raise OnnxportError(f"{path.name} is compiled already.", "Name the ONNX file that it was made from.")
    findings = []
    try:
        if fix_shapes(model, job):
            EMPTY_UNFIT_BRANCHES.run(model, job)
        generated = generate_samples(model.interface().inputs, input_domains(model))
        for step in passes(job):
            step.run(model, job)
        calibration = [sample for sample in generated if not sample.extreme][:1]
        artifacts = build(model, job, Path(mkdtemp(dir=job.scratch)), precision, calibration)
        row.precision, row.cost = artifacts.precision or precision, artifacts.cost
    except RunError as error:
        findings.append(Finding(problem=error.message, remedy=error.hint))
    findings += [
        Finding(problem=doubt, remedy="An export is inconclusive until that is mended.") for doubt in job.doubts
    ]
    basis = f"{path.name} went through a trial {row.precision} build. Only an export compares its answers."
    return Findings(target=job.target, basis=basis, findings=findings, chips=[row])


def missing_from_extra(extra: str, *packages: str) -> list[Missing]:
    """Asks the metadata, since importing some of these packages sends telemetry."""
    lacking = []
    for package in packages:
        try:
            version(package)
        except PackageNotFoundError:
            lacking.append(package)
    return [Missing(" and ".join(lacking), install_extra(extra))] if lacking else []


def require(missing: Sequence[Missing]) -> None:
    for each in missing:
        raise OnnxportError(f"This needs {each.what}, and that is not installed.", f"Run: {each.command}")
