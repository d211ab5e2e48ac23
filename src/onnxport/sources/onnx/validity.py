"""What every pass takes for granted about a standard node. onnx's checker would read all the weights to say it."""

from functools import cache
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.traversal import all_nodes
from onnxport.errors import OnnxportError
from onnxport.passes.constants import attribute, rank_of
from onnxport.passes.graph import is_op, node_text
from onnxport.passes.opset.schemas import schema_of


def require_well_formed(model: ir.Model, path: Path) -> None:
    opset = min(model.opset_imports.get("", 0), onnx.defs.onnx_opset_version())
    for node in all_nodes(model.graph):
        if not node.domain and (needs := _needs(node.op_type, opset)):
            inputs, attributes = needs
            present = node.inputs[: 1 if node.op_type == "Resize" else inputs]  # Old exporters leave its roi out.
            if len(node.inputs) < inputs or not all(present) or not node.outputs:
                lack = "an input or its output"
            elif missing := [name for name in attributes if name not in node.attributes]:
                lack = f"its attribute {missing[0]}"
            else:
                continue
            raise OnnxportError(
                f"{path} is not a valid ONNX model: {node_text(node)} lacks {lack}.", "Export it again."
            )


def mend_batch_norms(model: ir.Model, job: Job) -> bool:
    """MXNet's exporter says `spatial=0`, a scale for every element, and writes one for each channel."""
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
