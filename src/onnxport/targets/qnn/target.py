"""Qualcomm's NPUs, through onnxruntime's QNN provider."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, QuantizationPlan, Runtime, RuntimesByLanguage
from onnxport.errors import OnnxportError
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.editor import Editor
from onnxport.passes.inputs import FLOAT_INPUTS
from onnxport.precision import Precision
from onnxport.targets.qnn.build import build_bundle
from onnxport.targets.qnn.chips import WITHOUT_FP16, find_chip
from onnxport.targets.qnn.options import QnnOptions
from onnxport.targets.qnn.runtime import PACKAGE, Details, context_candidate, graph_candidate, in_python
from onnxport.targets.shared.converting import REFUSE_QUANTIZED, ConverterTarget, missing_from_extra, require

_OPSET = 21
"""The first with 16-bit QuantizeLinear."""


def _in_python(manifest: Manifest, file: str) -> Runtime:
    return in_python(find_chip(manifest.target.details(Details).chip))


_CODE: RuntimesByLanguage = {"python": _in_python}


class Qnn(ConverterTarget[QnnOptions]):
    name = "qnn"
    options = QnnOptions
    newest_opset = _OPSET
    default_opset = _OPSET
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
        return build_bundle(model, options, job, folder, precision, calibration)

    def quantization_plan(self, model: Model, options: QnnOptions, job: Job) -> QuantizationPlan:
        smallest_first = reversed(self.precisions_on_chip(options))
        return QuantizationPlan([self.scheme(model, options, job, precision) for precision in smallest_first])

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        require(self.missing())
        context, precision = folder / str(manifest.target.file), manifest.target.precision
        chip, interface = find_chip(manifest.target.details(Details).chip), manifest.program.interface
        return [
            graph_candidate(context, interface, precision),
            context_candidate(context, interface, chip, precision, job),
        ]

    def side_files(self, manifest: Manifest) -> list[str]:
        return [manifest.target.details(Details).context_binary]


TARGET = Qnn()
