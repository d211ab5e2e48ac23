"""`--bake-normalization`: moving the mean and std from the processing steps into the graph."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.passes.editor import Editor
from onnxport.processing import Cast, Normalize
from onnxport.program.images import normalization
from onnxport.program.ports import Input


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
