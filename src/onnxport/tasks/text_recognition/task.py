"""Text recognition: a CTC network, such as PaddleOCR's or a CRNN, reads a picture of one line."""

from pathlib import Path

import numpy as np

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.passes.constants import attribute, operand
from onnxport.passes.cut import cut
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.graph import is_op
from onnxport.processing import Array, Reshape, Tensors, apply_steps
from onnxport.processing.tensor import Transpose
from onnxport.processing.text_lines import DecodeLine, FitLine, frame_probabilities
from onnxport.program.images import fitting, normalization
from onnxport.program.ports import Input, Interface, Output, shape_text
from onnxport.tasks.graphs import is_float, picture_input
from onnxport.tasks.parts import Head, Printer, Recognizer, Task
from onnxport.tasks.text_models import are_probabilities, input_sides, output_for_plain_picture, prepared_input
from onnxport.tasks.text_recognition.accuracy import CharacterErrorRate
from onnxport.tasks.text_recognition.agreement import CharacterAgreement
from onnxport.tasks.text_recognition.characters import METADATA_KEY, CharacterList
from onnxport.tasks.text_recognition.options import TextRecognitionOptions
from onnxport.tasks.text_recognition.results import TextLine, decoding_of, in_windows, text_lines

_USUAL_HEIGHT = 48
_USUAL_WIDTH = 320
"""PaddleOCR trains at this width, and pads shorter lines to it."""
_WIDEST = 3200
"""For a dynamic width. Attention takes memory by the square of the width."""
_OVERLAP = 3
"""Of two windows, in heights of the line."""


class CtcLine(Head[TextRecognitionOptions]):
    takes = "one picture as its input, and an output of [N, frames, classes]"
    prepares_pictures = True
    reads_classes = True

    def fits(self, port: Output, interface: Interface) -> bool:
        return len(port.shape or []) == 3 and is_float(port) and picture_input(interface) is not None

    def fix_shapes(self, model: Model, options: TextRecognitionOptions, job: Job) -> None:
        """Fix the width for a target that needs it."""
        port = picture_input(model.interface())
        if port is None or not job.constraints.static_shapes:
            return
        height, width = input_sides(port)
        if not isinstance(height, int) or not isinstance(width, int):
            sides = [_height_of(port, job), width if isinstance(width, int) else _USUAL_WIDTH]
            job.record("shape", fix_shapes(model, {port.name: sides}, job) or "")

    def adopt(self, model: Model, port: Output, options: TextRecognitionOptions, job: Job) -> None:
        self.fix_shapes(model, options, job)
        source, fit = _prepared(model.interface().inputs[0], options, job)
        plain = output_for_plain_picture(model, source, port, (fit.height, fit.min_width), job)
        batch = source.shape[0] if source.shape and isinstance(source.shape[0], int) else 1
        time_major = plain.shape[0] != batch
        frames = frame_probabilities(plain, time_major, logits=False)
        blank = _blank_of(frames, port, plain.shape)
        logits = not are_probabilities(frames, axis=1)
        model.inputs[0] = source
        port.task = None
        port.classes = _characters(model, options, frames.shape[1], blank, job)
        model.postprocess = [
            DecodeLine(
                output=port.key,
                time_major=time_major,
                logits=logits,
                blank=blank,
                line_threshold=options.line_threshold,
            )
        ]

    def cut_tail(self, model: Model, job: Job) -> bool:
        """Cut off the softmax for reduced precision. It is slow on an NPU, and magnifies rounding."""
        decode, port = decoding_of(model.interface())
        logits = _before_softmax(model, port) if job.constraints.reduced_precision else None
        if logits is None:
            return False
        job.record("cut-head", cut(model, [], [logits], job))
        model.outputs = [Output(name=logits, classes=port.classes)]
        model.postprocess = [decode.model_copy(update={"output": logits, "logits": True})]
        return True

    def example_outputs(self, outputs: Tensors, interface: Interface) -> Tensors:
        """Let classes win in runs of one to three frames, since the self-test's picture has no text."""
        decode, port = decoding_of(interface)
        drawn = outputs[port.name].copy()
        # A target may have changed the layout, so find where each score lies in the raw output.
        moves = [step for step in port.postprocess if isinstance(step, Reshape | Transpose)]
        places = apply_steps(moves, np.arange(drawn.size).reshape(drawn.shape))
        frames = places[:, 0] if decode.time_major else places[0]
        random = np.random.default_rng(0)
        classes = np.where(np.arange(len(frames)) % 3, random.integers(0, frames.shape[1], len(frames)), decode.blank)
        winners = classes.repeat(random.integers(1, 4, len(frames)))[: len(frames)]
        drawn.flat[frames[np.arange(len(frames)), winners]] = drawn.max() + random.uniform(1, 2, len(frames))
        return outputs | {port.name: drawn}


