"""Shape inference that trusts only the inputs: stored shapes are often stale."""

from copy import copy
from functools import lru_cache

import onnx
import onnx_ir as ir

from onnxport.core.traversal import subgraphs
from onnxport.formats.onnx import Skeleton

INFERRED = "onnxport.inferred_shape"
"""The key in a graph output's `meta` of its shape without what was only declared."""
_INVENTED = "unk__"


def infer_shapes(model: ir.Model) -> None:
    """Recompute the type and shape of every value. An output keeps what inference cannot improve on."""
    proto = Skeleton(model).proto
    _forget_shapes(proto.graph)
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except onnx.shape_inference.InferenceError:
        inferred = proto
    _copy_shapes(inferred.graph, model.graph, main=True)


def _forget_shapes(graph: onnx.GraphProto) -> None:
    for value in (*graph.value_info, *graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    weights = {tensor.name for tensor in graph.initializer}
    kept = [value for value in graph.value_info if value.name not in weights]
    del graph.value_info[:]
    graph.value_info.extend(kept)
    for value in graph.input:
        sizes = value.type.tensor_type.shape.dim
        names = [size.dim_param for size in sizes]
        for size in sizes:
            # One name on two axes of an input is more often a slip than a promise that it is square.
            if size.dim_value < 0 or size.dim_param == "?" or (size.dim_param and names.count(size.dim_param) > 1):
                size.Clear()
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_shapes(attribute.g)


def _copy_shapes(proto: onnx.GraphProto, graph: ir.Graph, *, main: bool = False) -> None:
    types = {value.name: value.type for value in (*proto.value_info, *proto.output)}
    for node, node_proto in zip(graph, proto.node, strict=True):
        for value in node.outputs:
            if (found := types.get(value.name or "")) is None:
                continue
            kind, sizes = _parsed(found.SerializeToString())
            value.type = copy(kind) or value.type
            shape = None if sizes is None else ir.Shape(sizes)
            if main and value.is_graph_output():
                value.meta[INFERRED] = shape
                shape = _with_declared(shape, value.shape)
            value.shape = shape
        inner = [attribute.g for attribute in node_proto.attribute if attribute.HasField("g")]
        for subgraph, subgraph_proto in zip(subgraphs(node), inner, strict=False):
            _copy_shapes(subgraph_proto, subgraph)


@lru_cache(maxsize=1024)
def _parsed(serialized: bytes) -> tuple[ir.TypeProtocol | None, tuple[int | ir.SymbolicDim, ...] | None]:
    """Parse a serialised type, with a cache.

    A large graph has few different types, and parsing them is most of the work.
    """
    proto = onnx.TypeProto.FromString(serialized)
    shape = ir.serde.deserialize_type_proto_for_shape(proto)
    return ir.serde.deserialize_type_proto_for_type(proto), None if shape is None else shape.dims


def _with_declared(inferred: ir.Shape | None, declared: ir.Shape | None) -> ir.Shape | None:
    """Return the inferred shape, with the declared size wherever inference found neither a number nor a real name."""
    if inferred is None:
        return declared
    fallbacks = declared if declared is not None and len(declared) == len(inferred) else [None] * len(inferred)
    return ir.Shape(
        size if isinstance(size, int) or not (size.value or _INVENTED).startswith(_INVENTED) else fallback
        for size, fallback in zip(inferred, fallbacks, strict=True)
    )
