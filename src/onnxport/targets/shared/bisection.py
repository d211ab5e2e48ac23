"""Finding the node that a toolchain cannot build, by building ever shorter and longer beginnings of the graph."""

import shlex
from bisect import bisect_left
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.core.arrays import distance, finite, rms
from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.names import source_tensors
from onnxport.core.running import Sample
from onnxport.core.target import Artifacts
from onnxport.errors import RunError
from onnxport.passes.graph import (
    data_inputs,
    is_used,
    node_text,
    remove_dead,
    set_interface,
    values_by_name,
    varying_values,
)
from onnxport.passes.observe import scratch_runner
from onnxport.passes.shapes import infer_shapes
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.program.statements import feed_for

_WRONG = {Precision.FP32: 1e-2, Precision.FP16: 1e-1}
"""A relative L2 error that no ordinary rounding explains."""


def with_node(error: RunError, model: Model, build: Callable[[ir.Model], object]) -> RunError:
    """Add to the error of a build the first node that causes it and a cut that builds, where those can be found."""
    if not _succeeds(build, _one_relu()) or (found := first_failing_node(model, build)) is None:
        return error
    return RunError(f"The build fails at {node_text(found[0])}. {error.message}", remedy_for(found[1]), log=error.log)


def _succeeds(build: Callable[[ir.Model], object], part: ir.Model) -> bool:
    try:
        build(part)
    except RunError:
        return False
    return True


def first_failing_node(model: Model, build: Callable[[ir.Model], object]) -> tuple[ir.Node, list[str] | None] | None:
    """Return the first node with which `build` raises, and the tensors at which to end the graph before it."""
    onnx = model.onnx.clone()
    infer_shapes(onnx)
    varying = varying_values(onnx.graph)
    nodes = [node for node in onnx.graph if node.outputs[0] in varying]

    builds = partial(_succeeds, build)

    def fails_up_to(index: int) -> bool:
        log.info("Looking for the node at which the build goes wrong: %d of %d nodes", index + 1, len(nodes))
        return not builds(_ending_at(onnx, _ends_without(onnx.graph, nodes[index + 1 :])))

    first = bisect_left(range(len(nodes)), True, key=fails_up_to)
    if first == len(nodes):
        return None
    known = source_tensors(model.onnx.graph)
    for dropped in ([nodes[first]], nodes[first:]):
        ends = _ends_without(onnx.graph, dropped, known)
        if ends and builds(_ending_at(onnx, ends)):
            return nodes[first], ends
    return nodes[first], None


def first_wrong_node(
    build: Callable[[Model], Artifacts], precision: Precision, model: Model, job: Job, sample: Sample
) -> str | None:
    """Say at which node a build first differs from onnxruntime on `sample`, or return None.

    A converter may misread an operator and say nothing.
    """
    feed = feed_for(model.interface().inputs, sample.values)

    def compare(onnx: ir.Model) -> None:
        part = Model.of(onnx)
        values: Tensors = {str(value.name): feed[str(value.name)] for value in onnx.graph.inputs}
        artifacts = build(part)
        candidate = next(each for each in artifacts.candidates if each.file == artifacts.main_file)
        with scratch_runner(onnx, job).open() as ours, candidate.runner.open() as theirs:
            expected, actual = ours(values), theirs(values)
        if any(_differ(expected[name], actual[name], _WRONG[precision]) for name in expected):
            raise RunError("The answers differ.")

    found = None if _succeeds(compare, model.onnx) else first_failing_node(model, compare)
    return f"Its answers first differ at {node_text(found[0])}. {remedy_for(found[1])}" if found else None


def _differ(expected: Array, actual: Array, limit: float) -> bool:
    if actual.shape != expected.shape or (np.isfinite(actual) != np.isfinite(expected)).any():
        return True
    return rms(distance(expected, actual)) > limit * rms(finite(expected))


def _ends_without(graph: ir.Graph, dropped: Collection[ir.Node], known: Collection[str] | None = None) -> list[str]:
    """The tensors at which the graph ends, when these nodes and all that follows them are left out.

    With `known`, it ends earlier wherever a tensor has another name than those.
    """
    gone, varying = set(dropped), varying_values(graph)
    for node in graph:
        if any(value.producer() in gone for value in data_inputs(node)):
            gone.add(node)
    read = [*(value for node in graph if node in gone for value in data_inputs(node)), *graph.outputs]
    ends = {}
    for value in read:
        producer = value.producer()
        if value in varying and producer and producer not in gone:
            ends[str(value.name)] = producer
    unknown = {node for name, node in ends.items() if known is not None and name not in known}
    return _ends_without(graph, gone | unknown, known) if unknown else list(ends)


def _ending_at(onnx: ir.Model, names: list[str]) -> ir.Model:
    part = onnx.clone()
    graph, values = part.graph, values_by_name(part.graph)
    set_interface(graph, list(graph.inputs), [values[name] for name in names])
    remove_dead(graph)
    set_interface(graph, [*filter(is_used, graph.inputs)], list(graph.outputs))
    return part


def _one_relu() -> ir.Model:
    """Return a graph of one Relu. If not even this builds, no node is to blame."""
    return ir.from_onnx_text(
        '<ir_version: 8, opset_import: ["": 17]> relu (float[1,8,4,4] x) => (float[1,8,4,4] y) { y = Relu(x) }'
    )


def remedy_for(cut: list[str] | None) -> str:
    """Return the next step for a node that fails. `cut` names the tensors at which the graph can end before it."""
    replace = "Replace that operator in the model, and export it again."
    if cut is None:
        return replace
    outputs = " ".join(f"--outputs {shlex.quote(name)}" for name in cut)
    return f"{replace} Or export the part before it, which builds, and run the rest on the CPU: {outputs}"
