"""A LiDAR detector's encoder and head as one graph, for a runtime that can run both."""

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import MAIN, Model, ModelKind
from onnxport.formats.sparse import COORDS
from onnxport.passes.tape import OpTape, zeros
from onnxport.processing.points import ScatterPillars
from onnxport.program import Interface, Program


def _join(model: Model, job: Job) -> str | None:
    """Join a LiDAR detector's two graphs, with any scatter between them. Other models stay as they are."""
    if len(model.graphs) == 1 or model.kind is ModelKind.DENSE_PROGRAM:
        return None
    first, second = map(model.part, model.program.order)
    graph, later = first.onnx.graph, second.onnx.graph
    between = graph.outputs.pop()
    step = next(iter(second.inputs[0].preprocess), None)
    if isinstance(step, ScatterPillars):
        between = _scatter(between, step, first)
    model.kept_in_float = frozenset(str(node.name) for node in graph)
    later.inputs.pop().replace_all_uses_with(between)
    nodes = list(later)
    outputs = list(later.outputs)
    weights = list(later.initializers.values())
    later.outputs.clear()
    later.initializers.clear()
    later.remove(nodes)
    graph.extend(nodes)
    graph.outputs.extend(outputs)
    for weight in weights:
        graph.register_initializer(weight)
    interface = Interface(inputs=first.inputs, outputs=second.outputs, postprocess=second.postprocess)
    model.graphs = {MAIN: first.onnx}
    model.program = Program.chain({MAIN: interface})
    model.kind = ModelKind.DENSE
    parts = "the encoder, the scatter" if step is not None else "the encoder"
    return f"joined {parts} and the head in one graph"


def _scatter(encoded: ir.Value, step: ScatterPillars, encoder: Model) -> ir.Value:
    """Add the nodes that scatter [1, channels, pillars, 1] onto the map. The cells become a second input."""
    coords = ir.val(COORDS, ir.DataType.INT32, ir.Shape(["N", 4]))
    features = encoder.inputs[0]
    encoder.onnx.graph.inputs.append(coords)
    steps = [features.preprocess[0].model_copy(update={"take": "coords"})]
    encoder.inputs.append(features.model_copy(update={"name": COORDS, "preprocess": steps}))
    assert encoded.shape is not None
    op = OpTape(encoder.onnx.graph, "scatter")
    channels = encoded.shape[1]
    assert isinstance(channels, int)
    cells = op.Cast(op.Gather(coords, [2, 3], axis=1), to=ir.DataType.INT64)
    rows = op.Transpose(op.Squeeze(encoded, [0, 3]), perm=[1, 0])
    canvas = op.ScatterND(zeros(op, [step.height, step.width, channels], np.float32), cells, rows)
    return op.Unsqueeze(op.Transpose(canvas, perm=[2, 0, 1]), [0])


JOIN_STAGES = Pass("join-stages", _join)
