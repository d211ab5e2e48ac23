"""Finding a trailing L2 normalisation, and `--cut-l2-norm`, which moves it from the graph into postprocessing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model, dtype_of, shape_of
from onnxport.errors import OnnxportError, RunError
from onnxport.passes.graph import data_inputs, find_values, is_op, node_text, remove_dead, unused_name, varying_values
from onnxport.passes.l2_norm.fit import Shapes, Tail, Trial, fit, isolate, scalar_constants, tails, try_out
from onnxport.passes.observe import complete_types, observe
from onnxport.passes.shapes import infer_shapes
from onnxport.processing import Cast, L2Normalize, PortStep, Reshape

_ROWS = 3
_MEANS = ("ReduceMean", "RMSNormalization", "SimplifiedLayerNormalization")
_REDUCERS = (
    *_MEANS,
    "ReduceL1",
    "ReduceL2",
    "ReduceSum",
    "ReduceSumSquare",
    "LpNormalization",
    "LayerNormalization",
    "Einsum",
    "GlobalLpPool",
    "InstanceNormalization",
)
_PASS_THROUGH = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast")


@dataclass(frozen=True)
class Norm:
    """`output` is `step` of `tensor`, once that has the output's shape."""

    tensor: ir.Value
    output: ir.Value
    step: L2Normalize
    tensor_shape: tuple[int, ...]
    output_shape: tuple[int, ...]


def find_norm(model: Model, output: ir.Value, job: Job, *, start: ir.Value | None = None) -> Norm | str:
    """Return the L2 norm that ends in `output`, or the reason why there is none.

    With `start`, only a norm of that tensor counts. Shapes must have been inferred.
    """
    options = [tail for tail in tails(output) if start in (None, tail.start) and _could_be_norm(tail)]
    shapes = _shapes(model, options, job)
    results = [result for tail in options if (result := _examine(tail, model, shapes, job))]
    norms = [result for result in results if isinstance(result, Norm)]
    # Where the norm is repeated, the tensor to keep is the one before the first of them.
    raw = [
        norm
        for index, norm in enumerate(norms)
        if not any(_is_norm_of(norm.tensor, earlier.tensor, model, job) for earlier in norms[index + 1 :])
    ]
    if raw:
        return next((norm for norm in raw if norm.tensor_shape == norm.output_shape), raw[0])
    return str(results[0]) if results else _why_not(output, bool(options))


def likely_tensors(output: ir.Value) -> list[str]:
    """Name the tensors at which a user might want to cut: before the last reduction, and after the last layer."""
    found = []
    for node in _last_nodes(output):
        if is_op(node, *_REDUCERS) and (value := node.inputs[0]):
            while (square := value.producer()) and is_op(square, "Pow", "Abs", "Mul") and square.inputs[0]:
                value = square.inputs[0]
            found.append(value)
    found += [tail.start for tail in tails(output)][::-1]
    return list(dict.fromkeys(str(value.name) for value in found or [output]))[:4]


def _could_be_norm(tail: Tail) -> bool:
    is_float = tail.start.dtype is None or tail.start.dtype.is_floating_point()
    return is_float and not all(is_op(node, *_PASS_THROUGH) for node in tail.nodes)


def _is_norm_of(value: ir.Value, earlier: ir.Value, model: Model, job: Job) -> bool:
    return isinstance(find_norm(model, value, job, start=earlier), Norm)


def _shapes(model: Model, options: list[Tail], job: Job) -> Shapes:
    """A concrete shape for each input of the tails: inferred where only the batch is dynamic, else observed."""
    values = list(dict.fromkeys(value for tail in options for value in (tail.start, *tail.shape_inputs())))
    if all(value.dtype and value.shape is not None and _only_batch_is_dynamic(value.shape) for value in values):
        return {
            value: tuple(size if isinstance(size, int) else _ROWS for size in value.shape or ()) for value in values
        }
    seen = observe(model, [str(value.name) for value in values], job)
    if not seen:
        return {}
    largest = max(seen, key=lambda tensors: sum(array.size for array in tensors.values()))
    for value in values:
        value.type = value.type or ir.TensorType(ir.DataType.from_numpy(largest[str(value.name)].dtype))
    return {value: largest[str(value.name)].shape for value in values}


def _only_batch_is_dynamic(shape: ir.Shape) -> bool:
    return all(isinstance(size, int) for size in shape[1:] or shape)


def _examine(tail: Tail, model: Model, shapes: Shapes, job: Job) -> Norm | str | None:
    """Run a tail, and return the norm that it computes, or why a look-alike is none, or None if it is neither."""
    if tail.start not in shapes:
        return "its shape cannot be inferred and the model does not run; give --shape or --samples"
    if not math.prod(shapes[tail.start]):
        return None
    isolated = isolate(tail, model.onnx)
    try:
        trials = try_out(tail, isolated, shapes, job)
    except RunError:
        return None
    step = fit(trials, scalar_constants(isolated))
    if not isinstance(step, L2Normalize):
        return step
    shape = trials[0].after.shape
    if any(is_op(node, *_MEANS) for node in tail.nodes) and math.isclose(step.scale**2, shape[step.axis], rel_tol=1e-3):
        return "it is an RMS normalisation"
    return Norm(tail.start, tail.end, step, shapes[tail.start], shape)


