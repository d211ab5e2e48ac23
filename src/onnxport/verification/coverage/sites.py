"""The places in a graph that an input may or may not reach: branches, tables, bounds and edited weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxport.core.arrays import distance, finite, peak
from onnxport.core.traversal import all_nodes, subgraphs
from onnxport.passes.constants import array_of, attribute, input_of, operand, static_shape, tensor_of
from onnxport.passes.domains import RESHAPES
from onnxport.passes.graph import is_op, node_text, varying_values

_BENDS_AT_ZERO = ("LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Abs")
_NO_BOUND = 1e30
"""Exporters write the largest float for a side of a Clip that is open."""

_ROUNDING = 1e-5
"""Of the largest value in the weight."""


@dataclass(frozen=True)
class Branch:
    """One side of an If, or of a Where that chooses between two results, or the body of a Loop."""

    node: ir.Node
    side: bool

    @property
    def body(self) -> ir.Graph | None:
        name = "then_branch" if self.side else "else_branch"
        if is_op(self.node, "Loop"):
            name = "body"
        return self.node.attributes[name].as_graph() if name in self.node.attributes else None

    @property
    def results(self) -> list[ir.Value]:
        if self.body is None:  # A Where.
            return [operand(self.node, 1 if self.side else 2)]
        return list(self.body.outputs)

    @property
    def conditions(self) -> list[ir.Value | None]:
        return list(self.node.inputs if is_op(self.node, "Loop") else self.node.inputs[:1])

    def __str__(self) -> str:
        part = "then branch" if self.side else "else branch"
        if is_op(self.node, "Loop"):
            part = "body"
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
    """Return the graph's sites in the order of its nodes, so that a copy of the graph has the same list."""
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
                if counts:
                    yield branch
                varying.update(branch.body.inputs)
                for inner in branch.body:
                    if subgraphs(inner) or not varying.isdisjoint(inner.inputs):
                        varying.update(inner.outputs)
                yield from _sites(branch.body, varying, sizes_vary)
        elif node.op_type == "Where":
            if node.inputs[0] in varying and all(value in varying or is_weight(value) for value in node.inputs[1:]):
                yield Branch(node, True)
                yield Branch(node, False)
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
    """Whether the value is a constant of several floats or quantised numbers."""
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
    """Return the value that this one is computed from by nodes of the operators `through`."""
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
            position = 0 if _scalar(node.inputs[0]) is None else 1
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
    """Whether the node before `value` keeps all of it on one side of `at`."""
    source = _source(value, *RESHAPES, "MaxPool", "AveragePool", "GlobalAveragePool")
    node = source.producer() if source else None
    if node is None:
        return False
    if is_op(node, "Sigmoid", "Softmax", "HardSigmoid", "Tanh"):
        lowest = -1 if is_op(node, "Tanh") else 0
        return not lowest < at < 1
    if is_op(node, "Clip"):
        low = attribute(node, "min", _scalar(input_of(node, 1)))
        high = attribute(node, "max", _scalar(input_of(node, 2)))
        return (low is not None and at <= low) or (high is not None and at >= high)
    return at <= 0 and is_op(node, "Relu", "Abs", "Exp", "Sqrt", "ReduceL2")


@dataclass(frozen=True)
class Edit:
    """A node whose weights differ between two graphs of the same nodes."""

    node: ir.Node
    is_partial: bool
    """Most of the weight is the same, so what differs may be a channel that no input has switched on."""
    spares_a_tap: bool
    """A part of a convolution's kernel is the same, so what differs may meet only padding at these sizes."""

    def __str__(self) -> str:
        return f"some weights of {node_text(self.node)}"


def edited_weights(source: ir.Graph, candidate: ir.Graph) -> list[Edit]:
    """Return an `Edit` for each node whose weights differ.

    The list is empty where the operators differ, as a rewrite then moves values between the weights.
    """
    source_nodes = [node for node in all_nodes(source) if not is_op(node, "Constant", "Identity")]
    candidate_nodes = [node for node in all_nodes(candidate) if not is_op(node, "Constant", "Identity")]
    if [node.op_type for node in source_nodes] != [node.op_type for node in candidate_nodes]:
        return []
    edits = []
    for node, twin in zip(source_nodes, candidate_nodes, strict=True):
        shares = [_share_changed(one, other) for one, other in zip(node.inputs, twin.inputs, strict=False)]
        if any(shares):
            edits.append(Edit(node, max(shares) <= 0.5, _spares_a_tap(node, twin)))
    return edits


def _spares_a_tap(node: ir.Node, twin: ir.Node) -> bool:
    if not is_op(node, "Conv", "ConvTranspose"):
        return False
    one, other = tensor_of(node.inputs[1]), tensor_of(twin.inputs[1])
    if one is None or other is None or one.shape != other.shape:
        return False
    is_same = (one.numpy() == other.numpy()).all((0, 1))
    return bool(is_same.any() and not is_same.all())


def _share_changed(source: ir.Value | None, candidate: ir.Value | None) -> float:
    """Return the share of a weight's values that differ, or 0 if they differ only by rounding or are no weights."""
    one, other = tensor_of(source), tensor_of(candidate)
    if one is None or other is None or not is_weight(source) or (one.shape, one.dtype) != (other.shape, other.dtype):
        return 0
    old, new = one.numpy(), other.numpy()
    if np.array_equal(old, new):
        return 0
    old, new = old.astype(np.float32), new.astype(np.float32)
    return float(np.mean(old != new)) if peak(distance(old, new)) > _ROUNDING * peak(finite(old)) else 0
