"""NVIDIA's sparse convolution library as a target."""

from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.running import Candidate
from onnxport.core.target import Target
from onnxport.targets.libspconv.build import Details, candidate, quantization_plan, write_bundle
from onnxport.targets.libspconv.check import check_file
from onnxport.targets.libspconv.code import CODE
from onnxport.targets.libspconv.rewrite import KNOWN_OPERATORS, SWAP_ON_HOST


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    grid = tuple(manifest.target.details(Details).grid)
    return [candidate(folder, manifest.chain, grid, manifest.target.precision, job)]


TARGET = Target(
    name="libspconv",
    accepts=("sparse network",),
    options=frozenset({"meta", "name", "output_bound", "samples"}),
    precisions=("fp16", "int8"),
    checked_in="our executor, which reads them as NVIDIA's parser does. libspconv does not run.",
    passes=lambda job: [KNOWN_OPERATORS, SWAP_ON_HOST],
    build=write_bundle,
    quantization=quantization_plan,
    reopen=_reopen,
    check=check_file,
    caveats=("libspconv itself, which needs an NVIDIA GPU.",),
    code=CODE,
)
