"""Text detection: a map of probabilities, as DBNet and PaddleOCR give it, becomes a quadrilateral for each line."""

from pathlib import Path

import numpy as np

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.processing import Tensors
from onnxport.processing.text_regions import FindRegions, ResizeToMultiple, RestoreRegions
from onnxport.program.ports import Input, Interface, Output, shape_text
from onnxport.tasks.graphs import is_float, picture_input
from onnxport.tasks.parts import Finder, Head, Printer, Recognizer, Task
from onnxport.tasks.text_detection.agreement import RegionAgreement, region_weights
from onnxport.tasks.text_detection.options import TextDetectionOptions
from onnxport.tasks.text_detection.results import TextRegions, region_lines
from onnxport.tasks.text_models import are_probabilities, input_sides, output_for_plain_picture, prepared_input

_FIXED_SIDE = 960
_ANY_SIZE = ResizeToMultiple(shorter=736, longer=2016, multiple=32)
_TRIAL_SIDE = 64
_SLOPES = (0, 0.05, -0.3, 0.7, 0.1, -2)


class TextMap(Head[TextDetectionOptions]):
    takes = "one picture as its input, and an output of [N, 1, height, width]"
    prepares_pictures = True

    def fits(self, port: Output, interface: Interface) -> bool:
        shape = port.shape or []
        has_one_channel = len(shape) == 4 and (shape[1] == 1 or not isinstance(shape[1], int))
        return has_one_channel and is_float(port) and picture_input(interface) is not None

    def fix_shapes(self, model: Model, options: TextDetectionOptions, job: Job) -> None:
        """Fix the size for a target that needs it, or if the model leaves only one side dynamic."""
        port = picture_input(model.interface())
        if port is None or _is_fixed(port):
            return
        sides = input_sides(port)
        if job.constraints.static_shapes or any(isinstance(side, int) for side in sides):
            height, width = (side if isinstance(side, int) else _FIXED_SIDE for side in sides)
            job.warn(
                f"The file's input size is dynamic, so it was fixed at {height}x{width} (height x width). "
                "Larger pictures are shrunk to fit. See --shape."
            )
            job.record("shape", fix_shapes(model, {port.name: [height, width]}, job) or "")

    def adopt(self, model: Model, port: Output, options: TextDetectionOptions, job: Job) -> None:
        self.fix_shapes(model, options, job)
        source = _prepared(model.interface().inputs[0], options)
        height, width = (side if isinstance(side, int) else _TRIAL_SIDE for side in input_sides(source))
        plain = output_for_plain_picture(model, source, port, (height, width), job)
        if plain.shape[1:] != (1, height, width):
            raise OnnxportError(
                f"--task text-detection needs one value for each pixel, and for a picture of {height}x{width}, "
                f"output {port.key!r} is {shape_text(plain.shape)}.",
                "Name the map of probabilities with --outputs, or give --shape sides that are multiples of 32.",
            )
        is_dynamic = not _is_fixed(source)
        if is_dynamic:
            source.preprocess.insert(0, _ANY_SIZE)
        model.inputs[0] = source
        port.task = None
        settings = options.model_dump(include={"pixel_threshold", "region_threshold", "unclip_ratio"})
        find = FindRegions(output=port.key, logits=not are_probabilities(plain), **settings)
        model.postprocess = [find, RestoreRegions(fills_map=is_dynamic)]

    def example_outputs(self, outputs: Tensors, interface: Interface) -> Tensors:
        """Draw slanted bars on the map, since the self-test's picture has no text."""
        port = self.answer(interface)
        assert port is not None
        drawn = np.full_like(outputs[port.name], -3)
        height, width = drawn.shape[-2:]
        rows, columns = np.mgrid[:height, :width]
        for index, slope in enumerate(_SLOPES):
            x, y = columns - (index % 2 + 0.5) * width / 2, rows - (index // 2 + 0.5) * height / 3
            along, across = np.abs([x + slope * y, y - slope * x]) / np.hypot(1, slope)
            bar = (along < min(height, width) / 10) & (across < min(height, width) / 20)
            drawn[..., bar] = 4 + index / 10
        return outputs | {port.name: drawn}


class TextDetectorRecognizer(Recognizer):
    def recognises(self, interface: Interface) -> bool:
        return any(isinstance(step, FindRegions) for step in interface.postprocess)


def _is_fixed(port: Input) -> bool:
    return all(isinstance(side, int) for side in input_sides(port))


def _prepared(port: Input, options: TextDetectionOptions) -> Input:
    resize = options.resize or "letterbox-corner"
    if resize == "center-crop":
        raise OnnxportError("--resize center-crop would lose the text at the edges.", "Use stretch or letterbox.")
    if options.pad_value is not None and not (resize.startswith("letterbox") and _is_fixed(port)):
        raise OnnxportError(
            "--pad-value has no effect without a letterbox.", "Give --shape and --resize letterbox, or leave it out."
        )
    return prepared_input(port, options, resize)


_HEAD = TextMap(RegionAgreement())
TASK = Task(
    "text-detection",
    _HEAD,
    TextDetectorRecognizer(_HEAD),
    TextRegions,
    printer=Printer(region_lines, Path(__file__).with_name("answer.c")),
    finder=Finder("quadrilaterals", region_weights),
)
