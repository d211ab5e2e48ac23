"""Qualcomm's NPUs, through onnxruntime's QNN provider.

A graph is quantised and compiled into a context file. On x86, the NPU back end runs that in an emulator of the chip.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, QuantizationPlan, Runtime, RuntimesByLanguage, Scheme
from onnxport.errors import OnnxportError
from onnxport.formats.onnx import write_onnx
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.editor import Editor
from onnxport.passes.inputs import FLOAT_INPUTS
from onnxport.passes.shapes import infer_shapes
from onnxport.precision import Precision
from onnxport.program import Program
from onnxport.program.ports import Interface
from onnxport.quantization.stage import Quantized, Stage
from onnxport.targets.onnx_file import onnx_candidate
from onnxport.targets.qnn.chips import SOC_MODELS, WITHOUT_FP16, find_chip
from onnxport.targets.qnn.options import QnnOptions
from onnxport.targets.qnn.quantization import RULES, uncalibrated_qdq
from onnxport.targets.qnn.quirks import QDQ_RULES, SILU_AS_TANH
from onnxport.targets.shared.converting import (
    REFUSE_QUANTIZED,
    ConverterTarget,
    converted,
    counted_cost,
    missing_from_extra,
    require,
)
from onnxport.targets.shared.vendor import Vendor

PACKAGE = "onnxruntime-qnn"
CONTEXT_SUFFIX = "_ctx.onnx"
_EMULATED_MACS = 8 * 10**9
"""The emulator takes up to a minute for that many multiply-accumulates."""
_MIN_SAMPLES = 4
_OPSET = 21
"""The first with 16-bit QuantizeLinear."""


class Details(BaseModel):
    chip: str
    context_binary: str
    provider_options: dict[str, str]
    """For onnxruntime's QNN provider, beside the path of its back end."""


def provider_options(chip: str) -> dict[str, str]:
    """Return the options of onnxruntime's QNN provider for this chip.

    Without `soc_model`, the emulator computes in fp32. The other option keeps the first and last step on the NPU too.
    """
    return {"soc_model": str(SOC_MODELS[chip]), "offload_graph_io_quantization": "0"}


def _cause(text: str, log: str) -> str:
    """Find the cause of a failure. The exception says only that something would run on the CPU. The log says what."""
    refused = re.findall(r"Unsupported nodes in QNN EP: .*", log)
    return refused[0].rstrip(", ") if refused else re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+/", "", text)


QNN = Vendor("QNN", "qnn.log", _cause)


def graph_file(context: str) -> str:
    """Return the name of the ONNX file that a context file was compiled from."""
    return f"{context.removesuffix(CONTEXT_SUFFIX)}.onnx"


def graph_candidate(context: Path, interface: Interface, precision: Precision) -> Candidate:
    file = graph_file(context.name)
    in_onnx = Precision.FP32 if precision is Precision.FP16 else precision
    return onnx_candidate(context.parent, Program.chain({file: interface}), file, in_onnx)


def _runtime(chip: str) -> Runtime:
    source, settings = Path(__file__).with_name("qnn_network.py"), {"provider_options": provider_options(chip)}
    note = "This program has run in the emulator on a PC, and not on a device."
    return Runtime(source, f"{PACKAGE} 2.7 or newer", PACKAGE, settings, note, module="onnxruntime_qnn")


def context_candidate(context: Path, interface: Interface, chip: str, precision: Precision, job: Job) -> Candidate:
    title = f"the NPU emulator of {PACKAGE} {version(PACKAGE)}"
    return replace(QNN.candidate(context, _runtime(chip), title, interface, precision, job), is_compiled=True)


def _in_python(manifest: Manifest, file: str) -> Runtime:
    return _runtime(find_chip(manifest.target.details(Details).chip))


_CODE: RuntimesByLanguage = {"python": _in_python}


