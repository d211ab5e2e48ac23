"""Output shapes that a file declares and its answers contradict. Exporters often write the size that they traced."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.manifest import WHOLE_MODEL
from onnxport.core.model import MAIN, Model, ModelKind, shape_of
from onnxport.program.ports import Dimension, shape_text
from onnxport.verification.reference import Expected


def correct_output_shapes(model: Model, expected: Sequence[Expected], job: Job) -> None:
    """Call it before the build, so that both the file and the manifest get the shapes."""
    answers = next((each.outputs for each in expected if each.reference.part == WHOLE_MODEL), None)
    if not answers or model.kind != ModelKind.DENSE or MAIN not in model.graphs:
        return
    graph, changes = model.onnx.graph, []
    is_static = all(value.shape is not None and None not in _fixed_sizes(value) for value in graph.inputs)
    keys = {port.name: port.key for port in model.outputs if not port.score_steps and port.key in answers[0]}
    for value in graph.outputs:
        declared = shape_of(value)
        if value.name not in keys or declared is None or not isinstance(value.type, ir.TensorType):
            continue
        seen = {answer[keys[value.name]].shape for answer in answers}
        if value.producer() and (shape := _fitting(declared, seen, is_static=is_static)) != declared:
            value.shape = ir.Shape(shape)
            changes.append(f"{value.name}: {shape_text(declared)} to {shape_text(shape)}")
    if changes:
        job.record("output-shapes", "; ".join(changes))


def _fixed_sizes(value: ir.Value) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape_of(value) or []]


def _fitting(declared: list[Dimension], seen: set[tuple[int, ...]], *, is_static: bool) -> list[Dimension]:
    """A size that all samples share may still follow a dynamic dimension of the input."""
    if len({len(shape) for shape in seen}) > 1:
        return declared  # ONNX has no valid way to leave a rank open.
    axes = [set(sizes) for sizes in zip(*seen, strict=True)]
    found: list[Dimension] = [min(sizes) if is_static and len(sizes) == 1 else None for sizes in axes]
    if len(declared) != len(found):
        return found
    return [
        new if isinstance(old, int) and sizes != {old} else old
        for old, new, sizes in zip(declared, found, axes, strict=True)
    ]
