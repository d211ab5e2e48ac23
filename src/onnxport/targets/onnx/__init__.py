"""ONNX Runtime as a target."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onnxport.core.interface import Interface
from onnxport.core.model import Model
from onnxport.core.route import Built, Job, Pass, Target
from onnxport.core.running import Candidate
from onnxport.formats.onnx import write_onnx
from onnxport.passes.bake import BAKE_NORMALIZATION
from onnxport.passes.metadata import SET_METADATA
from onnxport.passes.standard import STANDARD_OPTIONS, check_rewrite_options, standard_passes
from onnxport.runtimes.ort import ort_runner
from onnxport.targets.onnx_file import onnx_candidate, reopen_onnx


def _passes(job: Job) -> Iterator[Pass]:
    yield from standard_passes(job)
    if job.options.bake_normalization:
        yield BAKE_NORMALIZATION
    yield SET_METADATA


def _build(model: Model, job: Job, folder: Path) -> Built:
    path, interface = folder / f"{job.options.name}.onnx", model.interface()
    written = write_onnx(model.onnx, path)
    return Built(
        path.name,
        interface,
        _candidates(path, interface) if job.options.verify else [],
        details={"opset": model.onnx.opset_imports.get("")},
        advice=[f"Keep {weights.name} beside {path.name}: it holds the weights." for weights in written[1:]],
    )


def _candidates(path: Path, interface: Interface) -> list[Candidate]:
    exact = onnx_candidate(path, interface)
    # onnxruntime's optimiser has bugs of its own, and applications leave it on.
    usual = replace(
        exact,
        runner=ort_runner(path, optimize=True).through(interface),
        must="nothing",
        note="If only this check fails, load the file with graph_optimization_level = ORT_DISABLE_ALL.",
    )
    return [exact, usual]


TARGET = Target(
    name="onnx",
    options=STANDARD_OPTIONS,
    precisions=("fp32",),
    passes=_passes,
    check_options=check_rewrite_options,
    build=_build,
    reopen=reopen_onnx,
)
