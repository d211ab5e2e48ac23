"""Outputs whose rows a TopK or an NMS chooses and orders. ONNX writes a sort as a TopK of all rows.

The graph is split in two, so that its tail can run many times with noise on the scores that it ranks by.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.core.traversal import all_nodes, subgraphs, with_inner
from onnxport.passes.constants import attribute, operand
from onnxport.passes.editor import Editor
from onnxport.passes.graph import data_inputs, is_op, remove_dead, set_interface, varying_values
from onnxport.passes.opset import convert_opset
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.tidy import inline_functions
from onnxport.passes.ties import COMPARISONS

NOISE, BIAS = "onnxport_noise", "onnxport_bias"
"""The tail's two extra inputs: how far each score moves at random, and how far all move together. Both are relative."""
_RANKERS = ("TopK", "NonMaxSuppression")
_MIXERS = ("Conv", "MatMul", "Gemm", "Einsum", "Softmax", "Attention")
_FLOAT = ir.DataType.FLOAT
_MIN_OPSET = 11


@dataclass(frozen=True)
class Ranking:
    """Outputs that share their rows, such as boxes, scores and labels."""

    outputs: list[str]
    top_ks: dict[str, int]
    """The indices of each TopK on the way to them, with the axis that it ranks."""
    mixes_rows: bool
    """Whether layers come after the ranking, as in RT-DETR. A row's values then depend on the other rows."""


@dataclass(frozen=True)
class RankedGraph:
    model: ir.Model
    """With noise in front of each decision that chooses rows."""
    rankings: list[Ranking]
    boundary: list[str]
    """The tensors that the tail reads from the rest of the graph."""

    def tail(self, types: dict[str, ir.DataType]) -> ir.Model:
        """The graph from `boundary`, whose tensors have these types, to the ranked outputs and the TopKs' indices."""
        model = self.model.clone()
        graph = model.graph
        values = {value.name: value for value in (*graph.inputs, *(v for node in graph for v in node.outputs))}
        inputs = [ir.val(name, types[name]) for name in self.boundary]
        for value in inputs:
            values[value.name].replace_all_uses_with(value, replace_graph_outputs=True)
        ends = dict.fromkeys(name for each in self.rankings for name in (*each.outputs, *each.top_ks))
        set_interface(graph, [*inputs, values[NOISE], values[BIAS]], [values[name] for name in ends])
        remove_dead(graph)
        return model


