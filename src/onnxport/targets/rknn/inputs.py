"""How the NPU is fed: NHWC pixels, with the mean and std applied on the device."""

from itertools import takewhile
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.core.interface import Input, Interface
from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.passes.constants import attribute, static_shape
from onnxport.passes.editor import Editor
from onnxport.passes.graph import SHAPE_READERS, is_op, is_used, set_interface
from onnxport.processing import Array, Cast, Layout, Normalize, Reshape

_SMALL_INTEGERS = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.UINT16, ir.DataType.INT16)
_MOVES = ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather")


def _drop_unused_inputs(model: Model, job: Job) -> str | None:
    """The toolkit would drop them silently, and the device binds inputs by position."""
    graph = model.onnx.graph
    unused = [str(value.name) for value in graph.inputs if not is_used(value)]
    set_interface(graph, [value for value in graph.inputs if is_used(value)], list(graph.outputs))
    model.inputs = [port for port in model.inputs if port.name not in unused]
    if unused:
        job.warn(f"The build does not take the input {', '.join(unused)}, because no output depends on it.")
    return f"removed {', '.join(unused)}" if unused else None


def _float_inputs(model: Model, job: Job) -> str | None:
    """The toolkit aborts on small integers. A float holds them exactly, and the board is still fed uint8 pixels."""
    editor, changed = Editor(model.onnx), []
    for value, port in zip(model.onnx.graph.inputs, model.inputs, strict=True):
        if value.dtype not in _SMALL_INTEGERS or not (moved := _until_cast_to_float(value)):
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
    """The toolkit's inputs need an axis."""
    graph, editor, changed = model.onnx.graph, Editor(model.onnx), []
    for index, (value, port) in enumerate(zip(list(graph.inputs), model.inputs, strict=True)):
        if static_shape(value) == [] and not value.is_graph_output():
            graph.inputs[index] = vector = ir.Value(name=port.name, type=value.type, shape=ir.Shape([1]))
            value.replace_all_uses_with(editor.add(graph[0], "Reshape", vector, np.zeros(0, np.int64)))
            port.preprocess = [*port.preprocess, Reshape(shape=[1])]
            changed.append(port.name)
    return f"{', '.join(changed)} now has the shape [1]" if changed else None


DROP_UNUSED_INPUTS = Pass("drop-unused-inputs", _drop_unused_inputs)
FLOAT_INPUTS = Pass("float-inputs", _float_inputs)
SCALARS_AS_VECTORS = Pass("scalar-inputs", _scalars_as_vectors)


def noise_dataset(model: Model) -> list[list[Array]]:
    """For a trial build in int8. Whether it builds, where layers run and their cost do not depend on the samples."""
    random, ports = np.random.default_rng(0), device_interface(model.interface()).inputs
    shapes = [[size for size in port.shape or [] if isinstance(size, int)] for port in ports]
    return [[np.asarray(random.random(shape), port.dtype) for port, shape in zip(ports, shapes, strict=True)]]


def normalization_config(device: Interface) -> dict[str, Any]:
    steps = [next((step for step in port.absorbed if isinstance(step, Normalize)), None) for port in device.inputs]
    if not any(steps):
        return {}
    return {
        "mean_values": [step.mean if step else None for step in steps],
        "std_values": [step.std if step else None for step in steps],
    }


def device_interface(onnx: Interface) -> Interface:
    outputs = [
        port.model_copy(update={"dtype": "float32"}) if (port.dtype or "").startswith("float") else port
        for port in onnx.outputs
    ]
    return Interface(
        inputs=[_device_input(port) for port in onnx.inputs], outputs=outputs, postprocess=onnx.postprocess
    )


def _device_input(port: Input) -> Input:
    if port.shape is None or len(port.shape) != 4:
        return port
    device = port.model_copy(update={"shape": [port.shape[i] for i in (0, 2, 3, 1)], "layout": "NHWC"})
    on_pixels = list(takewhile(lambda step: step.keeps_pixels, port.preprocess))
    rest = port.preprocess[len(on_pixels) :]
    # The file takes the last steps or none: any other step stays with the host, and so must all that come before it.
    if (
        port.kind == "image"
        and all(isinstance(step, Normalize | Layout | Cast) for step in rest)
        and sum(isinstance(step, Normalize) for step in rest) < 2
    ):
        device.dtype, device.preprocess, device.absorbed = "uint8", on_pixels, rest
    elif port.kind != "image" and port.preprocess[-1:] == [Layout(layout="NCHW")]:
        device.preprocess = port.preprocess[:-1]
    else:
        device.preprocess = [*port.preprocess, Layout(layout="NHWC")]
    return device
