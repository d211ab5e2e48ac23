"""Passes that change how a model takes its inputs, and update their preprocessing to match.

Most bring an input into one of the few forms that every device toolchain takes.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import MAIN, Model
from onnxport.errors import OnnxportError
from onnxport.passes.constants import attribute, operand, static_shape
from onnxport.passes.editor import Editor
from onnxport.passes.graph import SHAPE_READERS, is_op, is_used, set_interface, unused_name
from onnxport.passes.precision.formats import FULL, HALF, computes_in_half
from onnxport.passes.precision.half import to_full
from onnxport.processing import Cast, Layout, Normalize, Reshape
from onnxport.program.images import image_layout, normalization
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


def _widen(model: Model, job: Job) -> str | None:
    """Turn an fp16 graph into fp32, ports included, for a runtime that is fed float32 whatever its weights are."""
    if not computes_in_half(model.onnx):
        return None
    to_full(model.onnx)
    graph, editor = model.onnx.graph, Editor(model.onnx)
    for value, port in zip(graph.inputs, model.inputs, strict=True):
        if value.dtype == HALF:
            value.dtype = FULL
            port.preprocess = [*port.preprocess, Cast(dtype="float32")]
    for value in graph.outputs:
        if value.dtype == HALF:
            value.dtype = FULL
    for node in editor.nodes("Cast"):
        if operand(node).dtype == FULL and attribute(node, "to") in (FULL, HALF):
            editor.bypass(node, operand(node))
    return "turned the fp16 source into fp32"


WIDEN = Pass("widen", _widen)


def _channels_first(model: Model, job: Job) -> str | None:
    """Make each NHWC image input NCHW. NPU toolchains take axis 1 for the channels, whatever the graph does next."""
    graph = model.onnx.graph
    moved = []
    for index, port in enumerate(model.interface().inputs):
        if image_layout(port) == "NHWC" and port.shape and not graph.inputs[index].is_graph_output():
            old = graph.inputs[index]
            old.name = unused_name(graph, f"{port.name}_nhwc")
            new = ir.Value(name=port.name, type=old.type, shape=ir.Shape([port.shape[i] for i in (0, 3, 1, 2)]))
            back = ir.node("Transpose", [new], {"perm": [0, 2, 3, 1]})
            old.replace_all_uses_with(back.outputs[0])
            back.outputs[0].name = old.name
            graph.inputs[index] = new
            graph.insert_before(graph[0], back)
            model.inputs[index].layout = "NCHW"
            model.inputs[index].preprocess.append(Layout(layout="NCHW"))
            moved.append(port.name)
    return f"{', '.join(moved)} is now NCHW" if moved else None


CHANNELS_FIRST = Pass("channels-first", _channels_first)


def normalized_inputs(model: Model, editor: Editor) -> Iterator[tuple[Input, Normalize, ir.Node]]:
    """Put an Identity behind each input that has a mean and std, and yield the port, its step and that node."""
    ports = [(port, step) for port in model.inputs if (step := normalization(port))]
    if not ports:
        raise OnnxportError("--bake-normalization: there is no normalisation to bake.", "Give --mean and --std.")
    graph = model.onnx.graph
    for port, step in ports:
        value = next(value for value in graph.inputs if value.name == port.name)
        if value.is_graph_output():
            raise OnnxportError(
                f"--bake-normalization: {port.name!r} is also an output.", "Leave it out with --outputs."
            )
        normalized = ir.Value(name=editor.name(f"{port.name}_normalized"), type=value.type, shape=value.shape)
        value.replace_all_uses_with(normalized)
        node = ir.node("Identity", [value], outputs=[normalized], name=normalized.name)
        graph.insert_before(graph[0], node)
        port.baked = step
        yield port, step, node


def _bake(model: Model, job: Job) -> str:
    """With --bake-normalization, move each input's mean and std from its preprocessing into the graph."""
    # Nodes of their own: folded into a Conv, the mean would be missing from its zero padding.
    editor = Editor(model.onnx)
    baked = []
    for port, step, node in normalized_inputs(model, editor):
        dtype = (node.outputs[0].dtype or ir.DataType.FLOAT).numpy()
        shape = (1, -1, 1, 1) if port.layout == "NCHW" else (-1,)
        mean, std = (np.array(values, dtype).reshape(shape) for values in (step.mean, step.std))
        editor.replace_op(node, "Div", editor.add(node, "Sub", node.inputs[0], mean), std)
        port.preprocess = [each for each in port.preprocess if not isinstance(each, Normalize | Cast)]
        port.preprocess.append(Cast(dtype=dtype.name))
        baked.append(port.name)
    return f"{', '.join(baked)} now takes pixels from 0 to 255"


BAKE_NORMALIZATION = Pass("bake-normalization", _bake)
