"""Qualcomm's NPUs as a target, through onnxruntime's QNN provider."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from onnxport.core.findings import ChipResult, Finding, Findings
from onnxport.core.job import Job, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.running import Candidate
from onnxport.core.target import Target
from onnxport.errors import OnnxportError
from onnxport.passes.editor import Editor
from onnxport.passes.plain_inputs import FLOAT_INPUTS
from onnxport.passes.standard import check_rewrite_options
from onnxport.targets.qnn.build import build_bundle, quantization_plan
from onnxport.targets.qnn.chips import PRECISIONS, WITHOUT_FP16, find_chip
from onnxport.targets.qnn.runtime import PACKAGE, Details, context_candidate, graph_candidate, in_python
from onnxport.targets.shared.bisection import first_wrong_node
from onnxport.targets.shared.converting import (
    CONVERTER_OPTIONS,
    converter_passes,
    missing_from_extra,
    refuse_quantized,
    require,
    trial_build,
)

_OPSET = 21
"""The first with 16-bit QuantizeLinear."""
_NO_FP16 = ("The NPU of the {} has no fp16.", "Use --precision w8a16, w8a8 or auto, with real inputs in --samples.")
_missing = partial(missing_from_extra, "qnn", PACKAGE)


def _passes(job: Job) -> Iterator[Pass]:
    yield from (Pass("check-quantized", refuse_quantized), FLOAT_INPUTS)
    yield from converter_passes(job, _OPSET, default_opset=_OPSET)
    yield Pass("name-nodes", lambda model, job: Editor(model.onnx).name_nodes())


def _check_options(job: Job) -> None:
    options, chip = job.options, find_chip(job.options.chip)
    if chip in WITHOUT_FP16 and (options.precision or options.recipe or "fp16") == "fp16":
        raise OnnxportError(_NO_FP16[0].format(chip), _NO_FP16[1])
    check_rewrite_options(job)
    require(_missing())


def _check(path: Path, job: Job) -> Findings:
    chip = find_chip(job.options.chip)
    require(_missing())
    precision = job.options.precision or ("w8a16" if chip in WITHOUT_FP16 else "fp16")
    if chip in WITHOUT_FP16 and precision == "fp16":
        finding, row = Finding(problem=_NO_FP16[0].format(chip), remedy=_NO_FP16[1]), ChipResult(chip=chip)
        return Findings(target="qnn", basis=f"Nothing was built for the {chip}.", findings=[finding], chips=[row])
    return trial_build(path, job, _passes, build_bundle, precision)


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    require(_missing())
    context, precision = folder / str(manifest.target.file), manifest.target.precision
    chip = find_chip(manifest.target.details(Details).chip)
    return [
        graph_candidate(context, manifest.ends, precision),
        context_candidate(context, manifest.ends, chip, precision, job),
    ]


TARGET = Target(
    name="qnn",
    accepts=("dense graph",),
    options=(CONVERTER_OPTIONS - {"opset"}) | {"chip"},
    precisions=PRECISIONS,
    passes=_passes,
    build=partial(build_bundle, precision="fp16"),
    quantization=quantization_plan,
    reopen=_reopen,
    side_files=lambda manifest: [manifest.target.details(Details).context_binary],
    static_shapes=True,
    check=_check,
    check_options=_check_options,
    missing=_missing,
    explain_difference=partial(first_wrong_node, build_bundle, "fp16"),
    checked_in="Qualcomm's NPU emulator",
    code={"python": lambda manifest, file: in_python(find_chip(manifest.target.details(Details).chip))},
)
