"""Checks in onnxruntime that stand in for ARM, where ncnn keeps floats in fp16. On a PC it cannot show an overflow."""

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.running import Candidate
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op, varying_values
from onnxport.passes.precision.as_written import as_written_runner
from onnxport.passes.precision.formats import FULL, HALF
from onnxport.passes.precision.half import to_half
from onnxport.precision import Precision
from onnxport.program.ports import Interface
from onnxport.quantization.qdq import take_over_output

_ON_ARM = "ncnn computes in fp16 on ARM, and this check simulates that. If only it fails, use --precision fp32."


def fp16_on_arm(model: Model, job: Job) -> Candidate:
    """Return a candidate that rounds every tensor to fp16."""

    def halved() -> ir.Model:
        onnx = model.onnx.clone()
        to_half(onnx, ranges={})
        return onnx

    interface = model.interface()
    runner = as_written_runner(halved, job.scratch).through(interface)
    return Candidate("the graph in fp16", runner, Precision.FP16, interface=interface, note=_ON_ARM)


def int8_on_arm(qdq: ir.Model, interface: Interface, job: Job) -> Candidate:
    """Return a candidate that runs a QDQ graph with fp16 tensors between its layers."""
    runner = as_written_runner(lambda: _with_tensors_in_half(qdq), job.scratch).through(interface)
    return Candidate("the graph in int8 and fp16", runner, Precision.INT8, interface=interface, note=_ON_ARM)


def _with_tensors_in_half(qdq: ir.Model) -> ir.Model:
    """Return a copy in which each tensor that ncnn stores goes through fp16. Scales and sums keep their 32 bits."""
    onnx = qdq.clone()
    graph, editor, varying = onnx.graph, Editor(onnx), varying_values(onnx.graph)
    results = [value for node in graph if not is_op(node, "DequantizeLinear") for value in node.outputs]
    for value in (*graph.inputs, *results):
        if value not in varying or value.dtype != FULL or not value.name:
            continue
        half = ir.val(editor.name(f"{value.name}_half"), HALF)
        stored = ir.val(editor.name(f"{value.name}_stored"), FULL, value.shape)
        for node, index in list(value.uses()):
            node.replace_input_with(index, stored)
        casts = [
            ir.node("Cast", [value], {"to": HALF}, outputs=[half]),
            ir.node("Cast", [half], {"to": FULL}, outputs=[stored]),
        ]
        if producer := value.producer():
            graph.insert_after(producer, casts)
            take_over_output(value, stored, editor)
        else:
            graph.insert_before(graph[0], casts)
    return onnx
