"""Local rewrites. A node is changed in place, so a tensor that keeps its name keeps its value."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.core.traversal import all_graphs, all_nodes
from onnxport.passes.constants import array_of
from onnxport.passes.graph import is_op, is_used, remove_node
from onnxport.processing import Array

Operand = ir.Value | Array | ir.TensorProtocol | None
"""An array or a tensor becomes a new initializer."""
_AXES_ARE_AN_INPUT_FROM = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}


class Editor:
    """Adds nodes to a model and changes them in place.

    `opset` is the one for which new nodes are written, by default the model's own. The methods that change a node
    return whether they did, so that a `Rule` can return their result.
    """

    def __init__(self, model: ir.Model, opset: int | None = None) -> None:
        self.model = model
        self.opset: int = opset or model.opset_imports.get("", 0)
        self._numbers: Counter[str] = Counter()

    @cached_property
    def _taken(self) -> set[str | None]:
        names: set[str | None] = set()
        for graph in all_graphs(self.model.graph):
            names.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                names.update((node.name, *(value.name for value in node.outputs)))
        return names

    @cached_property
    def _index(self) -> dict[str, list[tuple[int, ir.Node]]]:
        index = defaultdict(list)
        for position, node in enumerate(all_nodes(self.model.graph)):
            index[node.op_type].append((position, node))
        return index

    def nodes(self, *op_types: str) -> Iterator[ir.Node]:
        """Yield the standard nodes of these types in graph order, subgraphs included.

        Nodes that were made since the first call are left for a new editor.
        """
        for _, node in sorted(entry for op_type in op_types for entry in self._index.get(op_type, ())):
            if node.graph is not None and node.op_type in op_types and node.domain in ("", "ai.onnx"):
                yield node

    def forget(self) -> None:
        """Look at the graph afresh, after something other than this editor has changed it."""
        for cached in ("_taken", "_index"):
            vars(self).pop(cached, None)

    def name(self, wanted: str) -> str:
        """Reserve and return an unused name: `wanted`, with a number after it if that is taken."""
        name = wanted
        while name in self._taken:
            self._numbers[wanted] += 1
            name = f"{wanted}_{self._numbers[wanted]}"
        self._taken.add(name)
        return name

    def name_nodes(self) -> None:
        """Give each node of the main graph a name of its own, for tools that pick or report nodes by name."""
        seen = {None, ""}
        for node in self.model.graph:
            if node.name in seen:
                node.name = self.name(f"{node.outputs[0].name}_node")
            seen.add(node.name)

    def add(self, before: ir.Node, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Put a new node in front of `before`, and return its output."""
        assert before.graph is not None
        name = self.name(f"{before.outputs[0].name or before.name}_{op_type.lower()}")
        node = ir.node(op_type, self._values(before, inputs), attributes, outputs=[ir.Value(name=name)], name=name)
        before.graph.insert_before(before, node)
        self._infer(node)
        return node.outputs[0]

    def _infer(self, node: ir.Node) -> None:
        """Give a new node's output its type and shape, for the rules that come next."""
        inputs = {value.name: value for value in node.inputs if value is not None}
        if any(value.type is None for value in inputs.values()):
            return
        types = {str(name): ir.serde.serialize_value(value).type for name, value in inputs.items()}
        small = {str(name): array for name, value in inputs.items() if (array := array_of(value, 16)) is not None}
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
            found = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self.opset),
                ir.serde.serialize_node(node),
                types,
                {name: onnx.numpy_helper.from_array(array) for name, array in small.items()},
            )
            for value, kind in zip(node.outputs, found.values(), strict=False):
                value.type = ir.serde.deserialize_type_proto_for_type(kind)
                value.shape = ir.serde.deserialize_type_proto_for_shape(kind)

    def replace_op(self, node: ir.Node, op_type: str, *inputs: Operand, **attributes: Any) -> bool:
        """Make `node` another operation with the same outputs. What only it needed is removed."""
        values = self._values(node, inputs)
        earlier = node.inputs
        node.op_type = op_type
        node.resize_inputs(len(values))
        for index, value in enumerate(values):
            node.replace_input_with(index, value)
        node.attributes.clear()
        node.attributes.update((each.name, each) for each in ir.convenience.convert_attributes(attributes))
        release(earlier)
        return True

    def replace_with_producer(self, node: ir.Node, value: ir.Value) -> bool:
        """Give `node` the operation of the node that produces `value`, the last of those that were added for it."""
        last = value.producer()
        assert last is not None
        self.replace_op(node, last.op_type, *last.inputs, **last.attributes)
        release([value])
        return True

    def bypass(self, node: ir.Node, value: ir.Value) -> bool:
        """Let the readers of the node's first output read `value`. False if that changes nothing."""
        output, graph = node.outputs[0], node.graph
        assert graph is not None
        if any(map(is_used, node.outputs[1:])):
            return False
        if output.is_graph_output():
            if value.producer() is None or value.graph is not graph or value.is_graph_output():
                node.resize_outputs(1)
                if is_op(node, "Identity"):
                    return False
                return self.replace_op(node, "Identity", value)
            value.name, value.type = output.name, output.type or value.type
        output.replace_all_uses_with(value, replace_graph_outputs=True)
        release([output])
        return True

    def with_axes(self, op_type: str, data: Operand, axes: Sequence[int]) -> tuple[list[Operand], dict[str, Any]]:
        """Return the inputs and attributes that give an operator its axes in this opset."""
        if self.opset >= _AXES_ARE_AN_INPUT_FROM.get(op_type, 18):
            return [data, np.array(axes, np.int64)], {}
        return [data], {"axes": list(axes)}

    def _values(self, node: ir.Node, operands: Sequence[Operand]) -> list[ir.Value | None]:
        values = [
            each if each is None or isinstance(each, ir.Value) else self.constant(node, each) for each in operands
        ]
        while values and values[-1] is None:
            values.pop()
        return values

    def constant(self, node: ir.Node, content: Array | ir.TensorProtocol) -> ir.Value:
        """Add an initializer for `node` to read."""
        assert node.graph is not None
        tensor = ir.Tensor(np.asarray(content)) if isinstance(content, np.ndarray | np.generic) else content
        name = self.name(f"{node.outputs[0].name or node.name}_constant")
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()))
        value.const_value = tensor
        node.graph.register_initializer(value)
        return value


