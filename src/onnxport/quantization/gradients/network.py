"""One backward pass through a graph, on the values of a forward pass in onnxruntime."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, operand, tensor_of
from onnxport.passes.graph import is_op, varying_values
from onnxport.processing import Array
from onnxport.quantization.activations import Function, activation_after, function_of
from onnxport.quantization.gradients.operators import BACKWARD, Gradients, unknown_operator

_STEP = np.float32(1 / 256)


class BackwardPass:
    """The backward pass of one graph with inferred types. It can serve several samples at once."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._varying = varying_values(graph)
        self._activations: dict[ir.Node, tuple[ir.Value, Function]] = {}
        """By the last node of each activation function: its input, and the function."""
        self.skipped: set[ir.Value] = set()
        """The tensors inside activation functions of two nodes. They get no gradient, so the values are not needed."""
        for node in graph:
            if function := function_of(node):
                self._activations[node] = (operand(node), function)
            if is_op(node, "Sigmoid", "HardSigmoid") and (found := activation_after(operand(node))):
                assert found.function is not None
                self._activations[found.nodes[-1]] = (operand(node), found.function)
                self.skipped.update(each.outputs[0] for each in found.nodes[:-1])

    def run(
        self, values: Mapping[ir.Value, Array], seeds: Mapping[ir.Value, Array]
    ) -> Iterator[tuple[ir.Value, Array]]:
        """Yield each tensor that the outputs depend on with its gradient, from the last to the first.

        `values` has every tensor of the forward pass, and `seeds` the gradients of the outputs.
        """
        pending = dict(seeds)
        for node in reversed(self._graph):
            known = {value: pending.pop(value) for value in node.outputs if value in pending}
            if not known:
                continue
            yield from known.items()
            with np.errstate(all="ignore"):
                for value, gradient in self._backward(node, values, known):
                    if gradient is not None and value in self._varying and values[value].dtype.kind == "f":
                        pending[value] = pending[value] + gradient if value in pending else gradient
        yield from pending.items()

    def _backward(
        self, node: ir.Node, values: Mapping[ir.Value, Array], known: dict[ir.Value, Array]
    ) -> list[tuple[ir.Value, Array | None]]:
        output, gradient = next(iter(known.items()))
        if node in self._activations:
            source, function = self._activations[node]
            slope = (function(values[source] + _STEP) - values[output]) / _STEP
            return [(source, gradient * slope)]
        found: Gradients
        if is_op(node, "Split"):
            parts = [known[part] if part in known else np.zeros_like(values[part]) for part in node.outputs]
            found = [np.concatenate(parts, attribute(node, "axis", 0))]
        else:
            inputs = [_value_of(value, values) for value in node.inputs]
            backward = BACKWARD[node.op_type] if is_op(node, *BACKWARD) else unknown_operator
            found = backward(node, inputs, values[output], gradient)
        return [(value, each) for value, each in zip(node.inputs, found, strict=False) if value]


def _value_of(value: ir.Value | None, values: Mapping[ir.Value, Array]) -> Array | None:
    if value is not None and value in values:
        return values[value]
    tensor = tensor_of(value)
    return None if tensor is None else tensor.numpy()
