"""Tencent's ncnn, through its converter pnnx."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import Artifacts, QuantizationPlan, Runtime, RuntimesByLanguage
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.inputs import FLOAT_INPUTS
from onnxport.precision import Precision
from onnxport.targets.ncnn import environment
from onnxport.targets.ncnn.build import build_bundle
from onnxport.targets.ncnn.options import NcnnOptions
from onnxport.targets.ncnn.rewriting import QUIRKS, WIDEN
from onnxport.targets.ncnn.runtime import Details, in_python, ncnn_candidate, weights_file
from onnxport.targets.shared.converting import REFUSE_QUANTIZED, ConverterTarget


def _in_python(manifest: Manifest, file: str) -> Runtime:
    return in_python(manifest.program.interface, manifest.target.details(Details), manifest.target.precision)


_CODE: RuntimesByLanguage = {"python": _in_python}


class Ncnn(ConverterTarget[NcnnOptions]):
    name = "ncnn"
    options = NcnnOptions
    newest_opset = 19
    static_shapes = True
    calibrates = False
    lacking_operators = frozenset(
        {"TopK", "NonMaxSuppression", "NonZero", "ArgMax", "Gather", "GatherElements", "GatherND"}
    )
    toolchain = environment.TOOLCHAIN
    checked_in = "ncnn, on the CPU"
    caveats = ("Other processors, and Vulkan. The files ran only on this PC's CPU.",)
    code = _CODE

    def missing(self) -> list[Missing]:
        return environment.missing()

    def require_toolchain(self, options: NcnnOptions) -> None:
        environment.installed_versions()

    def first_passes(self, options: NcnnOptions) -> Iterable[Pass]:
        return (REFUSE_QUANTIZED, WIDEN, FLOAT_INPUTS, EXPAND_CONTRIB)

    def last_passes(self, options: NcnnOptions) -> Iterable[Pass]:
        return [rule.as_pass() for rule in QUIRKS]

    def convert(
        self,
        model: Model,
        options: NcnnOptions,
        job: Job,
        folder: Path,
        precision: Precision,
        calibration: Sequence[Sample] = (),
    ) -> Artifacts:
        return build_bundle(model, job, folder / f"{options.name}.param", precision)

    def quantization_plan(self, model: Model, options: NcnnOptions, job: Job) -> QuantizationPlan:
        """Only fp16. No package has ncnn2table and ncnn2int8, so there is no int8."""
        return QuantizationPlan([self.scheme(model, options, job, Precision.FP16)])

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        target, interface = manifest.target, manifest.program.interface
        return [ncnn_candidate(folder / str(target.file), interface, target.details(Details), target.precision, job)]

    def side_files(self, manifest: Manifest) -> list[str]:
        return [weights_file(str(manifest.target.file))]


TARGET = Ncnn()