def release(values: Sequence[ir.Value | None]) -> None:
    """Remove whatever exists only to produce these values, if nothing reads them any more."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or is_used(value) or value.graph is None:
            continue
        if (node := value.producer()) is not None:
            if not any(map(is_used, node.outputs)):
                pending += node.inputs
                remove_node(node)
        elif value.is_initializer() and not value.is_graph_input():
            assert isinstance(value.graph, ir.Graph)
            del value.graph.initializers[str(value.name)]


def sole_producer(node: ir.Node, index: int, *op_types: str) -> ir.Node | None:
    """Return the producer of the input at `index`, if it has one of `op_types` and nothing else reads its results."""
    value = node.inputs[index]
    producer = value.producer() if value else None
    if value is None or producer is None or not is_op(producer, *op_types) or producer.graph is not node.graph:
        return None
    alone = len(value.uses()) == 1 and not value.is_graph_output() and value is producer.outputs[0]
    return producer if alone and not any(map(is_used, producer.outputs[1:])) else None


def attributes_of(node: ir.Node, *, without: Sequence[str] = ()) -> Mapping[str, ir.Attr]:
    """Return the node's attributes, apart from those named in `without`, to pass on to a new node."""
    return {name: attribute for name, attribute in node.attributes.items() if name not in without}


@dataclass(frozen=True)
class Rule:
    """A local rewrite. `rewrite` is shown each node of `op_types`, and returns whether it changed anything."""

    name: str
    op_types: tuple[str, ...]
    rewrite: Callable[[ir.Node, Editor], bool]
    change: str
    """What it did, with {} for how often."""

    def apply(self, editor: Editor) -> int:
        """Apply the rule throughout the editor's model, and return how many nodes it changed."""
        return sum(self.rewrite(node, editor) for node in editor.nodes(*self.op_types))

    def as_pass(self) -> Pass:
        def run(model: Model, job: Job) -> str | None:
            count = sum(self.apply(Editor(graph)) for graph in model.graphs.values())
            return self.change.format(count) if count else None

        return Pass(self.name, run)
