"""Which number formats a graph has already: in its weights, its operators and the arithmetic behind each output."""

from collections import Counter

import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.core.running import HalfFormat
from onnxport.core.traversal import all_graphs, all_nodes, subgraphs
from onnxport.passes.constants import attribute, tensor_of
from onnxport.passes.graph import data_inputs, is_op, varying_values
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.tidy import inline_functions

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


_HALF_FORMATS: dict[ir.DataType, HalfFormat] = {ir.DataType.BFLOAT16: "bf16", ir.DataType.FLOAT16: "fp16"}
"""The coarser one first."""
_EXACT = (
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "GatherElements",
    "GatherND",
    "Identity",
    "If",
    "Pad",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
    "Where",
)
"""They only move values, such as the rows of a table that is stored in fp16."""


def half_outputs(source: Model) -> dict[str, HalfFormat]:
    """Return the 16-bit format of each output, by its key, that the graph computes in one, whatever its port's type.

    Such an output depends on a value that is computed from the input and rounded to 16 bits.
    """
    if not _mentions_half(source.onnx):
        return {}
    model = source.onnx.clone()
    inline_functions(model)
    infer_shapes(model)
    varying = varying_values(model.graph)
    varying.update(value for graph in all_graphs(model.graph) for value in graph.inputs)
    keys = {port.name: port.key for port in source.outputs}
    found: dict[str, HalfFormat] = {}
    for dtype, name in _HALF_FORMATS.items():
        rounded: set[ir.Value] = set()
        _follow_rounding(model.graph, dtype, varying, rounded)
        for value in rounded.intersection(model.graph.outputs):
            found.setdefault(keys[str(value.name)], name)
    return found


def _mentions_half(model: ir.Model) -> bool:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    casts = [attribute(node, "to") for graph in graphs for node in all_nodes(graph) if is_op(node, "Cast")]
    types = [*casts, *(value.dtype for value in model.graph.inputs), *weight_bytes(model)]
    return any(dtype in types for dtype in _HALF_FORMATS)


def _follow_rounding(graph: ir.Graph, dtype: ir.DataType, varying: set[ir.Value], rounded: set[ir.Value]) -> None:
    """Add to `rounded` the values that were rounded to `dtype`, and all that are computed from them."""
    for node in graph:
        for inner in subgraphs(node):
            _follow_rounding(inner, dtype, varying, rounded)
        inputs = set(data_inputs(node))
        if inputs & varying:
            varying.update(node.outputs)
            rounds = not is_op(node, *_EXACT) and any(value.dtype == dtype for value in node.outputs)
            # A mask or an index is the same in any format.
            is_exact_cast = is_op(node, "Cast") and all(v.dtype and not v.dtype.is_floating_point() for v in inputs)
            if inputs & rounded or (rounds and not is_exact_cast):
                rounded.update(node.outputs)
