"""Standard ONNX files, for ONNX Runtime."""

from collections.abc import Iterator
from pathlib import Path

from onnxport.core.job import Job, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model, ModelKind
from onnxport.core.running import Candidate
from onnxport.core.target import Artifacts, QuantizationPlan, Target
from onnxport.errors import OnnxportError
from onnxport.passes.inputs import BAKE_NORMALIZATION
from onnxport.passes.join import JOIN_STAGES
from onnxport.passes.precision.magnitudes import SCALE_MAGNITUDES
from onnxport.passes.sparse import LOWER
from onnxport.passes.standard import check_rewrite_options, set_metadata, standard_passes
from onnxport.precision import Precision
from onnxport.targets.onnx.files import write_bundle
from onnxport.targets.onnx.options import OnnxOptions
from onnxport.targets.onnx_file import LIBRARY, ONNXRUNTIME_CODE, load_onnx


class Onnx(Target[OnnxOptions]):
    name = "onnx"
    options = OnnxOptions
    accepts = (ModelKind.DENSE, ModelKind.SPARSE, ModelKind.PILLARS, ModelKind.DENSE_PROGRAM)
    checked_in = "onnxruntime, with its optimiser off and on"
    caveats = ("Other hardware and execution providers. The file ran only on one CPU.",)
    code = ONNXRUNTIME_CODE
    libraries = (LIBRARY.name,)

    def validate(self, options: OnnxOptions) -> None:
        check_rewrite_options(options, self.name)

    def passes(self, options: OnnxOptions, job: Job) -> Iterator[Pass]:
        yield LOWER
        yield JOIN_STAGES
        yield from standard_passes(options, job)
        if options.asks_for(Precision.FP16):
            yield SCALE_MAGNITUDES
        if options.bake_normalization:
            yield BAKE_NORMALIZATION
        yield set_metadata(options.meta)

    def compile(self, model: Model, options: OnnxOptions, job: Job, folder: Path) -> Artifacts:
        return write_bundle(model.graphs, model.measured(), options.name, job, folder)

    def quantization_plan(self, model: Model, options: OnnxOptions, job: Job) -> QuantizationPlan:
        from onnxport.targets.onnx.quantization import quantization_plan  # An export in fp32 does without it.

        if not model.is_one_graph:
            raise OnnxportError("A model of several networks is built only in fp32.", "Leave out --precision.")
        return quantization_plan(model, options, job)

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        return load_onnx(folder, manifest, job)


TARGET = Onnx()
