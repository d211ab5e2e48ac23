"""Digests of how values are computed. Equal digests mean equal nodes and weights, whatever their names."""

import hashlib
from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from onnxport.core.traversal import subgraphs
from onnxport.passes.constants import attribute, tensor_of
from onnxport.passes.graph import is_op
from onnxport.processing import Array

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def stored(tensor: ir.TensorProtocol, *, half: bool) -> Array:
    """With `half`, as a float16 build holds it."""
    with np.errstate(over="ignore"):
        return tensor.numpy().astype(np.float16) if half and tensor.dtype in _FLOATS else tensor.numpy()


def weight_digest(tensor: ir.TensorProtocol, *, half: bool) -> bytes:
    array = stored(tensor, half=half)
    content = repr(array.tolist()).encode() if array.dtype.kind in "OSU" else np.ascontiguousarray(array).tobytes()
    return _digest(array.dtype.name, array.shape, hashlib.sha256(content).digest())


class Fingerprints:
    """`known` names the tensors that count as equal by their name. `half` overlooks what a float16 build changes."""

    def __init__(self, known: Collection[str], *, half: bool) -> None:
        self._known, self._half = known, half
        self._digests: dict[ir.Value | None, bytes] = {None: b""}

    def of(self, values: Iterable[ir.Value | None]) -> bytes:
        wanted = list(values)
        waiting = list(wanted)  # A graph may be deeper than Python's stack.
        while waiting:
            value = waiting[-1]
            if value is None or value in self._digests:
                waiting.pop()
            elif (digest := self._leaf(value)) is not None:
                self._digests[value] = digest
            elif missing := [each for each in _operands(value) if each not in self._digests]:
                waiting += missing
            else:
                self._digests[value] = self._computed(value)
        return _digest([self._digests[value] for value in wanted])

    def _leaf(self, value: ir.Value) -> bytes | None:
        if (tensor := tensor_of(value)) is not None:
            return weight_digest(tensor, half=self._half)
        if value.name in self._known:
            return _digest(value.name)
        if value.producer() is not None:
            return None
        graph = value.graph
        return _digest(list(graph.inputs).index(value) if graph is not None and value.is_graph_input() else value.name)

    def _computed(self, value: ir.Value) -> bytes:
        node = value.producer()
        assert node is not None
        operands = [self._digests[each] for each in _operands(value)]
        if is_op(node, "Identity"):
            return operands[0]
        if self._half and is_op(node, "Cast") and attribute(node, "to") in _FLOATS:
            return operands[0]
        if is_op(node, "Add", "Mul", "And", "Or", "Equal"):
            operands.sort()
        settings = [
            (name, weight_digest(each.value, half=self._half) if each.type == ir.AttributeType.TENSOR else each.value)
            for name, each in sorted(node.attributes.items())
            if each.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
        ]
        return _digest(node.domain, node.op_type, settings, operands, value.index())


def _operands(value: ir.Value) -> list[ir.Value | None]:
    node = value.producer()
    assert node is not None
    bodies = subgraphs(node)
    if is_op(node, "If"):  # Files list the two in either order.
        bodies = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
    return [*node.inputs, *(output for body in bodies for output in body.outputs)]


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
