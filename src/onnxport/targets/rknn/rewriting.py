"""The passes that bring a graph into the forms that the toolkit builds. Each is exact."""

from collections.abc import Iterator

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.errors import OnnxportError, RunError
from onnxport.passes.bake import BAKE_NORMALIZATION
from onnxport.passes.channels_first import CHANNELS_FIRST
from onnxport.passes.contrib import EXPAND_CONTRIB
from onnxport.passes.graph import node_text
from onnxport.passes.inline_branches import INLINE_BRANCHES
from onnxport.passes.metadata import SET_METADATA
from onnxport.passes.plain_inputs import DROP_UNUSED_INPUTS, FLOAT_INPUTS, SCALARS_AS_VECTORS
from onnxport.passes.precision.dequantize import TO_QDQ
from onnxport.passes.precision.formats import already_quantized
from onnxport.passes.simplify import Simplifier
from onnxport.passes.standard import standard_passes
from onnxport.targets.rknn.chips import FORMATS
from onnxport.targets.rknn.quirks import INTEGER_TIMES_ZERO, QUIRKS
from onnxport.targets.shared.bisection import NOTE_SOURCE_TENSORS

NEWEST_OPSET = 19
_DEQUANTIZE = "Add --dequantize to turn it back into a float model, or start from the float model."


def passes(job: Job) -> Iterator[Pass]:
    yield from (NOTE_SOURCE_TENSORS, TO_QDQ, Pass("check-quantized", _check_quantized), EXPAND_CONTRIB)
    yield from (CHANNELS_FIRST, FLOAT_INPUTS)
    yield from standard_passes(job, newest_opset=NEWEST_OPSET)
    changes = len(job.changes)
    yield from (INLINE_BRANCHES, INTEGER_TIMES_ZERO.as_pass())
    if job.options.simplify and len(job.changes) > changes:
        yield from Simplifier(job).passes()
    if job.options.bake_normalization:
        yield BAKE_NORMALIZATION
    yield from (DROP_UNUSED_INPUTS, SCALARS_AS_VECTORS, *(rule.as_pass() for rule in QUIRKS), SET_METADATA)


def _check_quantized(model: Model, job: Job) -> None:
    for onnx in model.graphs.values():
        for node in (node for node in onnx.graph if node.op_type.startswith("DynamicQuantize")):
            raise RunError(
                f"The source is quantised dynamically: {node_text(node)} finds a new scale for each input, "
                "and an NPU needs fixed ones.",
                _DEQUANTIZE,
            )
        wants_fp16 = "fp16" in (job.options.precision, job.options.recipe)
        if (cause := already_quantized(onnx)) and (wants_fp16 or "int8" not in FORMATS[str(job.options.chip)]):
            raise OnnxportError(f"{cause} It cannot be built in fp16 as it is.", _DEQUANTIZE)
