"""Linear layers on rows, [N, rows, features], as the convolutions that the NPU makes of them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.passes.constants import array_of, operand, static_shape, tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op, remove_dead
from onnxport.processing import Array, Reshape
from onnxport.processing.tensor import Transpose

_MAX_CHANNELS = 8192


@dataclass(frozen=True)
class Linear:
    """A MatMul with constant weights, and any bias that is added after it."""

    product: ir.Node
    bias: Array | None
    shape: list[int]
    """Of its result."""

    @classmethod
    def that_gives(cls, output: ir.Value) -> Self | None:
        node, bias = output.producer(), None
        if node and is_op(node, "Add"):
            result, addend = sorted((operand(node), operand(node, 1)), key=lambda each: tensor_of(each) is not None)
            node, bias = result.producer(), array_of(addend)
            if bias is None or len(result.uses()) > 1 or result.is_graph_output():
                return None
        if node is None or not is_op(node, "MatMul") or (weights := tensor_of(node.inputs[1])) is None:
            return None
        shape = static_shape(output) or []
        if len(weights.shape) != 2 or len(shape) != 3 or len(static_shape(operand(node)) or []) != 3:
            return None
        if bias is not None and not bias.shape[-1:] == (bias.size,) == (weights.shape[1],):
            return None
        return cls(node, bias, shape)

    def add_as_conv(self, editor: Editor) -> ir.Value:
        """Add nodes that give the result as [N, features, 1, rows], and return that."""
        node, weights = self.product, tensor_of(self.product.inputs[1])
        assert weights is not None
        kernel = np.ascontiguousarray(weights.numpy().T)[:, :, None, None]
        batch, rows, _ = self.shape
        columns = editor.add(node, "Transpose", operand(node), perm=[0, 2, 1])
        columns = editor.add(node, "Reshape", columns, np.array([batch, kernel.shape[1], 1, rows], np.int64))
        bias = None if self.bias is None else self.bias.ravel()
        return editor.add(node, "Conv", columns, kernel, bias, kernel_shape=[1, 1])


def _classes_first(model: Model, job: Job) -> str | None:
    """Give an output with thousands of classes as [N, classes, 1, rows], and transpose it in postprocessing.

    The toolkit logs errors for a Transpose of so many channels. This changes the output, so it is only for a model
    whose answer is decoded in postprocessing anyway.
    """
    if not model.postprocess:
        return None
    graph, editor = model.onnx.graph, Editor(model.onnx)
    changes = []
    for index, port in enumerate(model.outputs):
        layer = Linear.that_gives(graph.outputs[index])
        if layer is None or layer.shape[2] <= _MAX_CHANNELS:
            continue
        batch, rows, classes = layer.shape
        graph.outputs[index] = result = layer.add_as_conv(editor)
        port.source_name, port.name = port.key, str(result.name)
        port.postprocess[:0] = [Reshape(shape=[batch, classes, rows]), Transpose(axes=[0, 2, 1])]
        changes.append(f"{port.key} is now {port.name}, with its {classes:,} classes on the second axis")
    if not changes:
        return None
    remove_dead(graph)
    return "; ".join(changes)


CLASSES_FIRST = Pass("classes-first", _classes_first)
