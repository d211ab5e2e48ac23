"""sherpa-onnx, for speech recognisers."""

from collections.abc import Iterable
from pathlib import Path

from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.messages import install_extra
from onnxport.core.model import Model, ModelKind
from onnxport.core.running import Candidate
from onnxport.core.target import Artifacts, QuantizationPlan, Target
from onnxport.targets.sherpa.bundle import load_bundle, write_bundle
from onnxport.targets.sherpa.code import CODE
from onnxport.targets.sherpa.durations import PLACE_DURATIONS
from onnxport.targets.sherpa.files import side_files
from onnxport.targets.sherpa.limits import CHECK_LIMITS
from onnxport.targets.sherpa.metadata import set_metadata
from onnxport.targets.sherpa.options import SherpaOptions
from onnxport.targets.sherpa.quantization import quantization_plan
from onnxport.targets.sherpa.recognizer import installed_version


class Sherpa(Target[SherpaOptions]):
    name = "sherpa-onnx"
    options = SherpaOptions
    accepts = (ModelKind.SPEECH,)
    calibrates = False
    checked_in = "onnxruntime and sherpa-onnx"
    caveats = ("Your device. The files ran only on the CPU of the computer that exported them.",)
    code = CODE

    def missing(self) -> list[Missing]:
        if installed_version():
            return []
        return [Missing("sherpa-onnx", install_extra("sherpa"), only_for_checks=True)]

    def passes(self, options: SherpaOptions, job: Job) -> Iterable[Pass]:
        return (CHECK_LIMITS, PLACE_DURATIONS, set_metadata(options.meta))

    def compile(self, model: Model, options: SherpaOptions, job: Job, folder: Path) -> Artifacts:
        return write_bundle(model, job, folder)

    def quantization_plan(self, model: Model, options: SherpaOptions, job: Job) -> QuantizationPlan:
        return quantization_plan(model, options, job)

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        return load_bundle(folder, manifest, job)

    def side_files(self, manifest: Manifest) -> list[str]:
        return side_files(manifest)


TARGET = Sherpa()