class TextRecognizerFinder(Recognizer):
    def recognises(self, interface: Interface) -> bool:
        return any(isinstance(step, DecodeLine) for step in interface.postprocess)

    def advice(self, model: Model, interface: Interface) -> str | None:
        if self.head.answer(interface) is None or METADATA_KEY not in model.onnx.metadata_props:
            return None
        return "This looks like a text recogniser. Add --task text-recognition to decode its text and compare that."


def _height_of(port: Input, job: Job) -> int:
    height = input_sides(port)[0]
    if isinstance(height, int):
        return height
    job.doubt_processing(
        f"The file does not say the height of its input, so {_USUAL_HEIGHT} is assumed. "
        f"Give the size from training, such as --shape {_USUAL_HEIGHT}x{_USUAL_WIDTH} or --shape 32x{_USUAL_WIDTH}"
    )
    return _USUAL_HEIGHT


def _prepared(port: Input, options: TextRecognitionOptions, job: Job) -> tuple[Input, FitLine]:
    """Return the input with its steps and its window, and the first of those steps."""
    if options.resize:
        raise OnnxportError("--resize does not apply to text-recognition, which keeps a line's shape.", "Leave it out.")
    source = prepared_input(port, options, "stretch")
    scale = normalization(source)
    # PaddleOCR pads with zeros after it has normalised.
    zero = int(np.clip(np.ceil(np.mean(scale.mean)), 0, 255)) if scale else 128
    height, width = _height_of(port, job), input_sides(port)[1]
    fit = FitLine(
        height=height,
        min_width=width if isinstance(width, int) else _USUAL_WIDTH,
        max_width=width if isinstance(width, int) else _WIDEST,
        pad_value=zero if options.pad_value is None else options.pad_value,
    )
    source.preprocess = [fit, *(step for step in source.preprocess if step is not fitting(source))]
    source.window = (height, fit.max_width)
    source.stride = (height, fit.max_width - min(_OVERLAP * height, fit.max_width // 2))
    return source, fit


def _blank_of(frames: Array, port: Output, shape: tuple[int, ...]) -> int:
    """Return the class that wins most frames of a plain picture. Frameworks put the blank first or last."""
    blank = int(np.bincount(frames.argmax(1)).argmax())
    if len(frames) < 2 or blank not in (0, frames.shape[1] - 1):
        raise OnnxportError(
            f"Output {port.key!r}, {shape_text(shape)}, does not look like the frames of a CTC network: a picture "
            f"without text gives class {blank}, and a blank is the first or the last class.",
            "Check --mean and --std, or name the tensor of [N, frames, classes] with --outputs.",
        )
    return blank


def _before_softmax(model: Model, port: Output) -> str | None:
    """Return the name of the logits, if the model's only output is their softmax over the classes."""
    node = model.onnx.graph.outputs[0].producer()
    while node and is_op(node, "Identity"):
        node = operand(node).producer()
    if len(model.outputs) > 1 or port.postprocess or node is None or not is_op(node, "Softmax"):
        return None
    default_axis = -1 if model.onnx.opset_imports.get("", 0) >= 13 else 1
    return operand(node).name if attribute(node, "axis", default_axis) in (-1, 2) else None


def _characters(model: Model, options: TextRecognitionOptions, count: int, blank: int, job: Job) -> list[str] | None:
    """Return the text of each class, from --classes or else from the metadata."""
    own = CharacterList.in_metadata(model.onnx.metadata_props)
    listed = CharacterList.in_file(options.classes) if options.classes else own
    if listed is None:
        job.warn("The model does not list its characters, so they are given as numbers. Name them with --classes.")
        return None
    if own and own.lines != listed.lines:
        job.warn("--classes replaces the characters that the model lists itself.")
    return listed.of_classes(count, blank)


_HEAD = CtcLine(CharacterAgreement())
TASK = Task(
    "text-recognition",
    _HEAD,
    TextRecognizerFinder(_HEAD),
    TextLine,
    CharacterErrorRate,
    Printer(text_lines, Path(__file__).with_name("answer.c")),
    wrapping=in_windows,
    # A detector also takes textures for text, and PaddleOCR leaves it to this threshold to drop them.
    stage_defaults={"line_threshold": 0.5},
)
