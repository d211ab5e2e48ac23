"""Semantic segmentation: a class for each pixel."""

import numpy as np
from PIL import Image

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.panels import Panel
from onnxport.core.running import Run, Tensors
from onnxport.errors import OnnxportError
from onnxport.passes.graph import is_op
from onnxport.processing import Array, Step, run_calls
from onnxport.processing.image import PICTURE_SIZE, CenterCrop
from onnxport.processing.masks import INFER
from onnxport.program.images import NO_NORMALIZATION, as_image, fitting
from onnxport.program.ports import Interface, Output
from onnxport.tasks.base import (
    Accumulator,
    Agreement,
    Comparison,
    Result,
    ResultFile,
    Summary,
    Task,
    Wrapping,
    first_few,
)
from onnxport.tasks.classes import class_entry, class_name
from onnxport.tasks.drawing import colours
from onnxport.tasks.graphs import is_float, last_operation, outputs_of, picture_input
from onnxport.tasks.segmentation.accuracy import MeanIoU
from onnxport.tasks.segmentation.agreement import ClassByClass, label_agreement, overlays_panel
from onnxport.tasks.segmentation.instances import instance_masks
from onnxport.tasks.segmentation.outputs import class_count, label_steps_for, map_layout, stride_of
from onnxport.tasks.segmentation.predict import MASK, SCORES, picture_of, steps_before, wrapping_for