def has_ranking(model: ir.Model) -> bool:
    """Whether the model has a TopK or an NMS anywhere."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return any(is_op(node, *_RANKERS) for graph in graphs for node in all_nodes(graph))


def instrument_rankings(model: ir.Model) -> RankedGraph | None:
    """Change the model so that its rankings take noise. None if no output is ranked."""
    inline_functions(model)
    if model.opset_imports.get("", _MIN_OPSET) < _MIN_OPSET:
        convert_opset(Model.of(model), _MIN_OPSET)
    infer_shapes(model)
    graph = model.graph
    varying = varying_values(graph)
    nodes = [node for node in graph if varying.intersection(node.outputs)]
    rankers = [node for node in nodes if any(is_op(each, *_RANKERS) for each in with_inner(node))]
    if not (rankings := _rankings(graph, rankers)):
        return None
    # A class or a threshold is part of the choice of rows. One in front of a layer belongs to the network.
    before_layers = _upstream(graph, [node for node in nodes if is_op(node, *_MIXERS)])
    choosers = [node for node in nodes if _chooses(node) and node not in before_layers]
    noise = _Noise(model)
    ranking_nodes = [each for ranker in rankers for each in with_inner(ranker) if is_op(each, *_RANKERS)]
    for node in ranking_nodes + choosers:
        noise.add_to(node)
    behind = downstream(graph, [noise.amount, noise.bias, *noise.draws])
    read = [value for node in graph if behind.intersection(node.outputs) for value in _all_inputs(node)]
    ahead = {*graph.inputs, *(value for node in graph for value in node.outputs)} - behind
    boundary = [str(value.name) for value in dict.fromkeys(read) if value in ahead and not _is_constant(value)]
    for node in graph:
        for value in node.outputs:
            value.shape = None  # The counts of rows change with the noise.
    return RankedGraph(model, rankings, boundary)


def downstream(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    """These values, and all that are computed from them or from their shapes."""
    found = set(values)
    for node in graph:
        if found.intersection(_all_inputs(node)):
            found.update(node.outputs)
    return found


def _upstream(graph: ir.Graph, nodes: list[ir.Node]) -> set[ir.Node]:
    found = set(nodes)
    for node in reversed(graph):
        if node in found:
            found.update(producer for value in data_inputs(node) if (producer := value.producer()) is not None)
    return found


def _rankings(graph: ir.Graph, rankers: list[ir.Node]) -> list[Ranking]:
    behind = {node: downstream(graph, node.outputs) for node in rankers}
    groups: dict[tuple[ir.Node, ...], list[ir.Value]] = {}
    for value in graph.outputs:
        if own := tuple(node for node in rankers if value in behind[node]):
            groups.setdefault(own, []).append(value)
    rankings = []
    for own, values in groups.items():
        path = _upstream(graph, [node for value in values if (node := value.producer()) is not None])
        layers = [node.outputs[0] for node in path if is_op(node, *_MIXERS)]
        top_ks = {str(node.outputs[1].name): attribute(node, "axis", -1) for node in own if is_op(node, "TopK")}
        mixes = any(behind[node].intersection(layers) for node in own)
        rankings.append(Ranking([str(value.name) for value in values], top_ks, mixes))
    return rankings


def _all_inputs(node: ir.Node) -> list[ir.Value]:
    returned = [value for each in with_inner(node) for graph in subgraphs(each) for value in graph.outputs]
    return [value for each in with_inner(node) for value in each.inputs if value is not None] + returned


def _is_constant(value: ir.Value) -> bool:
    return value.is_initializer() or is_op(value.producer(), "Constant")


def _chooses(node: ir.Node) -> bool:
    dtype = operand(node).dtype if is_op(node, "ArgMax", "ArgMin", *COMPARISONS) else None
    return dtype is not None and dtype.is_floating_point()


class _Noise:
    """Moves what a decision reads. The values that reach the outputs stay as they are."""

    def __init__(self, model: ir.Model) -> None:
        self.amount, self.bias = ir.val(NOISE, _FLOAT, []), ir.val(BIAS, _FLOAT, [])
        model.graph.inputs.extend([self.amount, self.bias])
        self._editor = Editor(model)
        self.draws: list[ir.Value] = []

    def add_to(self, node: ir.Node) -> None:
        editor = self._editor
        scores = operand(node)
        if is_op(node, "NonMaxSuppression"):
            for index in (1, 3):  # The scores, and the IoU threshold.
                if index < len(node.inputs) and (value := node.inputs[index]) is not None:
                    node.replace_input_with(index, self._moved(node, value, bias=index == 1))
        elif not is_op(node, "TopK"):
            for index, value in enumerate(node.inputs):
                node.replace_input_with(index, editor.add(node, "Cast", value, to=_FLOAT))
            node.replace_input_with(0, self._moved(node, operand(node)))
        elif scores.dtype is None or scores.dtype.is_floating_point():  # Whole numbers are not rounded.
            ranked = [ir.Value(name=editor.name(f"{value.name}_noisy")) for value in node.outputs]
            top_k = ir.node("TopK", [self._moved(node, scores), node.inputs[1]], dict(node.attributes), outputs=ranked)
            node.prepend(top_k)
            indices = node.outputs[1]
            ranked[1].name = indices.name
            indices.name = editor.name(f"{indices.name}_unused")
            indices.replace_all_uses_with(ranked[1], replace_graph_outputs=True)
            node.resize_outputs(1)
            editor.replace_op(node, "GatherElements", scores, ranked[1], axis=attribute(node, "axis", -1))

    def _moved(self, node: ir.Node, value: ir.Value, *, bias: bool = True) -> ir.Value:
        """Add the nodes that move `value` by the noise and, with `bias`, by the bias. Return the result in float32."""

        def op(op_type: str, *inputs: ir.Value | float, **attributes: float) -> ir.Value:
            operands = [each if isinstance(each, ir.Value) else np.array(each, np.float32) for each in inputs]
            return self._editor.add(node, op_type, *operands, **attributes)

        x = op("Cast", value, to=_FLOAT)
        size = op("Min", op("Abs", x), 1e30)  # Masked scores are infinite.
        lowest, highest = op("ReduceMin", x, keepdims=0), op("ReduceMax", x, keepdims=0)
        # A small probability is off by as much as its logit was rounded, and a sigmoid as if it were near 1.
        of_probability = op("Add", op("Pow", size, 0.8), op("Div", 2.0**-22, op("Max", self.amount, 1e-5)))
        # Any other score is a sum, whose error does not shrink where it happens to be near zero.
        best = lowest if is_op(node, "ArgMin") or not attribute(node, "largest", 1) else highest
        of_sum = op("Max", size, op("Mul", op("Min", op("Abs", best), 1e30), 0.25))
        reach = op("Where", op("Or", op("Less", lowest, 0.0), op("Greater", highest, 1.0)), of_sum, of_probability)
        if not is_op(node, *_RANKERS):  # The zeros behind a Relu or a mask are exact in every build.
            reach = op("Mul", reach, op("Sign", size))
        self.draws.append(op("RandomUniformLike", x, high=np.pi, seed=len(self.draws) + 1.0))
        # The cosine is often near its ends, so a few runs try the whole reach.
        share = op("Mul", op("Cos", self.draws[-1]), self.amount)
        return op("Add", x, op("Mul", reach, op("Add", share, self.bias) if bias else share))
