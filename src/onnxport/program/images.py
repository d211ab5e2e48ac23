"""Inputs that are pictures: recognising them, and the way between pixels and the network's tensor."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from onnxport.options.dense import DEFAULT_PAD_VALUE, ResizeMode
from onnxport.processing import Array, Cast, ChannelOrder, Layout, Normalize, PortStep, Resize
from onnxport.processing.image import CenterCrop, FitStep, Letterbox
from onnxport.program.ports import Input, Interface

ImageLayout = Literal["NCHW", "NHWC"]
NO_NORMALIZATION = (
    "Without --mean and --std, the files were checked on pixels from 0 to 255, and `run` and `eval` will ask for them."
)


def detector_hint(interface: Interface) -> str:
    """Return a line that suggests --task, for a model without one whose outputs could be a detector's."""
    has_task = interface.postprocess or any(port.task or port.postprocess for port in interface.outputs)
    if has_task or all(len(port.shape or ()) < 3 for port in interface.outputs):
        return ""
    return "\n  If it is an object detector, export it with --task detection. That sets the preprocessing too."


def image_layout(port: Input) -> ImageLayout | None:
    """The layout of an input that has the shape and type of a batch of grey or colour pictures."""
    if port.shape is None or len(port.shape) != 4 or not (port.dtype or "").startswith(("float", "uint8")):
        return None
    if port.layout:
        return port.layout
    first, last = port.shape[1], port.shape[3]
    if first in (1, 3):
        return "NCHW"
    return "NHWC" if last in (1, 3) and port.shape[2] != 1 else None


def image_axes(layout: ImageLayout | None) -> tuple[int, int, int]:
    """The height, width and channel axes."""
    return (1, 2, 3) if layout == "NHWC" else (2, 3, 1)


def channel_count(port: Input) -> int:
    return 1 if port.shape and port.shape[image_axes(image_layout(port))[2]] == 1 else 3


def as_image(
    port: Input,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    order: Literal["rgb", "bgr"] = "rgb",
    resize: ResizeMode | None = None,
    pad_value: int | None = None,
) -> Input:
    """The port with the steps that make its tensor from pixels. `mean` and `std` are in network order."""
    layout, channels = image_layout(port), channel_count(port)
    assert layout is not None
    assert port.shape is not None
    height, width = (port.shape[axis] for axis in image_axes(layout)[:2])
    steps: list[PortStep] = []
    if isinstance(height, int) and isinstance(width, int):
        steps.append(fit_step(resize or "stretch", height, width, pad_value))
    steps.append(ChannelOrder(order="grey" if channels == 1 else order))
    if mean or std:
        means, stds = (np.broadcast_to(values, channels).tolist() for values in (mean or 0.0, std or 1.0))
        steps.append(Normalize(mean=means, std=stds))
    if layout == "NCHW":
        steps.append(Layout(layout="NCHW"))
    if port.dtype != "float32" or not (mean or std):
        steps.append(Cast(dtype=str(port.dtype)))
    return port.model_copy(update={"kind": "image", "layout": layout, "preprocess": steps})


def lacks_normalization(port: Input) -> bool:
    """Whether a picture could be fed to it only by guessing its mean and std."""
    if port.kind == "tensor":
        return port.dtype != "uint8" and image_layout(before_steps(port)) is not None
    return port.needs_normalization


def fit_step(
    mode: ResizeMode, height: int, width: int, pad_value: int | None = None
) -> Resize | Letterbox | CenterCrop:
    if mode == "stretch":
        return Resize(height=height, width=width)
    if mode == "center-crop":
        return CenterCrop(height=height, width=width)
    pad_value = DEFAULT_PAD_VALUE if pad_value is None else pad_value
    return Letterbox(height=height, width=width, centered=mode == "letterbox", pad_value=pad_value)


def fitting(port: Input) -> FitStep | None:
    return next((step for step in port.preprocess if isinstance(step, FitStep)), None)


def before_steps(port: Input) -> Input:
    """The port on the source's side of a tensor's own processing steps, which is where samples are fitted to it."""
    if port.kind == "tensor" and port.preprocess == [Layout(layout="NCHW")] and port.shape:
        return port.model_copy(update={"shape": [port.shape[i] for i in (0, 2, 3, 1)], "layout": "NHWC"})
    if port.kind == "tensor" and port.preprocess == [Layout(layout="NHWC")] and port.shape:
        return port.model_copy(update={"shape": [port.shape[i] for i in (0, 3, 1, 2)], "layout": None})
    return port


def normalization(port: Input) -> Normalize | None:
    return next((step for step in port.preprocess if isinstance(step, Normalize)), None)


def pixels_for(tensor: Array, port: Input, *, normalized: bool = True) -> Array:
    """The RGB pixels, NHWC, that `preprocess` turns into `tensor`."""
    pixels = tensor.transpose(0, 2, 3, 1) if port.layout == "NCHW" else tensor
    if normalized and (step := normalization(port)):
        pixels = (pixels * np.array(step.std) + np.array(step.mean)).astype(np.float64)
    return pixels[..., ::-1] if ChannelOrder(order="bgr") in port.preprocess else pixels
