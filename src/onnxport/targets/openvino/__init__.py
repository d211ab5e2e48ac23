"""Intel's OpenVINO as a target."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from onnxport.core.findings import Findings
from onnxport.core.job import Job, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.running import Candidate
from onnxport.core.target import Target
from onnxport.passes.precision.dequantize import TO_QDQ
from onnxport.passes.standard import check_rewrite_options
from onnxport.targets.openvino.build import IN_PYTHON, build_bundle, openvino_candidate, quantization_plan
from onnxport.targets.shared.bisection import first_wrong_node
from onnxport.targets.shared.converting import (
    CONVERTER_OPTIONS,
    converter_passes,
    missing_from_extra,
    refuse_quantized,
    require,
    trial_build,
)

_NEWEST_OPSET = 21
_missing = partial(missing_from_extra, "openvino", "openvino", "nncf")


def _refuse_floats_of_quantized(model: Model, job: Job) -> None:
    if {job.options.precision, job.options.recipe} & {"fp32", "fp16"}:
        refuse_quantized(model, job)


def _passes(job: Job) -> Iterator[Pass]:
    yield from (TO_QDQ, Pass("check-quantized", _refuse_floats_of_quantized))
    yield from converter_passes(job, _NEWEST_OPSET)


def _check_options(job: Job) -> None:
    check_rewrite_options(job, _NEWEST_OPSET)
    require(_missing())


def _check(path: Path, job: Job) -> Findings:
    _check_options(job)
    return trial_build(path, job, _passes, build_bundle, job.options.precision or "fp32")


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    require(missing_from_extra("openvino", "openvino"))
    return [openvino_candidate(folder / str(manifest.target.file), manifest.ends, manifest.target.precision, job)]


TARGET = Target(
    name="openvino",
    accepts=("dense graph",),
    options=CONVERTER_OPTIONS,
    precisions=("fp32", "fp16", "int8"),
    passes=_passes,
    build=partial(build_bundle, precision="fp32"),
    quantization=quantization_plan,
    reopen=_reopen,
    side_files=lambda manifest: [Path(str(manifest.target.file)).with_suffix(".bin").name],
    check=_check,
    explain_difference=partial(first_wrong_node, build_bundle, "fp32"),
    check_options=_check_options,
    missing=_missing,
    code={"python": lambda manifest, file: IN_PYTHON},
    checked_in="OpenVINO, on the CPU",
    caveats=("Intel's GPUs and NPUs, and other processors. The files ran only on this PC's CPU.",),
)