class Qnn(ConverterTarget[QnnOptions]):
    name = "qnn"
    options = QnnOptions
    newest_opset = _OPSET
    default_opset = _OPSET
    optional_passes = (SILU_AS_TANH.name,)
    static_shapes = True
    checked_in = "Qualcomm's NPU emulator"
    code = _CODE

    def missing(self) -> list[Missing]:
        return missing_from_extra("qnn", PACKAGE)

    def require_toolchain(self, options: QnnOptions) -> None:
        find_chip(options.chip)
        require(self.missing())

    def precisions_on_chip(self, options: QnnOptions) -> Sequence[Precision]:
        return (Precision.W8A16, Precision.W8A8) if options.chip in WITHOUT_FP16 else self.precisions

    def validate(self, options: QnnOptions) -> None:
        wants_fp16 = options.asks_for(Precision.FP16) or not (options.precision or options.recipe)
        if wants_fp16 and options.chip in WITHOUT_FP16:
            raise OnnxportError(
                f"The NPU of the {options.chip} has no fp16.",
                "Use --precision w8a16, w8a8 or auto, with real inputs in --samples.",
            )
        super().validate(options)

    def first_passes(self, options: QnnOptions) -> Iterable[Pass]:
        return (REFUSE_QUANTIZED, FLOAT_INPUTS, EXPAND_CONTRIB)

    def last_passes(self, options: QnnOptions) -> Iterable[Pass]:
        return [Pass("name-nodes", lambda model, job: Editor(model.onnx).name_nodes())]

    def convert(
        self,
        model: Model,
        options: QnnOptions,
        job: Job,
        folder: Path,
        precision: Precision,
        calibration: Sequence[Sample] = (),
    ) -> Artifacts:
        if not precision.is_quantized:
            return _build(model, model.onnx, options, job, folder, precision)
        qdq = Stage(model, RULES[precision], job).quantized(calibration).onnx
        return _build(model, qdq, options, job, folder, precision)

    def scheme(self, model: Model, options: QnnOptions, job: Job, precision: Precision) -> Scheme:
        def compile_qdq(quantized: Quantized, folder: Path) -> Artifacts:
            return _build(model, quantized.onnx, options, job, folder, precision)

        if precision.is_quantized:
            return Stage(model, RULES[precision], job).scheme(compile_qdq)
        return super().scheme(model, options, job, precision)

    def quantization_plan(self, model: Model, options: QnnOptions, job: Job) -> QuantizationPlan:
        smallest_first = reversed(self.precisions_on_chip(options))
        return QuantizationPlan([self.scheme(model, options, job, precision) for precision in smallest_first])

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        require(self.missing())
        context = folder / str(manifest.target.file)
        chip = find_chip(manifest.target.details(Details).chip)
        precision = manifest.target.precision
        interface = manifest.program.interface
        return [
            graph_candidate(context, interface, precision),
            context_candidate(context, interface, chip, precision, job),
        ]

    def side_files(self, manifest: Manifest) -> list[str]:
        return [manifest.target.details(Details).context_binary]


def _build(
    model: Model, graph: ir.Model, options: QnnOptions, job: Job, folder: Path, precision: Precision
) -> Artifacts:
    """Compile `graph`, which is the model's own, or in an integer format its QDQ form."""
    chip = str(options.chip)
    interface = model.interface()
    context = folder / f"{options.name}{CONTEXT_SUFFIX}"

    def compile_graph(onnx: ir.Model, into: Path) -> None:
        if onnx is model.onnx:
            onnx = _around_quirks(graph, precision, options, job)
        else:  # A part of the float graph, in the search for a node that fails.
            part = uncalibrated_qdq(onnx, precision) if precision.is_quantized else onnx
            onnx = _around_quirks(part, precision, options, job.unrecorded())
            onnx.opset_imports[""] = _OPSET
        _write_context(onnx, into / context.name, chip, job)

    log.info("Compiling for the %s", chip)
    converted(model, job, folder, compile_graph)
    binary = context.with_name(f"{context.stem}_qnn.bin")
    cost = counted_cost(model, [context, binary], "QNN").model_copy(update={"cpu_operators": {}})
    max_samples = max(_EMULATED_MACS // max(cost.macs or 0, 1), _MIN_SAMPLES)
    emulated = replace(context_candidate(context, interface, chip, precision, job), max_samples=max_samples)
    return Artifacts(
        Program(networks={context.name: interface, graph_file(context.name): interface}, body=[context.name]),
        context.name,
        [context.name, binary.name],
        [graph_candidate(context, interface, precision), emulated],
        details=Details(chip=chip, context_binary=binary.name, provider_options=provider_options(chip)),
        versions={PACKAGE: version(PACKAGE)},
        advice=[
            f"Keep {binary.name} beside {context.name}: it is the compiled model, for the {chip} only.",
            f"The device needs {PACKAGE} {version(PACKAGE)} or later, or a QNN SDK at least as new as the one in it.",
        ],
        cost=cost,
    )


def _around_quirks(onnx: ir.Model, precision: Precision, options: QnnOptions, job: Job) -> ir.Model:
    """Return a copy of the graph without what the NPU computes badly in this number format."""
    onnx = onnx.clone()
    if not precision.is_quantized:
        infer_shapes(onnx)
    for rule in QDQ_RULES if precision.is_quantized else [SILU_AS_TANH]:
        if rule.name not in options.skip_pass and (count := rule.apply(Editor(onnx))):
            job.record(rule.name, rule.change.format(count))
    return onnx


def _write_context(onnx: ir.Model, context: Path, chip: str, job: Job) -> None:
    """Compile the graph into the file `context`, and write its ONNX file beside it."""
    context = context.absolute()
    graph = context.with_name(graph_file(context.name))
    write_onnx(onnx, graph)
    with QNN.start(Path(__file__).with_name("qnn_script.py"), job) as call:
        doing = f"put the whole model on the NPU of the {chip}"
        call("compile_context", doing, onnx=str(graph), out=str(context), provider_options=provider_options(chip))


TARGET = Qnn()
