"""Semantic segmentation: a class for each pixel."""

from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.options import Options
from onnxport.passes.graph import is_op
from onnxport.processing.image import CenterCrop
from onnxport.program.images import NO_NORMALIZATION, as_image, fitting
from onnxport.program.ports import Interface, Output
from onnxport.tasks.graphs import is_float, last_operation, outputs_of, picture_input
from onnxport.tasks.parts import Head, Printer, Recognizer, Task, Wrapping
from onnxport.tasks.segmentation.accuracy import MeanIoU
from onnxport.tasks.segmentation.agreement import LabelAgreement
from onnxport.tasks.segmentation.outputs import class_count, instance_masks, label_steps_for, map_layout, stride_of
from onnxport.tasks.segmentation.results import Segmented, class_shares, wrapping_for


class LabelMap(Head[Options]):
    takes = "one picture as its input, and an output of logits or labels for each pixel"

    def fits(self, port: Output, interface: Interface) -> bool:
        return bool(port.label_steps) or map_layout(port, interface) is not None

    def owns(self, port: Output) -> bool:
        return bool(port.label_steps) or super().owns(port)

    def adopt(self, model: Model, port: Output, options: Options, job: Job) -> None:
        interface = model.interface()
        source = picture_input(interface)
        if source and source.kind != "image":
            model.inputs[0] = as_image(source)
            if source.dtype != "uint8":
                model.inputs[0].needs_normalization = True
                job.warn(NO_NORMALIZATION)
        if map_layout(port, interface) == "labels":
            port.task = self.measure.key
        elif not port.label_steps:
            port.task, port.postprocess = None, port.postprocess + label_steps_for(model, port)

    def check_inputs(self, interface: Interface) -> None:
        if masks := instance_masks(interface):
            raise OnnxportError(
                f"This model has a mask head, for instance segmentation: output {masks.key!r} holds the masks of "
                "objects or their prototypes, and not the classes of semantic segmentation.",
                "For a YOLO model, give --task instance-segmentation. Otherwise leave out --task, --classes and "
                "--measure to export the outputs as plain tensors. If one output does hold class scores for each "
                "pixel, keep only that one with --outputs.",
            )
        if any(isinstance(fitting(port), CenterCrop) for port in interface.inputs):
            raise OnnxportError(
                "--resize center-crop would leave the edges of a picture without labels.", "Use stretch or letterbox."
            )

    def class_count(self, port: Output, interface: Interface) -> int | None:
        return class_count(port)


class SegmentationRecognizer(Recognizer):
    def mark(self, model: Model, job: Job, *, is_cut: bool) -> None:
        """Any ArgMax gives labels that can be counted. Whether they are a mask is for `recognises` to say."""
        interface = model.interface()
        for own, port in outputs_of(model):
            last = last_operation(model, port)
            if is_op(last, "ArgMax", "ArgMin"):
                own.task = own.task or self.head.measure.key
            elif last and is_op(last, "Softmax", "LogSoftmax") and len(model.outputs) == 1 and not port.label_steps:
                over_classes = last.attributes.get_int("axis") == 1 and map_layout(port, interface) == "NCHW"
                if over_classes and stride_of(port, interface) == 1:
                    own.task = self.head.measure.key

    def recognises(self, interface: Interface) -> bool:
        port = self.head.answer(interface)
        if port is None or not self.head.owns(port) or instance_masks(interface):
            return False
        # A detector can have a class for each cell of a coarse grid, beside its boxes.
        return bool(port.label_steps) or len(interface.outputs) == 1 or stride_of(port, interface) == 1

    def advice(self, model: Model, interface: Interface) -> str | None:
        port = self.head.answer(interface)
        if port is None or not is_float(port) or (stride_of(port, interface) or 0) not in range(1, 9):
            return None
        if any(map_layout(each, interface) != map_layout(port, interface) for each in interface.outputs):
            return None
        if instance_masks(interface):
            return None
        return f"Output {port.key!r} has values for each pixel. If they are class scores, add --task segmentation."


def _wrapping(interface: Interface) -> Wrapping | None:
    port = _HEAD.answer(interface)
    return wrapping_for(interface, port) if port and interface.inputs[0].kind == "image" else None


_HEAD = LabelMap(LabelAgreement())
TASK = Task(
    "segmentation",
    _HEAD,
    SegmentationRecognizer(_HEAD),
    Segmented,
    MeanIoU,
    Printer(class_shares, Path(__file__).with_name("answer.c")),
    wrapping=_wrapping,
)
