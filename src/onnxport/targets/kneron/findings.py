"""Holding a graph against a chip's documented limits."""

from collections.abc import Collection

import onnx_ir as ir

from onnxport.core.model import shape_of
from onnxport.core.records import Finding
from onnxport.passes.constants import static_shape, tensor_of
from onnxport.passes.graph import is_op
from onnxport.program.ports import shape_text
from onnxport.targets.kneron.chips import CHIPS, Chip, find_chip
from onnxport.targets.kneron.conditions import problem_of

OPSETS = range(8, 19)
BY_EXPORT = "`onnxport export --to kneron` rewrites it."
_TO_THE_HOST = "If it is at the end, export with --task, which moves it into the processing steps."
_REMEDIES = {
    **dict.fromkeys(("ArgMax", "Softmax", "LogSoftmax"), _TO_THE_HOST),
    "Resize": "Train with a bilinear resize that has align_corners=True, or a nearest one by a whole factor. "
    "If it is bilinear and at the end, export with --task, which moves it into the processing steps.",
    "GlobalAveragePool": "Use a smaller input.",
    "Cast": "Keep the model in float32 throughout.",
}


def faulty_nodes(model: ir.Model, chip: Chip) -> list[tuple[ir.Node, str]]:
    nodes = (node for node in model.graph.all_nodes() if not is_op(node, "Constant"))
    return [(node, problem) for node in nodes if (problem := problem_of(node, chip))]


def findings_of(model: ir.Model, chip: Chip, mended: Collection[str | None] = ()) -> list[Finding]:
    """`mended` names the tensors whose nodes an export would bring within the limits."""
    findings = []
    for value in model.graph.inputs:
        if static_shape(value) is None:
            problem = f"Input {value.name!r} has dynamic dimensions: {shape_text(shape_of(value))}."
            findings.append(Finding(problem=problem, remedy="Export it with --shape."))
    if (opset := model.opset_imports.get("")) not in OPSETS:
        problem = f"The opset is {opset}, and Kneron's toolchain reads {OPSETS[0]} to {OPSETS[-1]}."
        findings.append(Finding(problem=problem, remedy=BY_EXPORT))
    for node, problem in faulty_nodes(model, chip):
        name = node.outputs[0].name
        remedy = BY_EXPORT if name in mended else _remedy(node, chip)
        findings.append(Finding(node=node.name or name, operator=node.op_type, problem=problem, remedy=remedy))
    if chip.megabytes and (size := megabytes_at_8_bits(model)) > chip.megabytes:
        problem = f"The weights take {size:.0f} MB at 8 bits, and the {chip} has {chip.megabytes} MB for models."
        findings.append(Finding(problem=problem, remedy="Use a smaller model or a larger chip."))
    return findings


def megabytes_at_8_bits(model: ir.Model) -> float:
    """The least that the compiled model can take."""
    values = {value for node in model.graph.all_nodes() for value in node.inputs}
    return sum(tensor.size for value in values if (tensor := tensor_of(value)) is not None) / 1e6


def _remedy(node: ir.Node, chip: Chip) -> str:
    remedy = _REMEDIES.get(
        node.op_type, "Change that layer of the model, or accept a CPU node if the compiler has one."
    )
    able = [str(other) for name in CHIPS if problem_of(node, other := find_chip(name)) is None]
    return f"{remedy} It runs on: {', '.join(able)}." if able else remedy