def _last_nodes(output: ir.Value, count: int = 24) -> list[ir.Node]:
    assert isinstance(output.graph, ir.Graph)
    wanted = {output}
    varying = varying_values(output.graph)
    nodes = []
    for node in reversed(output.graph):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted |= set(data_inputs(node)) & varying
    return nodes[:count]


def _why_not(output: ir.Value, tried: bool) -> str:
    """Explain why `output` is no L2 norm. `tried` says whether any tail was a candidate."""
    nodes = [node for node in _last_nodes(output) if not is_op(node, *_PASS_THROUGH)]
    if not nodes:
        return "nothing is computed for it"
    last = node_text(nodes[0])
    reducer = next((node for node in nodes if is_op(node, *_REDUCERS)), None)
    if reducer is None:
        return f"it ends in {last}, and no norm is taken before that"
    if is_op(reducer, *_MEANS, "LayerNormalization") and tried:
        return f"it takes a mean in {node_text(reducer)}, as LayerNorm and RMSNorm do"
    if is_op(nodes[0], "Div", "Mul"):
        return f"{last} scales it by something other than the L2 norm of its own rows, such as another tensor's norm"
    return f"it ends in {last}, which is not a division by its norm"


def cut_l2_norm(starts: Sequence[str] = ()) -> Pass:
    """The pass that moves trailing L2 norms into postprocessing. `starts` may name the tensors before them."""
    return Pass("cut-l2-norm", partial(_cut_l2_norm, starts))


def _cut_l2_norm(starts: Sequence[str], model: Model, job: Job) -> str:
    graph = model.onnx.graph
    infer_shapes(model.onnx)
    named: list[ir.Value | None] = [*find_values(graph, list(starts), "--outputs")]
    norms = [norm for start in named or [None] for norm in _required_norms(model, start, job)]
    norms = list({norm.output: norm for norm in norms}.values())
    complete_types(model, [norm.tensor for norm in norms], job)
    changes = []
    for norm in norms:
        index = graph.outputs.index(norm.output)
        port = model.outputs[index]
        graph.outputs[index] = kept = _own_output(norm.tensor, graph)
        port.source_name, port.name, port.task = port.key, str(kept.name), port.task or "embedding"
        port.postprocess[:0] = _postprocessing_steps(norm)
        changes.append(f"{port.key} is now {port.name}, before its L2 norm")
    return f"{'; '.join(changes)} ({remove_dead(graph)} nodes removed)"


def _required_norms(model: Model, start: ir.Value | None, job: Job) -> list[Norm]:
    """Find the norms of the outputs, of `start` if that is given. Raise an error with the reasons if there is none."""
    outputs = list(model.onnx.graph.outputs)
    results = [find_norm(model, output, job, start=start) for output in outputs]
    norms = [result for result in results if isinstance(result, Norm)]
    if start is not None and not norms:
        norms = _observed_norms(model, start, job)
    if norms:
        return norms
    what = "an L2 normalisation" if start is None else f"the L2 normalisation of {start.name!r}"
    reasons = [f"{output.name!r} is not {what}: {why}." for output, why in zip(outputs, results, strict=True)]
    likely = ", ".join(dict.fromkeys(name for output in outputs[:4] for name in likely_tensors(output)))
    raise OnnxportError(
        "--cut-l2-norm: output " + "\n  Output ".join(reasons[:4]),
        f"To cut anyway, drop --cut-l2-norm and name a tensor with --outputs. Likely tensors: {likely}",
    )


def _observed_norms(model: Model, start: ir.Value, job: Job) -> list[Norm]:
    """Find the outputs that are the norm of `start` by running the model, since another branch may compute the norm."""
    outputs = [value for value in model.onnx.graph.outputs if value is not start]
    unexplained = [value for value in outputs if start not in (tail.start for tail in tails(value))]
    seen = observe(model, [str(value.name) for value in (start, *unexplained)], job) if unexplained else []
    norms = []
    for output in unexplained:
        pairs = [(tensors[str(start.name)], tensors[str(output.name)]) for tensors in seen]
        trials = [
            Trial(1.0, before.reshape(after.shape), after)
            for before, after in pairs
            if before.size == after.size and before.dtype.kind == after.dtype.kind == "f" and np.any(before)
        ]
        step = fit(trials, []) if len(trials) == len(pairs) >= 2 else None
        if isinstance(step, L2Normalize):
            norms.append(Norm(start, output, step, pairs[0][0].shape, pairs[0][1].shape))
    return norms


def _own_output(tensor: ir.Value, graph: ir.Graph) -> ir.Value:
    if not tensor.is_graph_output() and not tensor.is_graph_input():
        return tensor
    copy = ir.Value(name=unused_name(graph, f"{tensor.name}_raw"), type=tensor.type, shape=tensor.shape)
    graph.append(ir.node("Identity", [tensor], outputs=[copy]))
    return copy


def _postprocessing_steps(norm: Norm) -> list[PortStep]:
    steps: list[PortStep] = [norm.step]
    if norm.tensor_shape != norm.output_shape:
        declared = shape_of(norm.output) or [None, *norm.output_shape[1:]]
        dynamic_axes = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
        shape = [-1 if axis in dynamic_axes[:1] else size for axis, size in enumerate(norm.output_shape)]
        steps.insert(0, Reshape(shape=shape))
    dtype = dtype_of(norm.output)
    if dtype and (dtype, dtype_of(norm.tensor)) != ("float32", "float32"):
        steps.append(Cast(dtype=dtype))
    return steps
