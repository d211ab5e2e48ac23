"""Making a model a detector: its preparation, its decoding steps, and the task that is put together from them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.labels.classes import stated_classes
from onnxport.processing import Array, heads
from onnxport.processing.boxes import Suppression
from onnxport.processing.decoders import DecodeDetr
from onnxport.processing.lidar_boxes import RotatedNms
from onnxport.program.images import as_image, channel_count
from onnxport.program.ports import Input, Interface, Output
from onnxport.tasks.detection.accuracy import (
    MeanAveragePrecision,
    count_of_classes,
    suppression,
)
from onnxport.tasks.detection.cutting import cut_head
from onnxport.tasks.detection.extras import Extras, extras_of
from onnxport.tasks.detection.families import Family
from onnxport.tasks.detection.graph import Stem, input_size, stem_of
from onnxport.tasks.detection.measure import BoxAgreement
from onnxport.tasks.detection.options import DetectionOptions
from onnxport.tasks.detection.recognition import likely_head, recognise, settle_size
from onnxport.tasks.detectors import weights
from onnxport.tasks.graphs import head_called, picture_input
from onnxport.tasks.parts import (
    Finder,
    Head,
    Printer,
    Recognizer,
    Task,
)

_MAX_BOXES = 300


class BoxHead(Head[DetectionOptions]):
    takes = "one picture as its input"
    prepares_pictures = True
    measure: BoxAgreement

    def __init__(self, measure: BoxAgreement, extras: type[Extras] = Extras) -> None:
        super().__init__(measure)
        self.extras = extras

    def decodes(self, interface: Interface) -> bool:
        """Whether the interface has this head's decoding steps."""
        has_boxes = any(isinstance(step, Suppression | RotatedNms) for step in interface.postprocess)
        return has_boxes and type(extras_of(interface.postprocess)) is self.extras

    def fits(self, port: Output, interface: Interface) -> bool:
        """All the outputs make the answer together. The first holds the names of the classes."""
        return port.key == interface.outputs[0].key and picture_input(interface) is not None

    def fix_shapes(self, model: Model, options: DetectionOptions, job: Job) -> None:
        if picture_input(model.interface()):
            settle_size(model, options, job)

    def adopt(self, model: Model, port: Output, options: DetectionOptions, job: Job) -> None:
        settle_size(model, options, job)
        source = model.interface().inputs[0]
        size = input_size(source)
        assert size is not None
        decoder = recognise(model, source, size, self.extras, options, job)
        family = decoder.family
        model.inputs[0] = _prepared(source, _without_stem(stem_of(model.onnx.graph), family), options)
        to_the_answer = decoder.extras.steps(
            size,
            score_threshold=family.score_threshold if options.score_threshold is None else options.score_threshold,
            iou_threshold=options.iou_threshold or (None if decoder.is_filtered else family.iou_threshold),
            max_boxes=_MAX_BOXES,
        )
        model.postprocess = [*decoder.steps, *to_the_answer]
        for output in model.outputs:
            output.task = None
        names = stated_classes(model.onnx.metadata_props) or list(family.classes)
        port.classes = names if names and count_of_classes(model.interface()) in (None, len(names)) else None
        columns = f", with the columns {decoder.columns}" if decoder.columns else ""
        job.record("decoder", f"{'took' if options.decoder else 'recognised'} the family {family.name}{columns}")
        if not decoder.knows_its_family and source.dtype != "uint8" and not (options.mean or options.std):
            model.inputs[0].preparation_assumed = True
            job.warn(
                "These outputs do not show the model's family, so YOLO's preprocessing is assumed. If not, "
                "name the family with --decoder, or give --mean, --std, --channel-order and --resize."
            )

    def cut_tail(self, model: Model, job: Job) -> bool:
        """Cut off the decoding tail. DETR needs no cut, nor does a graph that ends at its maps."""
        return not isinstance(model.postprocess[0], DecodeDetr | heads.Head) and cut_head(model, job)

    def class_count(self, port: Output, interface: Interface) -> int | None:
        """--classes alone does not make a model a detector."""
        return count_of_classes(interface) if self.decodes(interface) else 0


class DetectorRecognizer(Recognizer):
    head: BoxHead

    def recognises(self, interface: Interface) -> bool:
        return self.head.decodes(interface)

    def advice(self, model: Model, interface: Interface) -> str | None:
        stated = head_called(self.head.extras.stated_as)
        if likely_head(model, interface) != stated.word:
            return None
        if self.head.extras is Extras:
            return "This looks like an object detector. Add --task detection to decode its boxes and compare those."
        return f"This model has {stated.head} head. Add --task {stated.task} to decode its answers and compare those."


def _without_stem(stem: Stem, family: Family) -> Family:
    """Return the family's preprocessing, without what the graph's stem does itself."""
    if stem.normalizes:
        family = replace(family, mean=(), std=())
    if stem.swaps_channels:
        order: Literal["rgb", "bgr"] = "bgr" if family.order == "rgb" else "rgb"
        family = replace(family, order=order, mean=family.mean[::-1], std=family.std[::-1])
    return family


def _prepared(port: Input, family: Family, options: DetectionOptions) -> Input:
    """Return the input with the family's usual preprocessing, where no option says otherwise."""
    order = options.channel_order or family.order
    mean, std = (list(values if order == family.order else values[::-1]) for values in (family.mean, family.std))
    if port.dtype == "uint8" or (channel_count(port) == 1 and len(mean) > 1):
        mean = []
        std = []
    resize = options.resize or family.resize
    if options.pad_value is not None and not resize.startswith("letterbox"):
        raise OnnxportError(
            "--pad-value has no effect without a letterbox.", "Add --resize letterbox, or leave it out."
        )
    pad_value = family.pad_value if options.pad_value is None else options.pad_value
    return as_image(port, options.mean or mean, options.std or std, order, resize, pad_value)


def detection_task(
    head: BoxHead,
    metric: type[MeanAveragePrecision],
    lines: Callable[[list[Array], list[str], list[str]], list[str]],
    c: Path,
    form: Literal["boxes", "quadrilaterals"] = "boxes",
) -> Task:
    """Return the task of this head. `lines` and `c` print its answer, and `form` is how the answer's rows start."""
    name, column = head_called(head.extras.stated_as).task, head.measure.score_column
    assert name
    finder = Finder(form, lambda rows, interface: weights(rows[:, column], suppression(interface).score_threshold))
    printer = Printer(lines, c, score_column=column)
    return Task(name, head, DetectorRecognizer(head), head.measure.result, metric, printer, finder=finder)
