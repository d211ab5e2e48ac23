"""ONNX Runtime as a target."""

from collections.abc import Iterator

from onnxport.core.job import Job, Pass
from onnxport.core.target import Target
from onnxport.passes.bake import BAKE_NORMALIZATION
from onnxport.passes.join import JOIN_STAGES
from onnxport.passes.metadata import SET_METADATA
from onnxport.passes.sparse import LOWER
from onnxport.passes.standard import STANDARD_OPTIONS, check_rewrite_options, standard_passes
from onnxport.targets.onnx.files import write_bundle
from onnxport.targets.onnx.quantization import quantization_plan
from onnxport.targets.onnx_file import onnxruntime_in_c, onnxruntime_in_python, reopen_onnx


def _passes(job: Job) -> Iterator[Pass]:
    yield from (LOWER, JOIN_STAGES)
    yield from standard_passes(job)
    if job.options.bake_normalization:
        yield BAKE_NORMALIZATION
    yield SET_METADATA


TARGET = Target(
    name="onnx",
    accepts=("dense graph", "sparse network", "pillar network"),
    options=STANDARD_OPTIONS,
    precisions=("fp32", "fp16", "int8"),
    checked_in="onnxruntime, with its optimiser off and on",
    passes=_passes,
    build=lambda model, job, folder: write_bundle(model.onnx, model.interface(), job, folder),
    quantization=quantization_plan,
    reopen=reopen_onnx,
    check_options=check_rewrite_options,
    caveats=("Other hardware and execution providers. The file ran only on one CPU.",),
    code={"python": onnxruntime_in_python, "c": onnxruntime_in_c},
)
