"""NVIDIA's sparse convolution library."""

from collections.abc import Iterable
from pathlib import Path

from onnxport.core.job import Job, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model, ModelKind
from onnxport.core.records import Findings
from onnxport.core.running import Candidate
from onnxport.core.target import Artifacts, CheckingTarget, QuantizationPlan
from onnxport.options.dense import ShapeOptions
from onnxport.targets.libspconv.build import Details, candidate, quantization_plan, write_bundle
from onnxport.targets.libspconv.check import check_file
from onnxport.targets.libspconv.code import CODE
from onnxport.targets.libspconv.options import LibspconvOptions
from onnxport.targets.libspconv.rewrite import KNOWN_OPERATORS, SWAP_ON_HOST


class Libspconv(CheckingTarget[LibspconvOptions]):
    name = "libspconv"
    options = LibspconvOptions
    accepts = (ModelKind.SPARSE,)
    reads_samples = True
    checked_in = "our executor, which reads them as NVIDIA's parser does. libspconv does not run."
    caveats = ("libspconv itself, which needs an NVIDIA GPU.",)
    code = CODE

    def passes(self, options: LibspconvOptions, job: Job) -> Iterable[Pass]:
        return (KNOWN_OPERATORS, SWAP_ON_HOST)

    def compile(self, model: Model, options: LibspconvOptions, job: Job, folder: Path) -> Artifacts:
        return write_bundle(model, options, job, folder)

    def quantization_plan(self, model: Model, options: LibspconvOptions, job: Job) -> QuantizationPlan:
        return quantization_plan(model, options, job)

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        grid = tuple(manifest.target.details(Details).grid)
        return [candidate(folder, manifest.program, grid, manifest.target.precision, job)]

    def check(self, path: Path, options: LibspconvOptions, shapes: ShapeOptions, job: Job) -> Findings:
        return check_file(path)


TARGET = Libspconv()
