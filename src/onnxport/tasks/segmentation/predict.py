"""From a picture of any size to its mask: whole, or window by window."""

import numpy as np

from onnxport.core.running import Tensors
from onnxport.processing import Array, Call, PortStep, Step
from onnxport.processing.image import PICTURE_SIZE, PLACEMENT, FitStep, Letterbox, size_of
from onnxport.processing.masks import INFER, Rescale, SlidingWindow, as_scores, fixed_size, infer_once, to_mask
from onnxport.processing.segmentation import INPUT_SIZE, ResizeLogits, Threshold
from onnxport.program.images import before_steps, fitting, image_axes, image_layout, pixels_for
from onnxport.program.ports import Input, Interface, Output
from onnxport.tasks.base import Wrapping
from onnxport.tasks.segmentation.outputs import map_layout

SCORES, MASK = "scores of the picture", "mask"


def picture_of(values: Tensors, source: Input) -> Array | None:
    """The pixels that the user gave, [H, W, channels]. None if that was a tensor."""
    batch = values.get(source.key if source.kind == "image" else source.picture_key)
    return None if batch is None else batch[0]


def steps_before(interface: Interface, port: Output) -> list[Step]:
    source, steps = interface.inputs[0], list[Step]()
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
    """Wherever the export has put it. `pixels_for` takes the first."""
    return [*filter(None, [source.baked]), *source.preprocess, *source.absorbed]


def _aligns_corners(port: Output) -> bool:
    return any(isinstance(step, ResizeLogits) and step.align_corners for step in port.label_steps)


def wrapping_for(interface: Interface, port: Output) -> Wrapping:
    source = before_steps(interface.inputs[0])
    axes = image_axes("NHWC" if source.kind == "image" else image_layout(source))[:2]
    calls = [Call(size_of, (source.key,), (PICTURE_SIZE,), {"axes": axes}, shared=True)]
    steps, fit = steps_before(interface, port), None if source.window else fitting(source)
    placement = fit.placement(source.key, PLACEMENT) if isinstance(fit, Letterbox) else None
    calls += filter(None, [placement])
    for step in steps:
        calls += step.calls(source.key, SCORES if isinstance(step, SlidingWindow) else source.key)
    if not source.window:
        calls.append(Call(infer_once, (source.key, INFER), (SCORES,)))
    # The scores go by way of the input's size, as they did when the model was tested.
    calls.append(Call(size_of, (source.key,), (INPUT_SIZE,), {"axes": axes}) if not fit else _fixed_size(fit))
    threshold = next((step for step in port.label_steps if isinstance(step, Threshold)), None)
    settings = {"align_corners": _aligns_corners(port), "threshold": threshold and threshold.on_scores}
    calls.append(
        Call(to_mask, (SCORES, INPUT_SIZE, PICTURE_SIZE, *(placement.gives if placement else ())), (MASK,), settings)
    )
    inside = [Call(as_scores, (port.key,), (port.key,), {"kind": map_layout(port, interface)})]
    return Wrapping(port, inside, calls)


def _fixed_size(fit: FitStep) -> Call:
    return Call(fixed_size, (), (INPUT_SIZE,), {"height": fit.height, "width": fit.width})
