"""Questions about a graph, and the few edits that every pass needs."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxport.core.messages import layer_text
from onnxport.core.names import node_name
from onnxport.core.traversal import subgraphs
from onnxport.errors import OnnxportError, nearest_names

SHAPE_READERS = ("Shape", "Size")


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is a standard operator of one of these types."""
    return node is not None and node.domain in ("", "ai.onnx") and node.op_type in op_types


def node_text(node: ir.Node) -> str:
    """Describe a node for a message, as in Conv 'stem'."""
    return layer_text(node.op_type, node_name(node))


def data_inputs(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the values whose contents the node reads, those that its subgraphs capture included."""
    if not is_op(node, *SHAPE_READERS):
        read = node.inputs[:1] if is_op(node, "CastLike") else node.inputs
        yield from (value for value in read if value is not None)
    for graph in subgraphs(node):
        yield from graph.outputs
        for inner in graph:
            yield from data_inputs(inner)


def varying_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that depend on what the inputs hold, and not only on their shapes."""
    varying = set(graph.inputs)
    for node in graph:
        if any(value in varying for value in data_inputs(node)):
            varying.update(node.outputs)
    return varying


def fixed_outputs(graph: ir.Graph) -> frozenset[str]:
    """Return the names of the outputs that no input's values reach."""
    varying = varying_values(graph)
    return frozenset(str(value.name) for value in graph.outputs if value not in varying)


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    return {value.name: value for value in values if value.name}


def find_values(graph: ir.Graph, names: list[str], flag: str) -> list[ir.Value]:
    """Look tensors up by name. `flag` is the option that named them, for the message if one does not exist."""
    known = values_by_name(graph)
    for name in names:
        if name not in known:
            of_node = [str(v.name) for node in graph if node.name == name for v in node.outputs]
            what = "a node, not a tensor" if of_node else "no tensor of the model"
            hint = f"The nearest names are: {', '.join(of_node)}" if of_node else nearest_names(name, known)
            raise OnnxportError(f"{flag} {name}: that is {what}.", hint)
    return [known[name] for name in dict.fromkeys(names)]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove_node(node: ir.Node) -> None:
    """Remove a node whose outputs nobody reads, and release what its subgraphs capture."""
    assert node.graph is not None
    for graph in subgraphs(node):
        for inner in graph.all_nodes():
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)
    node.graph.remove(node, safe=True)


def remove_dead(graph: ir.Graph) -> int:
    """Remove the nodes and weights that no output needs. Returns the number of nodes."""
    removed = 0
    for node in reversed(graph):
        if any(map(is_used, node.outputs)):
            removed += sum(map(remove_dead, subgraphs(node)))
        else:
            remove_node(node)
            removed += 1
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]
    return removed


def set_interface(graph: ir.Graph, inputs: list[ir.Value], outputs: list[ir.Value]) -> None:
    """Replace the graph's inputs and outputs."""
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    graph.outputs.clear()
    graph.outputs.extend(outputs)


def unused_name(graph: ir.Graph, wanted: str) -> str:
    """Return `wanted`, with a number after it if the graph or a subgraph already has a tensor of that name."""
    taken = {name for each in (graph, *graph.subgraphs()) for name in (*values_by_name(each), *each.initializers)}
    name, count = wanted, 1
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    return name
