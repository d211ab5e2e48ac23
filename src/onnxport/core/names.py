"""Calling a layer by the source's name for it, after rewrites and vendors' tools have made names of their own."""

import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.core.traversal import all_graphs

_NODES, _TENSORS = "onnxport.source_nodes", "onnxport.source_tensors"
_BEFORE_A_SUFFIX = "_-#"


def note_source_names(model: Model) -> None:
    """Remember the names of the nodes and the tensors, before any rewrite. Copies of the graphs keep them."""
    for onnx in model.graphs.values():
        graphs = all_graphs(onnx.graph)
        nodes = [node for graph in graphs for node in graph]
        node_names = {node.name for node in nodes if node.name}
        values = [*onnx.graph.inputs, *(value for node in nodes for value in node.outputs)]
        tensor_names = {value.name for value in values if value.name}
        for graph in graphs:
            graph.meta[_NODES], graph.meta[_TENSORS] = node_names, tensor_names


def source_tensors(graph: ir.Graph) -> set[str]:
    """Return the names of the source's tensors. --outputs takes only those."""
    names: set[str] = graph.meta.get(_TENSORS, set())
    return names


def source_name(name: str, graph: ir.Graph) -> str:
    """Return the source's node or tensor that `name` was made from, or "" if there is none.

    Rewrites and vendors add suffixes, as in `conv1_node` and `conv1#2`. Before any rewrite, every name is the source's.
    """
    if _NODES not in graph.meta:
        return name
    ends = [len(name), *(at for at in reversed(range(len(name))) if name[at] in _BEFORE_A_SUFFIX)]
    stems = (name[:end] for end in ends)
    return next((stem for stem in stems if stem in graph.meta[_NODES] or stem in graph.meta[_TENSORS]), "")


def source_names(names: list[str], graph: ir.Graph) -> list[str]:
    """Return the source's name for each. One that has none stays, so that the list keeps its length."""
    return [source_name(name, graph) or name for name in names]


def node_name(node: ir.Node) -> str:
    """Return the source's name for a node, or else for one of its outputs. It is "" if there is none."""
    names = [name for name in (node.name, *(value.name for value in node.outputs)) if name]
    if isinstance(node.graph, ir.Graph):
        names = [source_name(name, node.graph) for name in names]
    return next(filter(None, names), "")
