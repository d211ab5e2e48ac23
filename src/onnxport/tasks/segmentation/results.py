"""From a picture of any size to its mask: whole, or window by window."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from onnxport.core.running import Run
from onnxport.labels.classes import class_name
from onnxport.processing import Array, Call, PortStep, Step, Tensors, Values, run_calls
from onnxport.processing.image import PICTURE_SIZE, PLACEMENT, FitStep, Letterbox, size_of
from onnxport.processing.segmentation import (
    INFER,
    INPUT_SIZE,
    Rescale,
    ResizeLogits,
    SlidingWindow,
    Threshold,
    as_scores,
    fixed_size,
    infer_once,
    to_mask,
)
from onnxport.program.images import before_steps, fitting, image_axes, image_layout, pixels_for
from onnxport.program.ports import Input, Interface, Output
from onnxport.tasks.drawing import colours
from onnxport.tasks.parts import (
    Wrapping,
    class_title,
)
from onnxport.tasks.results import Result, ResultFile, Summary, class_entry, first_few, require_one_picture
from onnxport.tasks.segmentation.outputs import map_layout

SCORES, MASK = "scores of the picture", "mask"


@dataclass(frozen=True)
class Segmented(Result):
    mask: Array | None = None
    """A label for each pixel of the picture that was given."""

    @classmethod
    def predict(cls, name: str, run: Run, values: Tensors, interface: Interface, port: Output | None) -> Self:
        if port is None:
            return cls(name, run(values))
        source = interface.inputs[0]
        wrapping = wrapping_for(interface, port)
        given = values[source.key]
        outputs = Tensors()
        if source.kind == "image":
            require_one_picture(name, given)

        def infer(pixels: Array) -> Array:
            outputs.update(run({source.key: pixels}))
            scores: Array = run_calls(wrapping.inside, outputs)[port.key]
            return scores

        start: Values = {source.key: given, INFER: infer}
        if (picture := picture_of(values, source)) is not None:
            start[PICTURE_SIZE] = picture.shape[:2]
        known = run_calls(wrapping.calls, start)
        return cls(name, {port.key: known[SCORES]} if source.window else outputs, port, mask=known[MASK])

    def draw(self, values: Tensors, interface: Interface) -> Array | None:
        picture = picture_of(values, interface.inputs[0])
        if self.port is None or picture is None or self.mask is None:
            return None
        painted = colours(self.port.palette, self.mask.max() + 1)[self.mask]
        return np.asarray(picture.clip(0, 255).astype(np.uint8) // 2 + painted // 2)

    def summary(self) -> Summary | None:
        port = self.port
        mask = self.mask
        if port is None or mask is None:
            return None
        counts = np.bincount(mask.ravel())
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        shares = [class_entry(label, port) | {"share": counts[label] / mask.size} for label in order]
        named = first_few([f"{class_name(each['label'], port)} {each['share']:.1%}" for each in shares])
        return Summary(
            {"mask": {"shape": list(mask.shape), "classes": shares}}, "mask: {}x{}, ".format(*mask.shape) + named
        )

    def files(self) -> list[ResultFile]:
        files = self.frame_files()
        if self.picture is not None:
            files.append(ResultFile("overlay", ".png", Image.fromarray(self.picture).save))
        return files

    def frame_files(self) -> list[ResultFile]:
        if self.port is None or self.mask is None:
            return []
        return [ResultFile("mask", ".png", _mask_image(self.mask, self.port).save)]


def _mask_image(mask: Array, port: Output) -> Image.Image:
    """Return an image whose values are the labels, with a palette that makes them visible."""
    if mask.max() > 255:
        return Image.fromarray(mask.astype(np.uint16))
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(colours(port.palette, 256).tobytes())
    return image


def class_shares(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    mask = results[0]
    labels, counts = np.unique(mask, return_counts=True)
    largest_first = np.argsort(-counts, kind="stable")
    return [f"{class_title(labels[at], classes)} {counts[at] / mask.size:.1%}" for at in largest_first]


def picture_of(values: Tensors, source: Input) -> Array | None:
    """Return the pixels that the user gave, as [H, W, channels]. None if the input was a tensor."""
    batch = values.get(source.key if source.kind == "image" else source.picture_key)
    return None if batch is None else batch[0]


def steps_before(interface: Interface, port: Output) -> list[Step]:
    """Return the steps that a whole picture goes through before the model: a rescale, and a sliding window."""
    source = interface.inputs[0]
    steps = list[Step]()
    if source.kind != "image":
        return steps
    if source.scale and (source.window or not fitting(source)):
        steps.append(Rescale(**source.scale.model_dump()))
    if source.window:
        # What normalises to zero, as in training.
        unbaked = source.model_copy(update={"layout": "NHWC", "preprocess": _with_source_mean(source)})
        fill = pixels_for(np.zeros((1, 1, 1, 1)), unbaked).ravel().tolist()
        stride = tuple(max(step, 1) for step in source.stride or source.window)
        steps.append(SlidingWindow(window=source.window, stride=stride, fill=fill, align_corners=_aligns_corners(port)))
    return steps


def _with_source_mean(source: Input) -> list[PortStep]:
    """Return the input's steps with the source's mean and std, wherever the export put them.

    `pixels_for` takes the first that it finds.
    """
    baked = [source.baked] if source.baked else []
    return [*baked, *source.preprocess, *source.absorbed]


def _aligns_corners(port: Output) -> bool:
    return any(isinstance(step, ResizeLogits) and step.align_corners for step in port.label_steps)


def wrapping_for(interface: Interface, port: Output) -> Wrapping:
    """Return the calls from a whole picture to its mask. `port` is the output with the scores or labels."""
    source = before_steps(interface.inputs[0])
    axes = image_axes("NHWC" if source.kind == "image" else image_layout(source))[:2]
    calls = [Call(size_of, (source.key,), (PICTURE_SIZE,), {"axes": axes}, shared=True)]
    steps = steps_before(interface, port)
    fit = None if source.window else fitting(source)
    placement = fit.placement(source.key, PLACEMENT) if isinstance(fit, Letterbox) else None
    if placement:
        calls.append(placement)
    for step in steps:
        calls += step.calls(source.key, SCORES if isinstance(step, SlidingWindow) else source.key)
    if not source.window:
        calls.append(Call(infer_once, (source.key, INFER), (SCORES,)))
    # The scores go by way of the input's size, as they did when the model was tested.
    calls.append(Call(size_of, (source.key,), (INPUT_SIZE,), {"axes": axes}) if not fit else _fixed_size(fit))
    threshold = next((step for step in port.label_steps if isinstance(step, Threshold)), None)
    settings = {"align_corners": _aligns_corners(port), "threshold": threshold.on_scores if threshold else None}
    calls.append(
        Call(to_mask, (SCORES, INPUT_SIZE, PICTURE_SIZE, *(placement.gives if placement else ())), (MASK,), settings)
    )
    inside = [Call(as_scores, (port.key,), (port.key,), {"kind": map_layout(port, interface)})]
    return Wrapping(port, inside, calls, steps)


def _fixed_size(fit: FitStep) -> Call:
    return Call(fixed_size, (), (INPUT_SIZE,), {"height": fit.height, "width": fit.width})
