"""How the NPU is fed: NHWC pixels, with the mean and std applied on the device."""

from itertools import takewhile
from typing import Any

import numpy as np

from onnxport.core.model import Model
from onnxport.processing import Array, Cast, Layout, Normalize
from onnxport.program.ports import Input, Interface


def noise_dataset(model: Model) -> list[list[Array]]:
    """For a trial build in int8. Whether it builds, where layers run and their cost do not depend on the samples."""
    random, ports = np.random.default_rng(0), device_interface(model.interface()).inputs
    shapes = [[size for size in port.shape or [] if isinstance(size, int)] for port in ports]
    return [[np.asarray(random.random(shape), port.dtype) for port, shape in zip(ports, shapes, strict=True)]]


def normalization_config(device: Interface) -> dict[str, Any]:
    steps = [next((step for step in port.absorbed if isinstance(step, Normalize)), None) for port in device.inputs]
    if not any(steps):
        return {}
    return {
        "mean_values": [step.mean if step else None for step in steps],
        "std_values": [step.std if step else None for step in steps],
    }


def device_interface(onnx: Interface) -> Interface:
    outputs = [
        port.model_copy(update={"dtype": "float32"}) if (port.dtype or "").startswith("float") else port
        for port in onnx.outputs
    ]
    return Interface(
        inputs=[_device_input(port) for port in onnx.inputs], outputs=outputs, postprocess=onnx.postprocess
    )


def _device_input(port: Input) -> Input:
    if port.shape is None or len(port.shape) != 4:
        return port
    device = port.model_copy(update={"shape": [port.shape[i] for i in (0, 2, 3, 1)], "layout": "NHWC"})
    on_pixels = list(takewhile(lambda step: step.keeps_pixels, port.preprocess))
    rest = port.preprocess[len(on_pixels) :]
    # The file takes the last steps or none: any other step stays with the host, and so must all that come before it.
    if (
        port.kind == "image"
        and all(isinstance(step, Normalize | Layout | Cast) for step in rest)
        and sum(isinstance(step, Normalize) for step in rest) < 2
    ):
        device.dtype, device.preprocess, device.absorbed = "uint8", on_pixels, rest
    elif port.kind != "image" and port.preprocess[-1:] == [Layout(layout="NCHW")]:
        device.preprocess = port.preprocess[:-1]
    else:
        device.preprocess = [*port.preprocess, Layout(layout="NHWC")]
    return device
