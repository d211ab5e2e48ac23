"""The first tensor in which two graphs differ, among those that have the same name in both."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.manifest import Divergence, LayerError, Limits
from onnxport.core.model import Model
from onnxport.core.running import Sample
from onnxport.errors import RunError
from onnxport.passes.graph import is_op, values_by_name
from onnxport.passes.observe import ending_at, scratch_runner
from onnxport.passes.rankings import downstream
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Interface, Output, shape_text
from onnxport.verification.errors import Scale, non_finite_mismatch

_TENSORS_AT_ONCE = 400


def first_divergence(reference: Model, candidate: Model, sample: Sample, limits: Limits, job: Job) -> Divergence | None:
    theirs, ours = values_by_name(reference.onnx.graph), values_by_name(candidate.onnx.graph)
    shared = [name for name, value in ours.items() if value.producer() and name in theirs and theirs[name].producer()]
    found, layers = None, []
    reordered: set[ir.Value] = set()
    for name, expected, actual in _pairs(reference, candidate, shared, sample, job):
        problem, error = _difference(expected, actual, limits)
        if problem and found is None and _is_order_of_ties(ours[name], expected, actual):
            reordered = downstream(candidate.onnx.graph, [*reordered, ours[name]])
        if ours[name] in reordered:  # Position by position, it says nothing.
            continue
        layers.append(LayerError(tensor=name, relative_l2=error))
        if problem and found is None:
            node = ours[name].producer()
            assert isinstance(node, ir.Node)
            found = Divergence(
                tensor=name,
                node=node.name,
                operator=node.op_type,
                sample=sample.name,
                reason=problem,
                relative_l2=error,
            )
    return found and found.model_copy(update={"layers": layers})


def _is_order_of_ties(value: ir.Value, expected: Array, actual: Array) -> bool:
    """For a tensor that differs although all before it agree: a TopK's indices then differ only among equal scores."""
    return is_op(value.producer(), "TopK") and value.index() == 1 and expected.shape == actual.shape


def _pairs(
    reference: Model, candidate: Model, names: Sequence[str], sample: Sample, job: Job
) -> Iterator[tuple[str, Array, Array]]:
    for start in range(0, len(names), _TENSORS_AT_ONCE):
        some = names[start : start + _TENSORS_AT_ONCE]
        try:
            expected, actual = (_tensors(model, some, sample, job) for model in (reference, candidate))
        except RunError:
            return
        yield from ((name, expected[name], actual[name]) for name in some)


def _tensors(model: Model, names: Sequence[str], sample: Sample, job: Job) -> Tensors:
    interface = Interface(inputs=model.inputs, outputs=[Output(name=name) for name in names])
    with scratch_runner(ending_at(model.onnx, names), job).through(interface).open() as run:
        return run(sample.values)


def _difference(expected: Array, actual: Array, limits: Limits) -> tuple[str | None, float | None]:
    if expected.shape != actual.shape:
        return f"its shape is {shape_text(actual.shape)} instead of {shape_text(expected.shape)}", None
    if expected.dtype.kind != "f" or actual.dtype.kind != "f":
        wrong = np.count_nonzero(expected != actual)
        return (f"{wrong} of {expected.size} values differ", None) if wrong else (None, 0.0)
    if problem := non_finite_mismatch(expected, actual):
        return problem, None
    errors = Scale([expected], Precision.FP32, channels=False).errors(expected, actual)
    return errors.excess(limits), float(f"{min(errors.relative_l2, 1e300):.3g}")
