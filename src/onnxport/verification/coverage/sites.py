"""The places in a graph that an input may or may not reach."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from onnxport.core.traversal import all_nodes, subgraphs
from onnxport.passes.constants import array_of, attribute, input_of, operand, static_shape, tensor_of
from onnxport.passes.domains import RESHAPES
from onnxport.passes.graph import is_op, node_text, varying_values

_BENDS_AT_ZERO = ("LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Abs")
_NO_BOUND = 1e30
"""Exporters write the largest float for a side of a Clip that is open."""


@dataclass(frozen=True)
class Branch:
    """One side of an If, or of a Where that chooses between two results, or the body of a Loop."""

    node: ir.Node
    side: bool

    @property
    def body(self) -> ir.Graph | None:
        name = "body" if is_op(self.node, "Loop") else "then_branch" if self.side else "else_branch"
        return self.node.attributes[name].as_graph() if name in self.node.attributes else None

    @property
    def results(self) -> list[ir.Value]:
        return [operand(self.node, 2 - self.side)] if self.body is None else list(self.body.outputs)

    @property
    def conditions(self) -> list[ir.Value | None]:
        return list(self.node.inputs if is_op(self.node, "Loop") else self.node.inputs[:1])

    def __str__(self) -> str:
        part = "body" if is_op(self.node, "Loop") else "then branch" if self.side else "else branch"
        return f"the {part} of {node_text(self.node)}"


@dataclass(frozen=True)
class Table:
    """Weights of which an input reads single rows: by a Gather, or by a product with a one-hot vector."""

    node: ir.Node
    weight: ir.Value
    axis: int

    @property
    def tensor(self) -> ir.TensorProtocol:
        tensor = tensor_of(self.weight)
        assert tensor is not None
        return tensor

    @property
    def rows(self) -> int:
        return int(self.tensor.shape.numpy()[self.axis])

    def __str__(self) -> str:
        return f"the table {self.weight.name!r}"


@dataclass(frozen=True)
class Bound:
    """A value at which a clip or an activation changes its behaviour."""

    node: ir.Node
    value: ir.Value
    at: float
    kind: Literal["floor", "ceiling", "bend"]

    def __str__(self) -> str:
        return f"the bound {self.at:g} of {node_text(self.node)}"


Site = Branch | Table | Bound


def find_sites(graph: ir.Graph) -> list[Site]:
    """In the order of the nodes, so that a copy of the graph has the same list."""
    sizes_vary = any(static_shape(value) is None for value in graph.inputs)
    return list(_sites(graph, varying_values(graph), sizes_vary))


def _sites(graph: ir.Graph, varying: set[ir.Value], sizes_vary: bool) -> Iterator[Site]:
    for node in graph:
        if node.domain not in ("", "ai.onnx"):
            continue
        if node.op_type in ("If", "Loop"):
            # Exporters write many branches that only adjust a shape.
            counts = node.inputs[0] in varying or any(map(_reads_floats, subgraphs(node)))
            for branch in [Branch(node, True), Branch(node, False)][: len(subgraphs(node))]:
                assert branch.body is not None
                yield from [branch] if counts else []
                varying.update(branch.body.inputs)
                for inner in branch.body:
                    if subgraphs(inner) or not varying.isdisjoint(inner.inputs):
                        varying.update(inner.outputs)
                yield from _sites(branch.body, varying, sizes_vary)
        elif node.op_type == "Where":
            if node.inputs[0] in varying and all(value in varying or is_weight(value) for value in node.inputs[1:]):
                yield from (Branch(node, True), Branch(node, False))
        elif node.op_type in ("Gather", "MatMul", "Gemm"):
            yield from _tables(node, varying, sizes_vary)
        elif node.outputs and node.outputs[0] in varying:
            yield from _bounds(node)


def _reads_floats(body: ir.Graph) -> bool:
    values = [*body.outputs, *(value for node in all_nodes(body) for value in node.inputs)]
    return any(is_weight(value) or is_float_constant(value) for value in values)


def is_float_constant(value: ir.Value | None) -> bool:
    return (tensor := tensor_of(value)) is not None and tensor.dtype.is_floating_point()


def is_weight(value: ir.Value | None) -> bool:
    tensor = tensor_of(value)
    return tensor is not None and tensor.size > 1 and (tensor.dtype.is_floating_point() or tensor.dtype.bitwidth <= 8)


def _tables(node: ir.Node, varying: set[ir.Value], sizes_vary: bool) -> Iterator[Table]:
    is_gather = node.op_type == "Gather"
    weight = _source(node.inputs[0 if is_gather else 1], "Identity", "Cast", "DequantizeLinear")
    if weight is None or (tensor := tensor_of(weight)) is None or tensor.size < 2:
        return
    if is_gather:
        # Positions do not depend on the input's values, but a longer input reads more of them.
        if node.inputs[1] in varying or (sizes_vary and is_weight(weight) and tensor_of(node.inputs[1]) is None):
            yield Table(node, weight, attribute(node, "axis", 0) % len(tensor.shape))
    elif len(tensor.shape) == 2 and not attribute(node, "transA"):
        hot = _source(node.inputs[0], *RESHAPES, "Cast")
        if hot in varying and hot and is_op(hot.producer(), "Equal", "OneHot"):
            yield Table(node, weight, attribute(node, "transB", 0))


def _source(value: ir.Value | None, *through: str) -> ir.Value | None:
    while value and (node := value.producer()) and is_op(node, *through):
        value = node.inputs[0]
    return value


def _bounds(node: ir.Node) -> Iterator[Bound]:
    found: list[tuple[float | None, Literal["floor", "ceiling", "bend"]]]
    position = 0
    match node.op_type:
        case "Relu":
            found = [(0, "floor")]
        case "Clip":
            found = [
                (attribute(node, "min", _scalar(input_of(node, 1))), "floor"),
                (attribute(node, "max", _scalar(input_of(node, 2))), "ceiling"),
            ]
        case "Min" | "Max" if len(node.inputs) == 2:
            position = int(_scalar(node.inputs[0]) is not None)
            found = [(_scalar(node.inputs[1 - position]), "floor" if node.op_type == "Max" else "ceiling")]
        case "HardSigmoid" if slope := attribute(node, "alpha", 0.2):
            found = [((edge - attribute(node, "beta", 0.5)) / slope, "bend") for edge in (0, 1)]
        case "HardSwish":
            found = [(-3, "bend"), (3, "bend")]
        case "ThresholdedRelu":
            found = [(attribute(node, "alpha", 1), "bend")]
        case name:
            found = [(0, "bend")] if name in _BENDS_AT_ZERO else []
    for at, kind in found:
        if at is not None and abs(at) < _NO_BOUND and not _is_out_of_reach(operand(node, position), at):
            yield Bound(node, operand(node, position), float(f"{at:.6g}") + 0.0, kind)


def _scalar(value: ir.Value | None) -> float | None:
    array = array_of(_source(value, "Identity", "Cast", "CastLike"), largest=1)
    return None if array is None or array.dtype.kind not in "fiu" or not array.size else float(array.item())


def _is_out_of_reach(value: ir.Value, at: float) -> bool:
    """Whether the node before keeps every value on one side."""
    source = _source(value, *RESHAPES, "MaxPool", "AveragePool", "GlobalAveragePool")
    node = source.producer() if source else None
    if node is None:
        return False
    if is_op(node, "Sigmoid", "Softmax", "HardSigmoid", "Tanh"):
        return not -is_op(node, "Tanh") < at < 1
    if is_op(node, "Clip"):
        low, high = (attribute(node, name, _scalar(input_of(node, i))) for i, name in ((1, "min"), (2, "max")))
        return (low is not None and at <= low) or (high is not None and at >= high)
    return at <= 0 and is_op(node, "Relu", "Abs", "Exp", "Sqrt", "ReduceL2")
