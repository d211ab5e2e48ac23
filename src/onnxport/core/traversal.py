"""Walking a graph and its subgraphs. onnx-ir's own iterator is several times slower, which shows on large graphs."""

from collections.abc import Iterator

import onnx_ir as ir

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs in a node's attributes, such as the branches of an If."""
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type is _GRAPH and not attribute.is_ref():
            found.append(attribute.as_graph())
        elif attribute.type is _GRAPHS and not attribute.is_ref():
            found += attribute.as_graphs()
    return found


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes in order, with those of a subgraph after the node that holds it."""
    for node in graph:
        yield node
        if node.attributes.data:
            for inner in subgraphs(node):
                yield from all_nodes(inner)


def with_inner(node: ir.Node) -> list[ir.Node]:
    """Return the node, and then the nodes of its subgraphs."""
    return [node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))]


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """Return the graph and all its subgraphs, at any depth."""
    return [graph, *(inner for node in all_nodes(graph) if node.attributes.data for inner in subgraphs(node))]
