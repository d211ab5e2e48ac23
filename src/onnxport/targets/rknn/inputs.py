"""How the NPU is fed: NHWC pixels, with the mean and std applied on the device."""

from itertools import takewhile
from typing import Any

from onnxport.core.interface import Input, Interface
from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.passes.graph import is_used, set_interface
from onnxport.processing import Cast, Layout, Normalize


def _drop_unused_inputs(model: Model, job: Job) -> str | None:
    """The toolkit would drop them silently, and the device binds inputs by position."""
    graph = model.onnx.graph
    unused = [str(value.name) for value in graph.inputs if not is_used(value)]
    set_interface(graph, [value for value in graph.inputs if is_used(value)], list(graph.outputs))
    model.inputs = [port for port in model.inputs if port.name not in unused]
    return f"removed {', '.join(unused)}" if unused else None


DROP_UNUSED_INPUTS = Pass("drop-unused-inputs", _drop_unused_inputs)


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
