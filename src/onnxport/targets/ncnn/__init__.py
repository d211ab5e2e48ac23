"""Tencent's ncnn as a target, through its converter pnnx."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from onnxport.core.findings import Findings
from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Sample
from onnxport.core.target import QuantizationPlan, Runtime, Scheme, Target
from onnxport.passes.standard import check_rewrite_options
from onnxport.targets.ncnn import environment
from onnxport.targets.ncnn.build import build_bundle
from onnxport.targets.ncnn.rewriting import NEWEST_OPSET, passes
from onnxport.targets.ncnn.runtime import Details, in_python, ncnn_candidate, weights_file
from onnxport.targets.shared.bisection import first_wrong_node
from onnxport.targets.shared.converting import CONVERTER_OPTIONS, trial_build


def _check_options(job: Job) -> None:
    check_rewrite_options(job, NEWEST_OPSET)
    environment.installed_versions()


def _check(path: Path, job: Job) -> Findings:
    _check_options(job)
    return trial_build(path, job, passes, build_bundle, job.options.precision or "fp32")


def _quantization(model: Model, job: Job, calibration: Sequence[Sample]) -> QuantizationPlan:
    """No package has ncnn2table and ncnn2int8, so there is no int8."""
    return QuantizationPlan([Scheme("fp16", "fp16", partial(build_bundle, model, job, precision="fp16"))])


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    target = manifest.target
    return [ncnn_candidate(folder / str(target.file), manifest.ends, target.details(Details), target.precision, job)]


def _in_python(manifest: Manifest, file: str) -> Runtime:
    return in_python(manifest.ends, manifest.target.details(Details), manifest.target.precision)


TARGET = Target(
    name="ncnn",
    accepts=("dense graph",),
    options=CONVERTER_OPTIONS,
    precisions=("fp32", "fp16"),
    passes=passes,
    build=partial(build_bundle, precision="fp32"),
    quantization=_quantization,
    calibrates=False,
    reopen=_reopen,
    side_files=lambda manifest: [weights_file(str(manifest.target.file))],
    static_shapes=True,
    lacking_operators=frozenset(
        {"TopK", "NonMaxSuppression", "NonZero", "ArgMax", "Gather", "GatherElements", "GatherND"}
    ),
    check=_check,
    explain_difference=partial(first_wrong_node, build_bundle, "fp32"),
    check_options=_check_options,
    missing=environment.missing,
    toolchain=environment.TOOLCHAIN,
    code={"python": _in_python},
    checked_in="ncnn, on the CPU",
    caveats=("Other processors, and Vulkan. The files ran only on this PC's CPU.",),
)
