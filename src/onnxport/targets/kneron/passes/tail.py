"""The end of the graph that cannot stay on the NPU, as postprocessing. That changes the outputs, so it takes --task."""

from contextlib import suppress
from functools import partial
from itertools import takewhile

import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.passes.constants import operand
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op, remove_dead
from onnxport.passes.l2_norm import cut_l2_norm
from onnxport.passes.simplify.merging import RESHAPERS
from onnxport.passes.tail_steps import gives_the_same, tail_as_steps
from onnxport.processing import PortStep
from onnxport.targets.kneron.chips import Chip
from onnxport.targets.kneron.limits import faulty_nodes, problem_of
from onnxport.targets.kneron.passes.arithmetic import channels_of, norm_operands
from onnxport.targets.kneron.passes.resizing import steps_within_limits


def _cannot_stay(node: ir.Node, chip: Chip, opset: int) -> bool:
    if is_op(node, *RESHAPERS):
        return "Reshape" not in chip.operators
    return bool(problem_of(node, chip)) and not (is_op(node, "Resize") and steps_within_limits(node, chip, opset))


def _part_to_move(output: ir.Value, chip: Chip, opset: int) -> list[tuple[ir.Node, PortStep]]:
    """Return the nodes before `output` that become postprocessing steps, each with its step, last node first.

    A refused Resize is taken along, which spares the NPU its steps and a large output.
    """
    tail = list(tail_as_steps(output, opset))
    if not any(problem_of(node, chip) for node, _ in tail):
        return []
    tail = list(takewhile(lambda each: gives_the_same(*each, opset), tail))
    if not any(_cannot_stay(node, chip, opset) for node, _ in tail):
        return []
    while not problem_of(tail[-1][0], chip):
        tail.pop()
    return tail


def _move_tails(chip: Chip, model: Model, job: Job) -> str | None:
    graph = model.onnx.graph
    editor = Editor(model.onnx)
    changes = []
    tails = [_part_to_move(output, chip, editor.opset) for output in graph.outputs]
    for index, (port, tail) in enumerate(zip(model.outputs, tails, strict=True)):
        if not tail:
            continue
        nodes, steps = zip(*reversed(tail), strict=True)
        start = operand(nodes[0])
        if start.is_graph_output() or start.producer() is None:
            if not (channels := channels_of(start)):
                continue
            # Each output needs a tensor of its own, and the NPU has no Identity.
            start = editor.add(nodes[0], "BatchNormalization", start, *norm_operands(channels, 1, 0))
        graph.outputs[index] = start
        port.source_name, port.name = port.key, str(start.name)
        port.postprocess[:0] = steps
        changes.append(f"{port.key} is now {port.name}, before its {', '.join(node.op_type for node in nodes)}")
    return f"{'; '.join(changes)} ({remove_dead(graph)} nodes removed)" if changes else None


def _cut_refused_norms(chip: Chip, model: Model, job: Job) -> str | None:
    """Cut off a final L2 normalisation, if that leaves fewer nodes that the chip refuses."""
    trial = model.clone()
    if faulty := faulty_nodes(model.onnx, chip):
        with suppress(OnnxportError):  # It has no norm at its end.
            cut_l2_norm().run(trial, job)
    return cut_l2_norm().run(model, job) if len(faulty_nodes(trial.onnx, chip)) < len(faulty) else None


def tail_passes(chip: Chip) -> list[Pass]:
    return [
        Pass(cut_l2_norm().name, partial(_cut_refused_norms, chip)),
        Pass("tail-to-host", partial(_move_tails, chip)),
    ]
