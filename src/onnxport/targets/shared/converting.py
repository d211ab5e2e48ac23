"""What the targets share that hand an ONNX graph to a vendor's converter."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import mkdtemp
from typing import ClassVar, TypeVar

import onnx_ir as ir

from onnxport.core.job import Job, Missing, Pass
from onnxport.core.messages import install_extra
from onnxport.core.model import Model
from onnxport.core.names import note_source_names
from onnxport.core.records import ChipResult, Cost, Finding, Findings
from onnxport.core.running import Sample
from onnxport.core.target import Artifacts, CheckingTarget, Scheme
from onnxport.data.generated import generate_samples
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.onnx import read_onnx, write_onnx
from onnxport.options.dense import ShapeOptions
from onnxport.options.targets import ChipOptions, RewriteOptions
from onnxport.passes.branches import EMPTY_UNFIT_BRANCHES, INLINE_BRANCHES
from onnxport.passes.constants import static_shape
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.domains import input_domains
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.inputs import BAKE_NORMALIZATION, DROP_UNUSED_INPUTS
from onnxport.passes.macs import count_macs
from onnxport.passes.precision.formats import already_quantized
from onnxport.passes.precision.magnitudes import SCALE_MAGNITUDES
from onnxport.passes.simplify import Simplifier
from onnxport.passes.standard import check_rewrite_options, standard_passes
from onnxport.precision import Precision
from onnxport.runners.worker import WorkerTimedOut
from onnxport.targets.shared.bisection import first_wrong_node, with_node

T = TypeVar("T")
AnyOptions = TypeVar("AnyOptions", bound=RewriteOptions)


class ConverterTarget(CheckingTarget[AnyOptions]):
    """A target that hands a graph of standard ONNX to a vendor's converter.

    A subclass implements `convert` and `load`. It gets the rewrites, `check`, and the search for a node that fails.
    """

    newest_opset: ClassVar[int]
    default_opset: ClassVar[int | None] = None
    """Without one, a model keeps its opset unless that is too new."""
    passes_after_opset: ClassVar[tuple[Pass, ...]] = (INLINE_BRANCHES,)
    """What they leave is simplified again."""
    optional_passes: ClassVar[tuple[str, ...]] = ()
    """Its own rewrites that --skip-pass may name."""
    trial_caveat: ClassVar[str] = "Only an export compares its answers."

    @abstractmethod
    def convert(
        self,
        model: Model,
        options: AnyOptions,
        job: Job,
        folder: Path,
        precision: Precision,
        calibration: Sequence[Sample] = (),
    ) -> Artifacts:
        """Write the model into `folder`, in this number format."""

    def first_passes(self, options: AnyOptions) -> Iterable[Pass]:
        """The rewrites that come before simplification."""
        return (EXPAND_CONTRIB,)

    def last_passes(self, options: AnyOptions) -> Iterable[Pass]:
        """The rewrites around the converter's quirks. Nothing simplifies them away again."""
        return ()

    def require_toolchain(self, options: AnyOptions) -> None:
        """Raise if the chip is unknown, or the vendor's tools are not installed."""
        require(self.missing())

    def precisions_on_chip(self, options: AnyOptions) -> Sequence[Precision]:
        """Return the number formats that the chosen chip has. The first is the one that `check` tries."""
        return self.precisions

    def validate(self, options: AnyOptions) -> None:
        check_rewrite_options(options, self.name, self.newest_opset, self.optional_passes)
        self.require_toolchain(options)

    def passes(self, options: AnyOptions, job: Job) -> Iterator[Pass]:
        yield from self.first_passes(options)
        yield from standard_passes(options, job, default_opset=self.default_opset, newest_opset=self.newest_opset)
        changes = len(job.changes)
        yield from self.passes_after_opset
        if options.simplify and len(job.changes) > changes:
            yield from Simplifier(job, options.skip_pass).passes()
        if options.bake_normalization:
            yield BAKE_NORMALIZATION
        if job.constraints.reduced_precision and not job.constraints.may_quantize:
            yield SCALE_MAGNITUDES
        yield DROP_UNUSED_INPUTS
        yield from self.last_passes(options)

    def compile(self, model: Model, options: AnyOptions, job: Job, folder: Path) -> Artifacts:
        return self.convert(model, options, job, folder, self.precisions[0])

    def scheme(self, model: Model, options: AnyOptions, job: Job, precision: Precision) -> Scheme:
        """The scheme that is just `convert` in this number format."""

        def build(folder: Path, calibration: Sequence[Sample]) -> Artifacts:
            return self.convert(model, options, job, folder, precision, calibration)

        return Scheme(str(precision), precision, build)

    def explain_difference(self, model: Model, options: AnyOptions, job: Job, sample: Sample) -> str | None:
        def build(part: Model) -> Artifacts:
            return self.compile(part, options, job, Path(mkdtemp(dir=job.scratch)))

        return first_wrong_node(build, self.precisions[0], model, job, sample)

    def check(self, path: Path, options: AnyOptions, shapes: ShapeOptions, job: Job) -> Findings:
        self.require_toolchain(options)
        model = Model.of(read_onnx(path).model)
        note_source_names(model)
        chip = options.select(ChipOptions).chip
        if any(node.op_type == "EPContext" for node in model.onnx.graph):
            raise OnnxportError(f"{path.name} is compiled already.", "Name the ONNX file that it was made from.")
        available = self.precisions_on_chip(options)
        precision = options.named_precision or available[0]
        row = ChipResult(chip=chip, precision=precision)
        if precision not in available:
            finding = Finding(problem=f"The {chip} has no {precision}.", remedy=f"Use --precision {available[0]}.")
            return Findings(
                target=self.name, basis=f"Nothing was built for the {chip}.", findings=[finding], chips=[row]
            )
        try:
            if fix_shapes(model, shapes.shape, job):
                EMPTY_UNFIT_BRANCHES.run(model, job)
            row.precision, row.cost, findings = self.trial_build(model, options, job, precision)
        except RunError as error:
            findings = [Finding(problem=error.message, remedy=error.hint)]
        for doubt in job.doubts:
            findings.append(Finding(problem=doubt, remedy="An export is inconclusive until that is fixed."))
        basis = f"{path.name} went through a trial {row.precision} build. {self.trial_caveat}"
        return Findings(target=self.name, basis=basis, findings=findings, chips=[row])

    def trial_build(
        self, model: Model, options: AnyOptions, job: Job, precision: Precision
    ) -> tuple[Precision, Cost | None, list[Finding]]:
        """Build the model for `check`. Gives the format that it really has, its cost and the findings."""
        artifacts = self.trial_artifacts(model, options, job, precision)
        return artifacts.precision or precision, artifacts.cost, []

    def trial_artifacts(self, model: Model, options: AnyOptions, job: Job, precision: Precision) -> Artifacts:
        """Rewrite and build. Whether a format builds does not depend on the samples, so a generated one calibrates."""
        generated = generate_samples(model.interface().inputs, input_domains(model))
        for step in self.passes(options, job):
            step.run(model, job)
        calibration = [sample for sample in generated if not sample.extreme][:1]
        return self.convert(model, options, job, Path(mkdtemp(dir=job.scratch)), precision, calibration)


