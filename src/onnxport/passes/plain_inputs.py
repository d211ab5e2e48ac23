"""Inputs in the few forms that every device toolchain takes."""

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import MAIN, Model
from onnxport.passes.constants import attribute, static_shape
from onnxport.passes.editor import Editor
from onnxport.passes.graph import SHAPE_READERS, is_op, is_used, set_interface
from onnxport.processing import Cast, Reshape
from onnxport.program.ports import Input

_SMALL_INTEGERS = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.UINT16, ir.DataType.INT16)
_MOVES = ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather")


def _main_inputs(model: Model) -> list[tuple[ir.Value, Input]]:
    """Pair each input of the main graph with its port. A chain also has ports for its later networks."""
    ports = [port for port in model.inputs if port.graph in (None, MAIN)]
    return list(zip(model.onnx.graph.inputs, ports, strict=True))


def _drop_unused_inputs(model: Model, job: Job) -> str | None:
    """Remove each input that nothing reads.

    A toolchain would drop them silently, and a device binds inputs by position.
    """
    graph = model.onnx.graph
    unused = [str(value.name) for value in graph.inputs if not is_used(value)]
    set_interface(graph, [value for value in graph.inputs if is_used(value)], list(graph.outputs))
    model.inputs = [port for port in model.inputs if port.name not in unused]
    if unused:
        job.warn(f"The build does not take the input {', '.join(unused)}, because no output depends on it.")
    return f"removed {', '.join(unused)}" if unused else None


def _float_inputs(model: Model, job: Job) -> str | None:
    """Make an 8- or 16-bit integer input float32, if the graph only rearranges it and then casts it.

    Toolchains abort on small integers, or take them for quantised values. A float holds them exactly.
    """
    editor = Editor(model.onnx)
    changed = []
    for value, port in _main_inputs(model):
        if value.dtype not in _SMALL_INTEGERS:
            continue
        moved = _until_cast_to_float(value)
        if not moved:
            continue
        for each in moved:
            each.type = ir.TensorType(ir.DataType.FLOAT)
        for node in [node for each in moved for node in each.consumers() if is_op(node, "Cast")]:
            if attribute(node, "to") == ir.DataType.FLOAT:
                editor.bypass(node, node.inputs[0] or value)
        port.preprocess = [*port.preprocess, Cast(dtype="float32")]
        changed.append(port.name)
    return f"{', '.join(changed)} is now float32" if changed else None


def _until_cast_to_float(start: ir.Value) -> list[ir.Value]:
    """The tensors that only rearrange this one. Empty if anything but a Cast computes with one of them."""
    moved = [start]
    for value in moved:
        for node, position in value.uses():
            if is_op(node, *_MOVES) and position == 0:
                moved += node.outputs
            elif not is_op(node, "Cast", *SHAPE_READERS):
                return []
    return [] if any(value.is_graph_output() for value in moved) else moved


def _scalars_as_vectors(model: Model, job: Job) -> str | None:
    """Give each scalar input the shape [1], since a device's tensors need an axis."""
    graph = model.onnx.graph
    editor = Editor(model.onnx)
    changed = []
    for index, (value, port) in enumerate(_main_inputs(model)):
        if static_shape(value) == [] and not value.is_graph_output():
            graph.inputs[index] = vector = ir.Value(name=port.name, type=value.type, shape=ir.Shape([1]))
            value.replace_all_uses_with(editor.add(graph[0], "Reshape", vector, np.zeros(0, np.int64)))
            port.preprocess = [*port.preprocess, Reshape(shape=[1])]
            changed.append(port.name)
    return f"{', '.join(changed)} now has the shape [1]" if changed else None


DROP_UNUSED_INPUTS = Pass("drop-unused-inputs", _drop_unused_inputs)
FLOAT_INPUTS = Pass("float-inputs", _float_inputs)
SCALARS_AS_VECTORS = Pass("scalar-inputs", _scalars_as_vectors)
