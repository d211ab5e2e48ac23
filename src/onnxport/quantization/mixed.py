"""Which layers of an integer build to leave in a wider format: those that remove the most error for their cycles."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxport.quantization.activations import activation_after
from onnxport.quantization.cycles import cycles_of
from onnxport.quantization.draft import Draft
from onnxport.quantization.layers import layer_of
from onnxport.quantization.placement import result_of
from onnxport.quantization.repairs.weight_rounding import effects_of_weights
from onnxport.quantization.rules import Rounding

Nodes = frozenset[ir.Node]


@dataclass(frozen=True)
class Mix:
    nodes: list[str]
    """All that leave the integer format."""
    layers: list[str]
    """The convolutions and matrix products among them."""
    error_share: float
    """The estimated squared error that is left, as a share of the integer build's."""
    cycle_share: float
    weight_share: float
    """These two are the shares of the whole model that the nodes have."""


def mixes_of(draft: Draft) -> list[Mix]:
    """Return mixes that grow step by step. Each step adds the nodes that gain the most for their cycles."""
    harms = _harms(draft)
    cycles = {node: cycles_of(node) for node in draft.model.onnx.graph}
    layers = draft.placement.layers
    total = sum(harms.values()) or 1
    wide: Nodes = frozenset()
    mixes = []

    def worth(step: Nodes) -> float:
        gain = sum(harm for nodes, harm in harms.items() if nodes <= step)
        return gain / (sum(cycles[node] for node in step) + 1)

    while harms:
        step = max(harms, key=worth)
        wide |= step
        harms = _summed((nodes - step, harm) for nodes, harm in harms.items())
        chosen = [layer for layer in layers if layer.node in wide]
        mix = Mix(
            nodes=[str(node.name) for node in cycles if node in wide],
            layers=[layer.name for layer in chosen],
            error_share=sum(harms.values()) / total,
            cycle_share=sum(cycles[node] for node in wide) / (sum(cycles.values()) or 1),
            weight_share=sum(math.prod(each.shape) for each in chosen) / sum(math.prod(each.shape) for each in layers),
        )
        mixes.append(mix)
    return mixes


def _harms(draft: Draft) -> dict[Nodes, float]:
    """Return each source of error, under the nodes that must all be wide for it to go."""
    placement, rules = draft.placement, draft.rules
    units: dict[ir.Node, Nodes] = {}
    for layer in placement.layers:  # A layer and its activation function are one kernel.
        activation = activation_after(layer.output)
        unit = frozenset([layer.node, *(activation.nodes if activation else ())])
        units.update(dict.fromkeys(unit, unit))
    writers = {result_of(layer, rules): layer.node for layer in placement.layers}
    needed: dict[ir.Value, set[ir.Node]] = {owner: set() for owner in placement.scaled}
    for value, owner in placement.owners.items():
        nodes: list[ir.Node | None] = [value.producer(), *value.consumers()]
        if rules.rounding is not Rounding.EVERY_TENSOR:
            nodes = [node for node in value.consumers() if layer_of(node)]
            if rules.rounding is Rounding.AROUND_LAYERS:
                nodes.append(writers.get(value))
        for node in nodes:
            if node and node.graph is draft.model.onnx.graph:
                needed[owner].update(units.get(node, [node]))
    of_weights = effects_of_weights(draft)
    return _summed(
        [
            *((frozenset(nodes), draft.effects[str(owner.name)]) for owner, nodes in needed.items()),
            *((units[layer.node], of_weights.get(layer.name, 0)) for layer in placement.layers),
        ]
    )


def _summed(harms: Iterable[tuple[Nodes, float]]) -> dict[Nodes, float]:
    summed: dict[Nodes, float] = {}
    for nodes, harm in harms:
        if nodes:
            summed[nodes] = summed.get(nodes, 0) + harm
    return summed
