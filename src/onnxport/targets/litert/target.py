"""The LiteRT target: its rewrites, its rules for int8, and its schemes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import MAIN, Model
from onnxport.core.records import Cost, Finding
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, MixedSchemes, QuantizationPlan, Scheme
from onnxport.errors import OnnxportError
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.inputs import WIDEN
from onnxport.passes.precision.dequantize import TO_QDQ
from onnxport.passes.precision.formats import quantized_operators
from onnxport.passes.shapes import infer_shapes
from onnxport.precision import Precision
from onnxport.quantization.rules import QuantizationRules, Rounding
from onnxport.quantization.stage import Quantized, Stage
from onnxport.targets.litert import vela
from onnxport.targets.litert.build import Details, build, write_file
from onnxport.targets.litert.operators.activations import FIXED_GRIDS
from onnxport.targets.litert.options import LitertOptions
from onnxport.targets.litert.passes import LOWERING
from onnxport.targets.litert.passes.resizing import HALF_PIXEL
from onnxport.targets.litert.runtimes import CODE, LIBRARY, PACKAGE, candidates
from onnxport.targets.shared.converting import REFUSE_QUANTIZED, ConverterTarget, missing_from_extra, require

RULES = QuantizationRules(
    Rounding.EVERY_TENSOR,
    single_kernels=frozenset({"LayerNorm"}),
    fixed_ranges={name: grid.range for name, grid in FIXED_GRIDS.items()},
    keeps_scale=frozenset({"AveragePool", "GatherElements", "GatherND", "ReduceMax", "ReduceMin", "Resize", "TopK"}),
    channel_multiple=8,
    wide_format=Precision.FP32,
)
_INFER_SHAPES = Pass("infer-shapes", lambda model, job: infer_shapes(model.onnx))


def _refuse_dynamic(model: Model, job: Job) -> None:
    """LiteRT keeps a source's scales only where they are fixed."""
    if quantized_operators(model.onnx).keys() - {"DequantizeLinear"}:
        REFUSE_QUANTIZED.run(model, job)


class Litert(ConverterTarget[LitertOptions]):
    name = "litert"
    options = LitertOptions
    newest_opset = default_opset = 20
    static_shapes = True
    lacking_operators = frozenset({"NonMaxSuppression", "NonZero"})
    checked_in = "LiteRT on the CPU, with and without XNNPACK"
    caveats = ("GPUs, NPUs and other processors. The file ran only on this PC's CPU, and a file from Vela never ran.",)
    code = CODE
    libraries = (LIBRARY.name,)

    def missing(self) -> list[Missing]:
        return missing_from_extra("litert", PACKAGE, vela.PACKAGE)

    def require_toolchain(self, options: LitertOptions) -> None:
        if options.chip:
            vela.require_chip(options.chip)
            vela.vela_arguments(options.toolkit_option)
        elif options.toolkit_option:
            raise OnnxportError("--toolkit-option is for Vela, which compiles for an Ethos-U.", "Add its --chip.")
        require(self.missing())

    def precisions_on_chip(self, options: LitertOptions) -> Sequence[Precision]:
        return (Precision.INT8,) if options.chip else self.precisions

    def validate(self, options: LitertOptions) -> None:
        super().validate(options)
        is_int8 = options.precision is Precision.INT8 or options.recipe in ("int8", "source-scales")
        hint = "Give --precision int8, and --samples with real inputs to calibrate on."
        if options.chip and not (is_int8 or options.is_auto):
            raise OnnxportError(f"The {options.chip} computes only in int8.", hint)
        if options.io_type in ("int8", "uint8") and not (is_int8 or options.chip):
            raise OnnxportError(f"--io-type {options.io_type} is only for a build that is wholly int8.", hint)

    def first_passes(self, options: LitertOptions) -> Iterator[Pass]:
        yield TO_QDQ
        in_float = options.asks_for(Precision.FP32) or options.asks_for(Precision.FP16)
        yield REFUSE_QUANTIZED if in_float else Pass("check-quantized", _refuse_dynamic)
        yield from (WIDEN, EXPAND_CONTRIB, HALF_PIXEL.as_pass())

    def last_passes(self, options: LitertOptions) -> Iterator[Pass]:
        yield _INFER_SHAPES
        yield from (rule.as_pass() for rule in LOWERING)
        yield _INFER_SHAPES

    def convert(
        self,
        model: Model,
        options: LitertOptions,
        job: Job,
        folder: Path,
        precision: Precision,
        calibration: Sequence[Sample] = (),
    ) -> Artifacts:
        if quantized_operators(model.onnx):  # A source that is quantised already keeps its scales.
            return build(model, options, job, Precision.INT8, folder)
        if precision is not Precision.INT8:
            return build(model, options, job, precision, folder)
        artifacts = _Int8(model, options, job).scheme.build(folder, calibration)
        assert artifacts is not None
        return artifacts

    def quantization_plan(self, model: Model, options: LitertOptions, job: Job) -> QuantizationPlan:
        if quantized_operators(model.onnx):
            return QuantizationPlan([replace(self.scheme(model, options, job, Precision.INT8), name="source-scales")])
        int8 = _Int8(model, options, job)
        schemes: list[Scheme | MixedSchemes] = [int8.scheme]
        if not options.chip:
            schemes += [int8.mixed_schemes, self.scheme(model, options, job, Precision.FP16)]
        return QuantizationPlan(schemes)

    def trial_build(
        self, model: Model, options: LitertOptions, job: Job, precision: Precision
    ) -> tuple[Precision, Cost | None, list[Finding]]:
        artifacts = self.trial_artifacts(model, options, job, precision)
        assert isinstance(artifacts.details, Details)
        return artifacts.precision or precision, artifacts.cost, artifacts.details.findings

    def findings(self, manifest: Manifest) -> list[Finding]:
        return manifest.target.details(Details).findings

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        require(self.missing())
        target = manifest.target
        return candidates(folder / str(target.file), manifest.program.interface, target.precision, job)


TARGET = Litert()


class _Int8:
    """The int8 schemes of one float model."""

    def __init__(self, model: Model, options: LitertOptions, job: Job) -> None:
        self._model, self._options, self._job = model, options, job
        self._stage = Stage(model, RULES, job)
        self.scheme = Scheme("int8", Precision.INT8, self._build)
        self.mixed_schemes = self._stage.mixed_schemes(self._compile)

    def _build(self, folder: Path, samples: Sequence[Sample]) -> Artifacts | None:
        # A node that LiteRT lacks shows before the long calibration, and by the source's own names.
        write_file(self._model, self._options, self._job, Precision.FP32, self._job.scratch / "float.tflite")
        return self._stage.scheme(self._compile).build(folder, samples)

    def _compile(self, quantized: Quantized, folder: Path) -> Artifacts:
        model = replace(self._model, graphs={MAIN: quantized.onnx})
        return build(model, self._options, self._job, Precision.INT8, folder)
