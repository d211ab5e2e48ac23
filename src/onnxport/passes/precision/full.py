"""A float16 graph in float32, which is all that the int8 quantisers read. Its inputs and outputs keep their types."""

import numpy as np
import onnx_ir as ir

from onnxport.core.traversal import all_graphs
from onnxport.formats.onnx.tensors import swap_tensors
from onnxport.passes.constants import attribute, operand, tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.precision.formats import FULL, HALF
from onnxport.passes.tidy import inline_functions


def to_full(model: ir.Model) -> None:
    """Convert a float16 graph to float32, which is all that the int8 quantisers read.

    Its inputs and outputs keep their types.
    """
    inline_functions(model)
    graph, editor = model.graph, Editor(model)
    inputs = [value for value in graph.inputs if value.dtype == HALF]
    outputs = [value for value in graph.outputs if value.dtype == HALF and value.producer()]
    swap_tensors(model, _widened)
    for each in all_graphs(graph):
        for value in (*each.inputs, *each.initializers.values(), *(value for node in each for value in node.outputs)):
            if value.type == ir.TensorType(HALF):
                value.type = ir.TensorType(FULL)
        for node in each:
            for name in ("to", "dtype"):
                if attribute(node, name) == HALF:
                    node.attributes[name] = ir.AttrInt64(name, FULL)
    for node in editor.nodes("Cast"):  # A weight that was only stored in float16 becomes the layer's own.
        weight = tensor_of(operand(node))
        if weight is not None and weight.dtype == attribute(node, "to"):
            editor.bypass(node, operand(node))

    for value in inputs:
        full = ir.val(editor.name(f"{value.name}_full"), FULL, value.shape)
        for reader, index in list(value.uses()):
            reader.replace_input_with(index, full)
        value.type = ir.TensorType(HALF)
        graph.insert_before(graph[0], ir.node("Cast", [value], {"to": FULL}, outputs=[full], name=full.name))
    for value in outputs:
        half = ir.val(str(value.name), HALF, value.shape)
        value.name = editor.name(f"{half.name}_full")
        graph.outputs[graph.outputs.index(value)] = half
        graph.append(ir.node("Cast", [value], {"to": HALF}, outputs=[half], name=editor.name(f"{half.name}_cast")))


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype != HALF:
        return tensor
    shape = ir.Shape(tensor.shape.numpy())
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float32)), FULL, shape, name=tensor.name)
