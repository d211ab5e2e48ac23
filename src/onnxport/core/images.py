"""Inputs that are pictures: recognising them, and the way between pixels and the network's tensor."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from onnxport.core.interface import Input
from onnxport.core.steps import Array, Cast, ChannelOrder, HostStep, Layout, Normalize, Resize

ImageLayout = Literal["NCHW", "NHWC"]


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
) -> Input:
    """The port with the steps that make its tensor from pixels. `mean` and `std` are in network order."""
    layout, channels = image_layout(port), channel_count(port)
    assert layout is not None
    assert port.shape is not None
    height, width = (port.shape[axis] for axis in image_axes(layout)[:2])
    steps: list[HostStep] = []
    if isinstance(height, int) and isinstance(width, int):
        steps.append(Resize(height=height, width=width))
    steps.append(ChannelOrder(order="grey" if channels == 1 else order))
    if mean or std:
        means, stds = (np.broadcast_to(values, channels).tolist() for values in (mean or 0.0, std or 1.0))
        steps.append(Normalize(mean=means, std=stds))
    if layout == "NCHW":
        steps.append(Layout(layout="NCHW"))
    if port.dtype != "float32" or not (mean or std):
        steps.append(Cast(dtype=str(port.dtype)))
    return port.model_copy(update={"kind": "image", "layout": layout, "preprocess": steps})


def normalization(port: Input) -> Normalize | None:
    return next((step for step in port.preprocess if isinstance(step, Normalize)), None)


def pixels_for(tensor: Array, port: Input, *, normalized: bool = True) -> Array:
    """The RGB pixels, NHWC, that `preprocess` turns into `tensor`."""
    pixels = tensor.transpose(0, 2, 3, 1) if port.layout == "NCHW" else tensor
    if normalized and (step := normalization(port)):
        pixels = (pixels * np.array(step.std) + np.array(step.mean)).astype(np.float64)
    return pixels[..., ::-1] if ChannelOrder(order="bgr") in port.preprocess else pixels