class Segmentation(Task):
    name, measure, measure_name = "segmentation", "labels", "label agreement"
    takes = "one picture as its input, and an output of logits or labels for each pixel"
    answers_decide = True
    fewest_axes = 2
    metric = MeanIoU
    answer_form = "mask"

    def mark(self, model: Model, job: Job) -> None:
        """Any ArgMax gives labels that can be counted. Whether they are a mask is for `recognises` to say."""
        interface = model.interface()
        for own, port in outputs_of(model):
            last = last_operation(model, port)
            if is_op(last, "ArgMax", "ArgMin"):
                own.task = own.task or self.measure
            elif last and is_op(last, "Softmax", "LogSoftmax") and len(model.outputs) == 1 and not port.label_steps:
                over_classes = last.attributes.get_int("axis") == 1 and map_layout(port, interface) == "NCHW"
                own.task = self.measure if over_classes and stride_of(port, interface) == 1 else own.task

    def recognises(self, interface: Interface) -> bool:
        port = self.answer(interface)
        if port is None or not self.owns(port) or instance_masks(interface):
            return False
        # A detector can have a class for each cell of a coarse grid, beside its boxes.
        return bool(port.label_steps) or len(interface.outputs) == 1 or stride_of(port, interface) == 1

    def advice(self, model: Model, interface: Interface) -> str | None:
        port = self.answer(interface)
        if port is None or not is_float(port) or (stride_of(port, interface) or 0) not in range(1, 9):
            return None
        if any(map_layout(each, interface) != map_layout(port, interface) for each in interface.outputs):
            return None
        if instance_masks(interface):
            return None
        return f"Output {port.key!r} has values for each pixel. If they are class scores, add --task segmentation."

    def fits(self, port: Output, interface: Interface) -> bool:
        return bool(port.label_steps) or map_layout(port, interface) is not None

    def owns(self, port: Output) -> bool:
        return bool(port.label_steps) or super().owns(port)

    def adopt(self, model: Model, port: Output, job: Job) -> None:
        interface = model.interface()
        source = picture_input(interface)
        if source and source.kind != "image":
            model.inputs[0] = as_image(source)
            if source.dtype != "uint8":
                model.inputs[0].needs_normalization = True
                job.warn(NO_NORMALIZATION)
        if map_layout(port, interface) == "labels":
            port.task = self.measure
        elif not port.label_steps:
            port.task, port.postprocess = None, port.postprocess + label_steps_for(model, port)

    def check_inputs(self, interface: Interface) -> None:
        if masks := instance_masks(interface):
            raise OnnxportError(
                f"This model has a mask head, for instance segmentation: output {masks.key!r} holds the masks of "
                "objects or their prototypes, and not the classes of semantic segmentation.",
                "That is not supported yet. Leave out --task, --classes and --measure to export the outputs as plain "
                "tensors. If one output does hold class scores for each pixel, keep only that one with --outputs.",
            )
        if any(isinstance(fitting(port), CenterCrop) for port in interface.inputs):
            raise OnnxportError(
                "--resize center-crop would leave the edges of a picture without labels.", "Use stretch or letterbox."
            )

    def class_count(self, port: Output, interface: Interface) -> int | None:
        return class_count(port)

    def agreement(self, expected: Array, actual: Array, limit: float) -> Agreement:
        return label_agreement(expected, actual, limit)

    def accumulator(self) -> Accumulator:
        return ClassByClass()

    def panel(self, comparison: Comparison) -> Panel | None:
        return overlays_panel(comparison)

    def steps_around(self, interface: Interface) -> list[Step]:
        port = self.answer(interface)
        return steps_before(interface, port) if port else []

    def wrapping(self, interface: Interface) -> Wrapping | None:
        port = self.answer(interface)
        return wrapping_for(interface, port) if port and interface.inputs[0].kind == "image" else None

    def predict(self, name: str, run: Run, values: Tensors, interface: Interface) -> Result:
        port, source = self.answer(interface), interface.inputs[0]
        if port is None:
            return super().predict(name, run, values, interface)
        wrapping, given, outputs = wrapping_for(interface, port), values[source.key], {}
        if source.kind == "image" and (given != given[:1]).any():
            raise OnnxportError(f"{name} holds {len(given)} pictures.", "Give them one at a time.")

        def infer(pixels: Array) -> Array:
            outputs.update(run({source.key: pixels}))
            scores: Array = run_calls(wrapping.inside, outputs)[port.key]
            return scores

        picture = picture_of(values, source)
        sizes = {} if picture is None else {PICTURE_SIZE: picture.shape[:2]}
        known = run_calls(wrapping.calls, {source.key: given, INFER: infer, **sizes})
        return Result(name, {port.key: known[SCORES]} if source.window else outputs, mask=known[MASK])

    def draw(self, result: Result, values: Tensors, interface: Interface) -> Array | None:
        port, picture = self.answer(interface), picture_of(values, interface.inputs[0])
        if port is None or picture is None or result.mask is None:
            return None
        painted = colours(port.palette, result.mask.max() + 1)[result.mask]
        return np.asarray(picture.clip(0, 255).astype(np.uint8) // 2 + painted // 2)

    def summarize(self, result: Result, interface: Interface) -> Summary | None:
        port, mask = self.answer(interface), result.mask
        if port is None or mask is None:
            return None
        counts = np.bincount(mask.ravel())
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        shares = [class_entry(label, port) | {"share": counts[label] / mask.size} for label in order]
        named = first_few([f"{class_name(each['label'], port)} {each['share']:.1%}" for each in shares])
        return Summary(
            {"mask": {"shape": list(mask.shape), "classes": shares}}, "mask: {}x{}, ".format(*mask.shape) + named
        )

    def files(self, result: Result, interface: Interface) -> list[ResultFile]:
        port = self.answer(interface)
        if port is None or result.mask is None:
            return []
        files = [ResultFile("mask", ".png", _mask_image(result.mask, port).save)]
        if result.picture is not None:
            files.append(ResultFile("overlay", ".png", Image.fromarray(result.picture).save))
        return files


def _mask_image(mask: Array, port: Output) -> Image.Image:
    """Its values are the labels, and its palette makes them visible."""
    if mask.max() > 255:
        return Image.fromarray(mask.astype(np.uint16))
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(colours(port.palette, 256).tobytes())
    return image


TASK = Segmentation()
