"""The ONNX file of a bundle, and the ways in which it is run."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.options import Precision
from onnxport.core.target import Artifacts
from onnxport.formats.onnx import write_onnx
from onnxport.program.ports import Interface, optional
from onnxport.targets.onnx_file import as_written_candidate, onnx_candidate


class Details(BaseModel):
    opset: int | None = None
    float_layers: list[str] | None = optional()
    """In int8: the layers that stay in float."""
    float32_nodes: int | None = optional()
    """In fp16: how many nodes stay in float32."""


def write_bundle(
    onnx: ir.Model,
    interface: Interface,
    job: Job,
    folder: Path,
    precision: Precision = "fp32",
    details: Details | None = None,
) -> Artifacts:
    path = folder / f"{job.options.name}.onnx"
    written = write_onnx(onnx, path, hashed=True)
    candidates = [onnx_candidate(path, interface, precision)] if job.options.verify else []
    if candidates and precision == "fp16":
        candidates.append(as_written_candidate(folder, {path.name: interface}, path.name, job))
    elif candidates and precision == "fp32":
        # onnxruntime's optimiser has bugs of its own, and applications leave it on.
        note = "If only this check fails, load the file with graph_optimization_level = ORT_DISABLE_ALL."
        candidates.append(replace(onnx_candidate(path, interface, optimize=True), must="nothing", note=note))
    return Artifacts(
        path.name,
        interface,
        candidates,
        details=(details or Details()).model_copy(update={"opset": onnx.opset_imports.get("")}),
        advice=[f"Keep {weights.name} beside {path.name}: it holds the weights." for weights in written[1:]],
        weight_files=[each.name for each in written[1:]],
    )
