"""Image inputs in NCHW. NPU toolchains take axis 1 for the channels, whatever the graph does next."""

import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.passes.graph import unused_name
from onnxport.processing import Layout
from onnxport.program.images import image_layout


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
