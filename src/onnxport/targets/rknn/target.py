"""Rockchip's NPUs, through rknn-toolkit2."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model, ModelKind
from onnxport.core.records import Cost, Finding
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, QuantizationPlan, SimulatedTarget
from onnxport.errors import OnnxportError, RunError
from onnxport.passes.branches import INLINE_BRANCHES
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.graph import node_text
from onnxport.passes.inputs import CHANNELS_FIRST, FLOAT_INPUTS, SCALARS_AS_VECTORS
from onnxport.passes.precision.dequantize import TO_QDQ
from onnxport.passes.precision.formats import already_quantized, quantized_operators
from onnxport.passes.standard import set_metadata
from onnxport.precision import Precision
from onnxport.program import Program
from onnxport.targets.onnx_file import onnx_candidate
from onnxport.targets.rknn import environment
from onnxport.targets.rknn.build import Builder, quantization_plan
from onnxport.targets.rknn.chips import FORMATS, find_chip, require_format
from onnxport.targets.rknn.code import CODE
from onnxport.targets.rknn.compiler import Compiler
from onnxport.targets.rknn.cost import cost_of
from onnxport.targets.rknn.details import QUANTIZERS, Details, onnx_file
from onnxport.targets.rknn.findings import findings_of, raise_doubts
from onnxport.targets.rknn.inputs import noise_dataset
from onnxport.targets.rknn.options import RknnOptions
from onnxport.targets.rknn.quirks import INTEGER_TIMES_ZERO, QUIRKS
from onnxport.targets.rknn.rebuild import rebuild
from onnxport.targets.rknn.settings import toolkit_settings
from onnxport.targets.shared.converting import ConverterTarget

_DEQUANTIZE = "Add --dequantize to turn it back into a float model, or start from the float model."


class Rknn(ConverterTarget[RknnOptions], SimulatedTarget[RknnOptions]):
    name = "rknn"
    options = RknnOptions
    accepts = (ModelKind.DENSE, ModelKind.PILLARS)
    newest_opset = 19
    passes_after_opset = (INLINE_BRANCHES, INTEGER_TIMES_ZERO.as_pass())
    static_shapes = True
    toolchain = environment.TOOLCHAIN
    checked_in = "Rockchip's simulator"
    caveats = ("Loading the saved file, which the simulator cannot do.",)
    trial_caveat = "Nothing ran on a board."
    code = CODE

    def missing(self) -> list[Missing]:
        return environment.missing()

    def require_toolchain(self, options: RknnOptions) -> None:
        find_chip(options.chip)
        toolkit_settings(options.toolkit_option)
        environment.toolkit_python()

    def precisions_on_chip(self, options: RknnOptions) -> Sequence[Precision]:
        return [precision for precision in self.precisions if precision in FORMATS[find_chip(options.chip)]]

    def validate(self, options: RknnOptions) -> None:
        chip = find_chip(options.chip)
        if quantizer := QUANTIZERS.get(options.recipe or ""):
            for number_format in quantizer.formats:
                require_format(chip, number_format)
        elif not options.is_auto and options.recipe in (None, Precision.FP16):
            require_format(chip, options.precision or Precision.FP16)
        super().validate(options)

    def first_passes(self, options: RknnOptions) -> Iterable[Pass]:
        needs_floats = options.asks_for(Precision.FP16) or Precision.INT8 not in self.precisions_on_chip(options)
        check_quantized = Pass("check-quantized", partial(_check_quantized, needs_floats=needs_floats))
        return (TO_QDQ, check_quantized, EXPAND_CONTRIB, CHANNELS_FIRST, FLOAT_INPUTS)

    def last_passes(self, options: RknnOptions) -> Iterable[Pass]:
        return (SCALARS_AS_VECTORS, *(rule.as_pass() for rule in QUIRKS), set_metadata(options.meta))

    def convert(
        self,
        model: Model,
        options: RknnOptions,
        job: Job,
        folder: Path,
        precision: Precision,
        calibration: Sequence[Sample] = (),
    ) -> Artifacts:
        quantizer = QUANTIZERS["int8"] if precision.is_quantized else None
        return Builder(model, options, job).build(folder, calibration, quantizer)

    def quantization_plan(self, model: Model, options: RknnOptions, job: Job) -> QuantizationPlan:
        return quantization_plan(model, options, job)

    def trial_build(
        self, model: Model, options: RknnOptions, job: Job, precision: Precision
    ) -> tuple[Precision, Cost | None, list[Finding]]:
        """Only the compiler runs. Its log has the findings, and the simulator would take long to start."""
        for step in self.passes(options, job):
            step.run(model, job)
        has_scales = bool(quantized_operators(model.onnx))
        dataset = noise_dataset(model) if precision.is_quantized and not has_scales else None
        details, compiled = Compiler(model, options, job).compile(job.scratch / "model.rknn", dataset)
        findings = findings_of(details)
        if not details.layers:
            findings.append(
                Finding(problem="The toolkit printed no layer table.", remedy="Read its log with --verbose.")
            )
        return Precision.INT8 if has_scales else precision, cost_of([compiled], job), findings

    def explain_difference(self, model: Model, options: RknnOptions, job: Job, sample: Sample) -> None:
        """There is no search: each of its steps would start another toolkit, and keep that until the job ends."""

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        raise_doubts(manifest.target.details(Details), job)
        return [onnx_candidate(folder, _in_onnx(manifest), onnx_file(str(manifest.target.file)))]

    def rebuild(self, folder: Path, manifest: Manifest, job: Job) -> Candidate:
        return rebuild(folder, manifest, job)

    def findings(self, manifest: Manifest) -> list[Finding]:
        return findings_of(manifest.target.details(Details))


def _in_onnx(manifest: Manifest) -> Program:
    """The bundle's program, with the ONNX files that its .rknn files were built from."""
    try:
        return manifest.program.in_other_form(onnx_file)
    except ValueError:
        raise OnnxportError("The manifest lacks the ONNX file of a .rknn.", "Restore it, or export again.") from None


def _check_quantized(model: Model, job: Job, *, needs_floats: bool) -> None:
    """Raise for a source that is quantised in a way that the NPU cannot keep."""
    for onnx in model.graphs.values():
        if dynamic := next((node for node in onnx.graph if node.op_type.startswith("DynamicQuantize")), None):
            raise RunError(
                f"The source is quantised dynamically: {node_text(dynamic)} finds a new scale for each input, "
                "and an NPU needs fixed ones.",
                _DEQUANTIZE,
            )
        if needs_floats and (cause := already_quantized(onnx)):
            raise OnnxportError(f"{cause} It cannot be built in fp16 as it is.", _DEQUANTIZE)


TARGET = Rknn()