def _refuse_quantized(model: Model, job: Job) -> None:
    if cause := already_quantized(model.onnx):
        raise OnnxportError(
            f"{cause} This build for {job.constraints.target} starts from a float model.",
            "Export it with --dequantize to turn it back into one, or start from the float model.",
        )


REFUSE_QUANTIZED = Pass("check-quantized", _refuse_quantized)


def converted(model: Model, job: Job, folder: Path, convert: Callable[[ir.Model, Path], T]) -> T:
    """Call `convert` with the graph and `folder`. If it fails, the error names the first node that it cannot take."""
    try:
        return convert(model.onnx, folder)
    except WorkerTimedOut:  # Each step of a bisection could take as long.
        raise
    except RunError as error:
        raise with_node(error, model, lambda part: convert(part, Path(mkdtemp(dir=job.scratch)))) from None


def scratch_file(onnx: ir.Model, job: Job) -> str:
    """Write the graph into a new scratch folder, and return its absolute path."""
    path = Path(mkdtemp(dir=job.scratch), "model.onnx").absolute()
    write_onnx(onnx, path)
    return str(path)


def counted_cost(model: Model, files: Iterable[Path], runtime: str) -> Cost:
    """Return the file size and the multiply-accumulates, for a runtime that reports neither memory nor cycles."""
    is_static = all(static_shape(value) is not None for value in model.onnx.graph.inputs)
    counted = "onnxport counted the multiply-accumulates in the ONNX graph."
    return Cost(
        basis=f"{runtime} gives no memory or cycles on a PC. "
        + (counted if is_static else "The multiply-accumulates depend on the size of the input: fix it with --shape."),
        file_size=sum(file.stat().st_size for file in files),
        macs=count_macs(model.onnx) if is_static else None,
    )


def missing_from_extra(extra: str, *packages: str) -> list[Missing]:
    """Return which of the `packages` of an extra are not installed.

    It asks the metadata, since importing some of these packages sends telemetry.
    """
    lacking = []
    for package in packages:
        try:
            version(package)
        except PackageNotFoundError:
            lacking.append(package)
    return [Missing(" and ".join(lacking), install_extra(extra))] if lacking else []


def require(missing: Sequence[Missing]) -> None:
    """Raise if anything is missing."""
    if missing:
        raise OnnxportError(f"This needs {missing[0].what}, and that is not installed.", f"Run: {missing[0].command}")
