"""NVIDIA's sparse convolution library as a target."""

from pathlib import Path

from onnxport.core.errors import OnnxportError
from onnxport.core.manifest import Manifest
from onnxport.core.route import Job, Target
from onnxport.core.running import Candidate
from onnxport.targets.libspconv.build import candidate, ladder, write_bundle
from onnxport.targets.libspconv.check import check_file
from onnxport.targets.libspconv.rewrite import KNOWN_OPERATORS, SWAP_ON_HOST


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    file, grid = str(manifest.target.file), getattr(manifest.target, "grid", None)
    if not isinstance(grid, list) or not all(type(size) is int for size in grid):
        raise OnnxportError(f"The manifest in {folder} has no grid.", "Restore it, or export again.")
    return [candidate(folder / file, tuple(grid), manifest.interface_of(file), manifest.target.precision, job)]


TARGET = Target(
    name="libspconv",
    options=frozenset({"meta", "name", "output_bound", "samples"}),
    precisions=("fp16", "int8"),
    passes=lambda job: [KNOWN_OPERATORS, SWAP_ON_HOST],
    build=write_bundle,
    ladder=ladder,
    reopen=_reopen,
    check=check_file,
)
