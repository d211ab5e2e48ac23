"""A last linear layer with thousands of classes, as in a recogniser of Chinese text, stays on the NPU."""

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


def _linear_layer(output: ir.Value) -> tuple[ir.Node, Array, Array | None] | None:
    """Return the MatMul that gives `output`, with its constant weights and any bias that is added after it."""
    node, bias = output.producer(), None
    if node and is_op(node, "Add"):
        product, addend = sorted((operand(node), operand(node, 1)), key=lambda each: tensor_of(each) is not None)
        node, bias = product.producer(), array_of(addend)
        if bias is None:
            return None
    if node is None or not is_op(node, "MatMul") or (matrix := tensor_of(node.inputs[1])) is None:
        return None
    weights = matrix.numpy()
    if weights.ndim != 2 or (bias is not None and not bias.shape[-1:] == weights.shape[1:] == (bias.size,)):
        return None
    return node, weights, bias


def _classes_first(model: Model, job: Job) -> str | None:
    """Give an output of [N, rows, classes] as [N, classes, 1, rows], and transpose it in postprocessing.

    The toolkit makes a Conv of the layer, and cannot transpose its result with so many channels: it logs errors. This
    changes the output, so it is only for a model whose answer is decoded in postprocessing anyway.
    """
    if not model.postprocess:
        return None
    graph, editor = model.onnx.graph, Editor(model.onnx)
    changes = []
    for index, port in enumerate(model.outputs):
        shape = static_shape(graph.outputs[index]) or []
        if len(shape) != 3 or shape[2] <= _MAX_CHANNELS or (layer := _linear_layer(graph.outputs[index])) is None:
            continue
        node, weights, bias = layer
        if len(static_shape(operand(node)) or []) != 3:
            continue
        batch, rows, classes = shape
        columns = editor.add(node, "Transpose", operand(node), perm=[0, 2, 1])
        columns = editor.add(node, "Reshape", columns, np.array([batch, len(weights), 1, rows], np.int64))
        kernel = np.ascontiguousarray(weights.T)[:, :, None, None]
        result = editor.add(node, "Conv", columns, kernel, None if bias is None else bias.ravel(), kernel_shape=[1, 1])
        graph.outputs[index] = result
        port.source_name, port.name = port.key, str(result.name)
        port.postprocess[:0] = [Reshape(shape=[batch, classes, rows]), Transpose(axes=[0, 2, 1])]
        changes.append(f"{port.key} is now {port.name}, with its {classes:,} classes on the second axis")
    if not changes:
        return None
    remove_dead(graph)
    return "; ".join(changes)


CLASSES_FIRST = Pass("classes-first", _classes_first)
