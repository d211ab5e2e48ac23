"""Which number formats a graph has already."""

from collections import Counter

import onnx_ir as ir

from onnxport.core.traversal import all_graphs, all_nodes
from onnxport.passes.constants import attribute, tensor_of
from onnxport.passes.graph import is_op

FULL, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_QUANTIZED = ("QLinear", "QGemm", "QAttention", "DynamicQuantize", "DequantizeLinear", "Integer", "NBits")
"""Parts of the names of the operators, standard or onnxruntime's own, that read quantised weights."""


def weight_bytes(model: ir.Model) -> Counter[ir.DataType]:
    """Return the size of the weights and constants, by data type."""
    values = [value for graph in all_graphs(model.graph) for value in graph.initializers.values()]
    values += [node.outputs[0] for node in all_nodes(model.graph) if is_op(node, "Constant")]
    sizes = Counter[ir.DataType]()
    for value in values:
        if (tensor := tensor_of(value)) is not None:
            sizes[tensor.dtype] += tensor.nbytes
    return sizes


def computes_in_half(model: ir.Model) -> bool:
    """Whether the model has an input, a Cast or a weight of type float16."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    casts = (node for graph in graphs for node in all_nodes(graph) if is_op(node, "Cast"))
    return (
        any(value.dtype == HALF for value in model.graph.inputs)
        or any(attribute(node, "to") == HALF for node in casts)
        or HALF in weight_bytes(model)
    )


def already_quantized(model: ir.Model) -> str | None:
    """Return a sentence that says that the model is quantised, or None if it is not."""
    found = ", ".join(f"{count} {name}" for name, count in quantized_operators(model).most_common(2))
    return f"The source is already quantised ({found})." if found else None


def quantized_operators(model: ir.Model) -> Counter[str]:
    """Count the nodes that read quantised weights, by operator."""
    kinds = (node.op_type for node in all_nodes(model.graph))
    return Counter(kind for kind in kinds if any(part in kind for part in _QUANTIZED))
