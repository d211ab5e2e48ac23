"""Rockchip's NPUs, through rknn-toolkit2, and the runtimes on a board that generated code uses."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from onnxport.core.board import Board, Library
from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model, ModelKind
from onnxport.core.records import Cost, Finding
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import (
    Artifacts,
    MixedSchemes,
    QuantizationPlan,
    Runtime,
    RuntimesByLanguage,
    Scheme,
    SimulatedTarget,
)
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
from onnxport.targets.rknn import boards, environment
from onnxport.targets.rknn.build import Builder
from onnxport.targets.rknn.build_log import cost_of
from onnxport.targets.rknn.chips import (
    CORE_COUNTS,
    FORMATS,
    INT8_ONLY_CHIPS,
    LITE_CHIPS,
    find_chip,
    require_format,
    runtime_advice,
    runtime_library,
)
from onnxport.targets.rknn.compiler import Compiler, findings_of, raise_doubts
from onnxport.targets.rknn.details import QUANTIZERS, Details, noise_dataset, onnx_file, toolkit_settings
from onnxport.targets.rknn.environment import PACKAGE, VERSIONS
from onnxport.targets.rknn.linear_layers import CLASSES_FIRST
from onnxport.targets.rknn.options import RknnOptions
from onnxport.targets.rknn.quirks import INTEGER_TIMES_ZERO, QUIRKS
from onnxport.targets.rknn.rebuild import qdq_in_onnxruntime, rebuild_in_simulator
from onnxport.targets.shared.converting import ConverterTarget

_NOT_RUN = "This program has not run on a board."
_UCLIBC = (
    "The {chip} is a 32-bit ARM with uClibc, so an aarch64 or glibc compiler does not fit. "
    "Build with that of its SDK: make CC=arm-rockchip830-linux-uclibcgnueabihf-gcc"
)
_MAKEFILE = """
# The folder rknpu2/runtime/Linux/librknn_api of Rockchip's rknn-toolkit2.
RKNN ?= librknn_api
RKNN_LIB ?= $(RKNN)/{folder}
RUNTIME_FLAGS += -isystem $(RKNN)/include
RUNTIME_LIBS += -L$(RKNN_LIB) -l{library}
"""
_CMAKE = """
# RKNN is the folder rknpu2/runtime/Linux/librknn_api of Rockchip's rknn-toolkit2, or the one for Android.
if(CMAKE_SIZEOF_VOID_P EQUAL 8)
  link_runtime(RKNN HEADER rknn_api.h NAMES {library} FOLDERS include aarch64 arm64-v8a)
else()
  link_runtime(RKNN HEADER rknn_api.h NAMES {library} FOLDERS include armhf armhf-uclibc armeabi-v7a)
