"""The ONNX file of a bundle, and the ways in which it is run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.running import Candidate, Requirement
from onnxport.core.target import Artifacts
from onnxport.formats.onnx import write_onnx
from onnxport.precision import Precision
from onnxport.processing.base import optional
from onnxport.program import Program
from onnxport.targets.onnx_file import as_written_candidate, onnx_candidate


class Details(BaseModel):
    opset: int | None = None
    float_layers: list[str] | None = optional()
    """In int8: the layers that stay in float."""
    float32_nodes: int | None = optional()
    """In fp16: how many nodes stay in float32."""


def write_bundle(
    graphs: Mapping[str, ir.Model],
    program: Program,
    stem: str,
    job: Job,
    folder: Path,
    precision: Precision = Precision.FP32,
    details: Details | None = None,
) -> Artifacts:
    """Write a file for each network of the program. The first is `stem`.onnx, and the others add their names."""
    first = program.order[0]
    files = {name: f"{stem}.onnx" if name == first else f"{stem}.{name}.onnx" for name in program.networks}
    device_files, advice = [], []
    for name, file in files.items():
        written = write_onnx(graphs[name], folder / file, hashed=True)
        device_files += [path.name for path in written]
        advice += [f"Keep {weights.name} beside {file}: it holds the weights." for weights in written[1:]]
    program = program.renamed(lambda name: files[name])
    return Artifacts(
        program,
        files[first],
        device_files,
        _candidates(folder, program, precision, job) if job.verifies else [],
        details=(details or Details()).model_copy(update={"opset": graphs[first].opset_imports.get("")}),
        advice=advice,
    )


def _candidates(folder: Path, program: Program, precision: Precision, job: Job) -> list[Candidate]:
    main_file = program.order[0]
    candidates = [onnx_candidate(folder, program, main_file, precision)]
    if precision is Precision.FP16:
        candidates.append(as_written_candidate(folder, program, main_file, job))
    elif precision is Precision.FP32:
        # onnxruntime's optimiser has bugs of its own, and applications leave it on.
        note = "If only this check fails, load the file with graph_optimization_level = ORT_DISABLE_ALL."
        optimized = onnx_candidate(folder, program, main_file, optimize=True)
        candidates.append(replace(optimized, requirement=Requirement.NOTHING, note=note))
    return candidates
