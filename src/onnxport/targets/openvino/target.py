"""The IR of Intel's OpenVINO."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, QuantizationPlan, RuntimesByLanguage
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.precision.dequantize import TO_QDQ
from onnxport.precision import Precision
from onnxport.targets.openvino.build import IN_PYTHON, build_bundle, openvino_candidate, quantization_plan
from onnxport.targets.openvino.options import OpenvinoOptions
from onnxport.targets.shared.converting import REFUSE_QUANTIZED, ConverterTarget, missing_from_extra, require

_CODE: RuntimesByLanguage = {"python": lambda manifest, file: IN_PYTHON}


class Openvino(ConverterTarget[OpenvinoOptions]):
    name = "openvino"
    options = OpenvinoOptions
    newest_opset = 21
    checked_in = "OpenVINO, on the CPU"
    caveats = ("Intel's GPUs and NPUs, and other processors. The files ran only on this PC's CPU.",)
    code = _CODE

    def missing(self) -> list[Missing]:
        return missing_from_extra("openvino", "openvino", "nncf")

    def first_passes(self, options: OpenvinoOptions) -> Iterator[Pass]:
        yield TO_QDQ
        if options.asks_for(Precision.FP32) or options.asks_for(Precision.FP16):
            yield REFUSE_QUANTIZED
        yield EXPAND_CONTRIB

    def convert(
        self,
        model: Model,
        options: OpenvinoOptions,
        job: Job,
        folder: Path,
        precision: Precision,
        calibration: Sequence[Sample] = (),
    ) -> Artifacts:
        return build_bundle(model, options.name, job, folder, precision, calibration)

    def quantization_plan(self, model: Model, options: OpenvinoOptions, job: Job) -> QuantizationPlan:
        return quantization_plan(model, options.name, job)

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        require(missing_from_extra("openvino", "openvino"))
        xml = folder / str(manifest.target.file)
        return [openvino_candidate(xml, manifest.program.interface, manifest.target.precision, job)]

    def side_files(self, manifest: Manifest) -> list[str]:
        return [Path(str(manifest.target.file)).with_suffix(".bin").name]


TARGET = Openvino()