endif()
"""
_DEQUANTIZE = "Add --dequantize to turn it back into a float model, or start from the float model."


def _toolkit_version(manifest: Manifest) -> str:
    """Return the version of the toolkit that built the bundle.

    A board's runtime must be at least as new as that.
    """
    version = manifest.versions.get(PACKAGE, "")
    return version if re.fullmatch(r"\d+(\.\d+)+", version) else VERSIONS[0]


def _in_python(manifest: Manifest, file: str) -> Runtime:
    if (chip := manifest.target.details(Details).chip) not in LITE_CHIPS:
        raise OnnxportError(f"Rockchip has no Python runtime for the {chip}.", "Use --language c.")
    shapes = [
        port.shape if port.shape and all(isinstance(size, int) for size in port.shape) else None
        for port in manifest.program.networks[file].outputs
    ]
    source = Path(__file__).with_name("rknn_network.py")
    version = _toolkit_version(manifest)
    title, note = f"rknn-toolkit-lite2 {version} or newer", f"{runtime_advice(chip, version)} {_NOT_RUN}"
    return Runtime(source, title, f'"rknn-toolkit-lite2>={version}"', {"shapes": shapes}, note, module="rknnlite.api")


def _in_c(manifest: Manifest, file: str) -> Runtime:
    chip, version = manifest.target.details(Details).chip, _toolkit_version(manifest)
    library = runtime_library(chip)
    has_uclibc = chip in INT8_ONLY_CHIPS
    makefile = _MAKEFILE.format(folder="armhf-uclibc" if has_uclibc else "aarch64", library=library)
    notes = [runtime_advice(chip, version), _NOT_RUN]
    if has_uclibc:
        notes.append(_UCLIBC.format(chip=chip))
        makefile = f"# {notes[-1]}{makefile}"
    settings = {
        "zero_copy": chip not in LITE_CHIPS,
        "rknn_shares_weights": chip in LITE_CHIPS,
        "rknn_core_count": CORE_COUNTS.get(chip, 1),
    }
    source, title = Path(__file__).with_name("rknn_network.c"), f"lib{library} {version} or newer"
    return Runtime(
        source,
        title,
        makefile,
        settings,
        " ".join(notes),
        cmake=_CMAKE.format(library=library),
        library=Library(library, ("rknn_api.h",), "RKNN"),
    )


CODE: RuntimesByLanguage = {"python": _in_python, "c": _in_c}


class Rknn(ConverterTarget[RknnOptions], SimulatedTarget[RknnOptions]):
    name = "rknn"
    options = RknnOptions
    accepts = (ModelKind.DENSE, ModelKind.PILLARS)
    newest_opset = 19
    passes_after_opset = (INLINE_BRANCHES, INTEGER_TIMES_ZERO.as_pass())
    static_shapes = True
    toolchain = environment.TOOLCHAIN
    checked_in = "Rockchip's simulator"
    caveats = ("Loading the saved .rknn file, which the simulator cannot do.",)
    trial_caveat = "Nothing ran on a board."
    code = CODE
    libraries = boards.LIBRARIES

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
        elif options.recipe and options.recipe.startswith(Precision.INT8):
            for number_format in (Precision.INT8, Precision.FP16) if "-keep-" in options.recipe else (Precision.INT8,):
                require_format(chip, number_format)
        elif not options.is_auto and options.recipe in (None, Precision.FP16):
            require_format(chip, options.precision or Precision.FP16)
        super().validate(options)

    def first_passes(self, options: RknnOptions) -> Iterable[Pass]:
        needs_floats = options.asks_for(Precision.FP16) or Precision.INT8 not in self.precisions_on_chip(options)
        check_quantized = Pass("check-quantized", partial(_check_quantized, needs_floats=needs_floats))
        return (TO_QDQ, check_quantized, EXPAND_CONTRIB, CHANNELS_FIRST, FLOAT_INPUTS)

    def last_passes(self, options: RknnOptions) -> Iterable[Pass]:
        return (SCALARS_AS_VECTORS, *(rule.as_pass() for rule in QUIRKS), CLASSES_FIRST, set_metadata(options.meta))

    def convert(
        self,
        model: Model,
        options: RknnOptions,
        job: Job,
        folder: Path,
        precision: Precision,
        calibration: Sequence[Sample] = (),
    ) -> Artifacts:
        quantizer = QUANTIZERS["int8-toolkit"] if precision.is_quantized else None
        return Builder(model, options, job).build(folder, calibration, quantizer)

    def quantization_plan(self, model: Model, options: RknnOptions, job: Job) -> QuantizationPlan:
        builder = Builder(model, options, job)
        build = builder.build
        formats = set(FORMATS[str(options.chip)])
        if any(map(quantized_operators, model.graphs.values())):
            return QuantizationPlan([Scheme("source-scales", Precision.INT8, build)])
        schemes: list[Scheme | MixedSchemes] = [
            Scheme(name, Precision.INT8, partial(build, quantizer=quantizer), quantizer.mixed, quantizer.on_request)
            for name, quantizer in QUANTIZERS.items()
            if formats.issuperset(quantizer.formats)
        ]
        if Precision.INT8 in formats:
            own, mixed = builder.own_schemes()
            # Each of ours comes before the toolkit's of its kind.
            schemes = [own, schemes[0], *([mixed] if mixed else []), *schemes[1:]]
        if Precision.FP16 in formats:
            schemes.append(Scheme("fp16", Precision.FP16, build))
        return QuantizationPlan(schemes)

    def trial_build(
        self, model: Model, options: RknnOptions, job: Job, precision: Precision
    ) -> tuple[Precision, Cost | None, list[Finding]]:
        """Run only the compiler. Its log has the findings, and the simulator would take long to start."""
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
        return rebuild_in_simulator(folder, manifest, job)

    def qdq_candidate(self, folder: Path, manifest: Manifest) -> Candidate | None:
        return qdq_in_onnxruntime(folder, manifest)

    def look_at(self, board: Board, ask: Callable[[str], str]) -> None:
        boards.add_versions(board, ask)

    def require_board(self, board: Board, manifest: Manifest | None, copy: Callable[[str, str], str]) -> None:
        if manifest:
            boards.require_chip(board, manifest.target.details(Details).chip)
            boards.require_runtime(board, manifest.target.details(Details).chip, _toolkit_version(manifest), copy)
        elif chip := boards.chip_of(board):
            boards.require_runtime(board, chip, environment.TOOLCHAIN.installed_version(PACKAGE) or VERSIONS[0], copy)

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
