"""`--cut-l2-norm`: move a trailing L2 normalisation out of the graph and into the processing steps."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model, dtype_of, shape_of
from onnxport.errors import OnnxportError
from onnxport.passes.graph import find_values, remove_dead, unused_name
from onnxport.passes.l2_norm.find import Norm, find_norm, likely_tensors
from onnxport.passes.l2_norm.fit import fit
from onnxport.passes.l2_norm.tail import Trial, tails
from onnxport.passes.observe import complete_types, observe
from onnxport.passes.shapes import infer_shapes
from onnxport.processing import Cast, L2Normalize, PortStep, Reshape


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
