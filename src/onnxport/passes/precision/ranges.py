"""How large each tensor of a graph gets, and the warning that follows for int8."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.running import Run, Sample
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op
from onnxport.passes.observe import scratch_runner, without_output_shapes
from onnxport.passes.shapes import infer_shapes
from onnxport.processing import Tensors
from onnxport.program.ports import Input
from onnxport.program.statements import feed_for

Ranges = dict[str, float]
"""The largest magnitude of each float32 tensor, by name."""
_MIXED = 32
"""Parts this far apart leave the smaller one three of its eight bits."""
_MOVES_DATA = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat")


def feeds_of(ports: Sequence[Input], samples: Iterable[Sample]) -> Iterator[Tensors]:
    """What the graph itself is given for each sample, one at a time."""
    return (feed_for(ports, sample.values) for sample in samples)


def measure_ranges(model: ir.Model, ports: Sequence[Input], samples: Sequence[Sample], job: Job) -> Ranges:
    """Run the samples, and return the largest magnitude that each float32 tensor of the main graph reaches."""
    probed = without_output_shapes(model)
    infer_shapes(probed)
    graph, editor = probed.graph, Editor(probed)
    tensors = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    names = {}
    for value in tensors:
        if not value.name or value.dtype != ir.DataType.FLOAT:
            continue
        magnitude = ir.node("Abs", [value], outputs=[ir.Value(name=editor.name(f"{value.name}_abs"))])
        largest = ir.val(editor.name(f"{value.name}_largest"), ir.DataType.FLOAT, ())
        graph.extend([magnitude, ir.node("ReduceMax", magnitude.outputs, {"keepdims": 0}, outputs=[largest])])
        graph.outputs.append(largest)
        names[str(largest.name)] = str(value.name)
    ranges = dict.fromkeys(names.values(), 0.0)

    def probe(run: Run, sample: Sample) -> Tensors:
        return run(feed_for(ports, sample.values))

    for results in scratch_runner(probed, job).each("Measuring the range of each tensor", probe, samples):
        for name, tensor in names.items():
            ranges[tensor] = max(ranges[tensor], float(np.nan_to_num(results[name], nan=0, posinf=np.inf)))
    return ranges


def joins_tensors(model: ir.Model) -> bool:
    """Whether an output is a concatenation. Only then is there anything for `warn_of_mixed_scales` to find."""
    return any(len(_parts(output)) > 1 for output in model.graph.outputs)


def warn_of_mixed_scales(model: ir.Model, ranges: Ranges, job: Job) -> None:
    """Warn of each output that joins tensors of very different ranges.

    int8 has one scale for a whole tensor, so scores that are joined to box coordinates become zeros.
    """
    for output in model.graph.outputs:
        parts = {str(part.name): size for part in _parts(output) if (size := ranges.get(str(part.name)))}
        if parts and max(parts.values()) > _MIXED * min(parts.values()):
            small, large = min(parts, key=parts.__getitem__), max(parts, key=parts.__getitem__)
            job.warn(
                f"Output {output.name!r} joins very different scales: {large!r} reaches {parts[large]:.3g} and "
                f"{small!r} only {parts[small]:.3g}. In int8 they share one scale, and the small values may be lost. "
                f"To keep them apart, cut with {' '.join(f'--outputs {name}' for name in parts)}"
            )


def _parts(value: ir.Value) -> list[ir.Value]:
    """The tensors that are joined to make this one."""
    node = value.producer()
    if node is None or not is_op(node, *_MOVES_DATA):
        return [value]
    sources = node.inputs if is_op(node, "Concat") else node.inputs[:1]
    found = [part for source in sources if source for part in _parts(source)]
    return found if len(found) > 1 else [value]
