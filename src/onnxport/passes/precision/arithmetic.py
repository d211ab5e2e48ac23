"""Which outputs a graph computes in a 16-bit float format, whatever the types of its ports."""

import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.core.running import HalfFormat
from onnxport.core.traversal import all_graphs, all_nodes, subgraphs
from onnxport.passes.constants import attribute
from onnxport.passes.graph import data_inputs, is_op, varying_values
from onnxport.passes.precision.formats import weight_bytes
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.tidy import inline_functions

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
