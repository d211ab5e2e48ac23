"""An ONNX file of ordinary operators as a source."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.model import Model, ModelKind
from onnxport.core.source import ImportedModel, Source
from onnxport.errors import OnnxportError
from onnxport.formats.onnx import looks_like_onnx, read_onnx
from onnxport.passes.branches import EMPTY_UNFIT_BRANCHES
from onnxport.passes.cut import cut
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.l2_norm import Norm, find_norm
from onnxport.passes.observe import scratch_runner
from onnxport.passes.precision.dequantize import dequantize
from onnxport.passes.precision.formats import quantized_operators
from onnxport.passes.shapes import infer_shapes
from onnxport.program.images import lacks_normalization
from onnxport.runners.ort import NEWEST_IR_VERSION, ort_runner
from onnxport.sources.dense import load_dense
from onnxport.sources.image_options import apply_image_options
from onnxport.sources.onnx.options import OnnxFileOptions
from onnxport.sources.onnx.validity import mend_batch_norms, require_well_formed
from onnxport.tasks import find_task
from onnxport.tasks.choice import advice_for, with_output_shapes


class _Details(BaseModel):
    opset: int | None


def _load(path: Path, options: OnnxFileOptions, job: Job) -> ImportedModel:
    file = read_onnx(path)
    require_well_formed(file.model, path)
    is_mended = mend_batch_norms(file.model, job)
    model, details = Model.of(file.model), _Details(opset=file.model.opset_imports.get(""))
    if options.is_cut:
        job.record("cut", cut(model, options.inputs, options.cut_outputs, job))

    reference = None
    if job.verifies or job.data.samples or job.data.calibration:  # Samples alone are for calibration.
        # Only a copy can start or end at inner tensors, or be given an IR version that onnxruntime reads.
        as_given = not options.is_cut and not is_mended and file.model.ir_version <= NEWEST_IR_VERSION
        reference = ort_runner(file.path) if as_given else scratch_runner(model.onnx, job)

    if not options.shape and (task := options.named_task):
        find_task(task.name).head.fix_shapes(model, task.options, job)
    if change := fix_shapes(model, options.shape, job):
        job.record("shape", change)
    apply_image_options(model, options, job)
    quantized = reference if options.dequantize else None
    if options.dequantize:
        _dequantize(model, path, job)
        reference = reference and scratch_runner(model.onnx, job)
    imported = load_dense(model, reference, [path, *file.weight_files], options, job, replaces=quantized)
    return replace(
        imported, details=details, passes=[*imported.passes, EMPTY_UNFIT_BRANCHES] if change else imported.passes
    )


def _dequantize(model: Model, path: Path, job: Job) -> None:
    if not quantized_operators(model.onnx):
        raise OnnxportError(f"--dequantize: {path.name} is not quantised.", "Leave it out.")
    count = dequantize(model.onnx)
    if left := quantized_operators(model.onnx):
        raise OnnxportError(
            f"--dequantize cannot turn the {', '.join(left)} of {path.name} into floats.", "Start from the float model."
        )
    infer_shapes(model.onnx)
    job.record("dequantize", f"turned {count} quantised tensor(s) into floats")


def _inspect(path: Path, job: Job) -> dict[str, Any]:
    file = read_onnx(path)
    require_well_formed(file.model, path)
    model = Model.of(file.model)
    ports = model.interface().model_dump(
        mode="json", exclude={side: {"__all__": _HOST} for side in ("inputs", "outputs")}
    )
    infer_shapes(model.onnx)
    norms = [find_norm(model, output, job) for output in model.onnx.graph.outputs]
    weights = [value.const_value for graph in model.onnx.graphs() for value in graph.initializers.values()]
    return {
        "size": sum(each.stat().st_size for each in (path, *file.weight_files)),
        "weight_files": [each.name for each in file.weight_files],
        "parameters": sum(weight.size for weight in weights if weight is not None),
        "producer": f"{model.onnx.producer_name or ''} {model.onnx.producer_version or ''}".strip(),
        "ir_version": model.onnx.ir_version,
        "opsets": {domain or "ai.onnx": version for domain, version in model.onnx.opset_imports.items()},
        **ports,
        "operators": model.operators(),
        "metadata": dict(model.onnx.metadata_props),
        **_preparation(model),
        "trailing_l2_norm": [
            {
                "output": norm.output.name,
                "tensor": norm.tensor.name,
                "axis": norm.step.axis,
                "scale": norm.step.scale,
            }
            for norm in norms
            if isinstance(norm, Norm)
        ],
    }


def _preparation(model: Model) -> dict[str, str]:
    """A detector's family says how it takes a picture. For any other model, only its user knows."""
    interface = with_output_shapes(model)
    if not any(map(lacks_normalization, interface.inputs)) or advice_for("detection", model, interface):
        return {}
    return {
        "preparation": "The file does not say how it takes a picture. To calibrate on pictures, score them or "
        "run them, add the --mean and --std from training."
    }


_HOST = {"kind", "preprocess", "postprocess"}


def _export_arguments(path: Path, job: Job) -> list[Path | str]:
    model = Model.of(read_onnx(path).model)
    if advice_for("detection", model, with_output_shapes(model)):
        return [path, "--task", "detection"]
    infer_shapes(model.onnx)
    ends_in_a_norm = any(isinstance(find_norm(model, output, job), Norm) for output in model.onnx.graph.outputs)
    return [path, "--cut-l2-norm"] if ends_in_a_norm else [path]


SOURCE = Source(
    name="onnx",
    gives=ModelKind.DENSE,
    options=OnnxFileOptions,
    recognises=lambda given: isinstance(given, Path) and looks_like_onnx(given),
    load=_load,
    inspect=_inspect,
    checked_against="The file itself, in onnxruntime with its optimiser off",
    export_arguments=_export_arguments,
)
