"""Loading and inspecting an ONNX file, with the checks and repairs that come before any pass."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.model import Model, ModelKind
from onnxport.core.source import ImportedModel, Source
from onnxport.core.traversal import all_nodes
from onnxport.errors import OnnxportError
from onnxport.formats.onnx import OnnxFile, looks_like_onnx, read_onnx
from onnxport.passes.branches import EMPTY_UNFIT_BRANCHES
from onnxport.passes.constants import attribute, rank_of
from onnxport.passes.cut import cut
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.graph import is_op, node_text
from onnxport.passes.l2_norm import Norm, find_norm
from onnxport.passes.observe import scratch_runner
from onnxport.passes.opset.schemas import schema_of
from onnxport.passes.precision.dequantize import dequantize
from onnxport.passes.precision.formats import quantized_operators
from onnxport.passes.settings import fix_inputs
from onnxport.passes.shapes import infer_shapes
from onnxport.program.images import lacks_normalization
from onnxport.runners.ort import NEWEST_IR_VERSION, ort_runner
from onnxport.sources.dense import apply_image_options, load_dense
from onnxport.sources.onnx.options import OnnxFileOptions
from onnxport.sources.streams import is_silero, is_stream
from onnxport.tasks import find_task
from onnxport.tasks.choice import advised_detection, fits_named_task, with_output_shapes, with_stated_task

_PROCESSING_FIELDS = {"kind", "preprocess", "postprocess"}


class _Details(BaseModel):
    opset: int | None


def _load(path: Path, options: OnnxFileOptions, job: Job) -> ImportedModel:
    file = read_onnx(path)
    require_well_formed(file.model, path)
    is_mended = mend_batch_norms(file.model, job)
    model = Model.of(file.model)
    stated = with_stated_task(model, options, job)
    if stated is options:
        return _import(path, file, model, options, job, is_mended=is_mended)
    untouched = model.clone()
    try:
        with job.forgetting_on_error():
            return _import(path, file, model, stated, job, is_mended=is_mended)
    except OnnxportError:
        if fits_named_task(untouched, stated, job):
            raise
    # Vendors' forks end such a model at its maps, and keep the metadata.
    return _import(path, file, untouched, options, job, is_mended=is_mended)


def _import(
    path: Path, file: OnnxFile, model: Model, options: OnnxFileOptions, job: Job, *, is_mended: bool
) -> ImportedModel:
    details = _Details(opset=model.onnx.opset_imports.get(""))
    if options.is_cut:
        job.record("cut", cut(model, options.inputs, options.cut_outputs, job))

    reference = None
    if job.verifies or job.data.samples or job.data.calibration:  # Samples alone are for calibration.
        # Only a copy can start or end at inner tensors, or be given an IR version that onnxruntime reads.
        as_given = not options.is_cut and not is_mended and model.onnx.ir_version <= NEWEST_IR_VERSION
        reference = ort_runner(file.path) if as_given else scratch_runner(model.onnx, job)

    if not options.shape and (task := options.named_task):
        find_task(task.name).head.fix_shapes(model, task.options, job)
    reference = fix_inputs(model, reference, options.constant, job)
    # A stream's shapes follow from its chunks, later.
    shaping = job.with_constraints(static_shapes=False) if is_stream(model, options, job) else job
    if change := fix_shapes(model, options.shape, shaping):
        job.record("shape", change)
    apply_image_options(model, options, job)
    quantized = reference if options.dequantize else None
    if options.dequantize:
        _dequantize(model, path, job)
        if reference:
            reference = scratch_runner(model.onnx, job)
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
        mode="json", exclude={side: {"__all__": _PROCESSING_FIELDS} for side in ("inputs", "outputs")}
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
        **_preparation_hint(model),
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


def _preparation_hint(model: Model) -> dict[str, str]:
    """Return a note for `inspect` if the user must give the mean and std.

    A detector's family says how it takes a picture. For any other model, only its user knows.
    """
    interface = with_output_shapes(model)
    if not any(map(lacks_normalization, interface.inputs)) or advised_detection(model, interface):
        return {}
    return {
        "preparation": "The file does not state its preprocessing. To calibrate on pictures, score them or "
        "run them, add the --mean and --std from training."
    }


def _export_arguments(path: Path, job: Job) -> list[Path | str]:
    model = Model.of(read_onnx(path).model)
    if is_silero(model.interface()):
        return [path, "--samples", "RECORDING"]
    if task := advised_detection(model, with_output_shapes(model)):
        return [path, "--task", task]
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


def require_well_formed(model: ir.Model, path: Path) -> None:
    """Raise if a standard node lacks an input or an attribute that every pass takes for granted.

    onnx's checker would read all the weights to say it.
    """
    opset = min(model.opset_imports.get("", 0), onnx.defs.onnx_opset_version())
    for node in all_nodes(model.graph):
        needs = None if node.domain else _needs(node.op_type, opset)
        if needs is None:
            continue
        inputs, attributes = needs
        present = node.inputs[: 1 if node.op_type == "Resize" else inputs]  # Old exporters leave its roi out.
        if len(node.inputs) < inputs or not all(present) or not node.outputs:
            lack = "an input or its output"
        elif missing := [name for name in attributes if name not in node.attributes]:
            lack = f"its attribute {missing[0]}"
        else:
            continue
        raise OnnxportError(f"{path} is not a valid ONNX model: {node_text(node)} lacks {lack}.", "Export it again.")


def mend_batch_norms(model: ir.Model, job: Job) -> bool:
    """Remove a wrong `spatial=0` from BatchNormalization. Returns whether there was one.

    MXNet's exporter says `spatial=0`, a scale for every element, and writes one for each channel.
    """
    norms = [node for node in model.graph if is_op(node, "BatchNormalization") and attribute(node, "spatial") == 0]
    wrong = [node for node in norms if rank_of(node.inputs[1]) == 1]
    for node in wrong:
        del node.attributes["spatial"]
    if wrong:
        job.record("mend", f"removed spatial=0 from {len(wrong)} BatchNormalization, which onnxruntime cannot run")
    return bool(wrong)


@cache
def _needs(op_type: str, opset: int) -> tuple[int, list[str]] | None:
    """How many leading inputs, and which attributes, the operator cannot do without."""
    if (schema := schema_of(op_type, opset)) is None:
        return None
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    leading = next((index for index, each in enumerate(schema.inputs) if each.option == optional), schema.min_input)
    return min(leading, schema.min_input), [name for name, each in schema.attributes.items() if each.required]
