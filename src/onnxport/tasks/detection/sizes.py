"""The height and width at which a detector runs, where its file leaves them open."""

import re
from contextlib import suppress

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.observe import without_output_shapes
from onnxport.processing.decoders import Size
from onnxport.program.images import image_axes, image_layout
from onnxport.tasks.detection.decoder import NamedDecoder
from onnxport.tasks.detection.families import FAMILIES, Family
from onnxport.tasks.detection.graph import generated_picture, input_size, plain_picture, tensors_for
from onnxport.tasks.detection.options import DetectionOptions

_COARSEST_STRIDES = (32, 64, 128)


def settle_size(model: Model, options: DetectionOptions, job: Job) -> None:
    """Fix a dynamic size at the metadata's or the family's, and refuse a --shape at which the model does not run."""
    port = model.interface().inputs[0]
    if (size := input_size(port)) is None:
        size = _usual_size(model, options)
        job.warn("The file leaves its size open, so it was fixed at {}x{} (height x width). See --shape.".format(*size))
        job.record("shape", fix_shapes(model, {port.name: list(size)}, job) or "")
    elif options.shape and not _runs_at(model, size, job) and (fitting := _nearest_sizes(model, size, job)):
        raise OnnxportError(
            "This detector does not run at {}x{}: its maps of different strides do not fit together.".format(*size),
            f"The nearest sizes that fit are {' and '.join(f'--shape {h}x{w}' for h, w in fitting)}",
        )


def _usual_size(model: Model, options: DetectionOptions) -> Size:
    sides = [int(side) for side in re.findall(r"\d{1,5}", model.onnx.metadata_props.get("imgsz", ""))]
    if sides and all(sides):
        return sides[0], sides[-1]
    named = NamedDecoder.parse(options.decoder).families
    return FAMILIES[named[0]].size if named else Family.size


def _nearest_sizes(model: Model, size: Size, job: Job) -> list[Size]:
    for stride in _COARSEST_STRIDES:
        below = max(size[0] // stride, 1) * stride, max(size[1] // stride, 1) * stride
        above = -(-size[0] // stride) * stride, -(-size[1] // stride) * stride
        if fitting := [each for each in dict.fromkeys((below, above)) if _runs_at(model, each, job)]:
            return fitting
    return []


def _runs_at(model: Model, size: Size, job: Job) -> bool:
    copy = Model.of(without_output_shapes(model.onnx))
    for node in copy.onnx.graph:
        for value in node.outputs:
            value.shape = None
    port = model.interface().inputs[0]
    shape = list(port.shape or [])
    height, width, _ = image_axes(image_layout(port))
    shape[height], shape[width] = size
    copy.onnx.graph.inputs[0].shape = ir.Shape(shape)
    picture = plain_picture(port.model_copy(update={"shape": shape}))
    with suppress(OnnxportError):
        return bool(tensors_for(copy, [each.name for each in copy.outputs], picture, [generated_picture(size)], job))
    return False
