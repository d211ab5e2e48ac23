"""Runs as a worker that converts."""

import runpy
from pathlib import Path

# That file imports OpenVINO with its telemetry off.
ov = runpy.run_path(str(Path(__file__).with_name("openvino_network.py")))["openvino"]
_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")


def convert(onnx: str, xml: str, half: bool) -> None:
    ov.save_model(ov.Core().read_model(onnx), xml, compress_to_fp16=half)


def layer_formats(xml: str, config: dict[str, str]) -> dict[str, int]:
    """How many convolutions and matrix products the CPU plugin computes in each type."""
    layers = [node.get_rt_info() for node in ov.Core().compile_model(xml, "CPU", config).get_runtime_model().get_ops()]
    types = [each["runtimePrecision"].astype(str) for each in layers if each["layerType"].astype(str) in _LAYERS]
    return {name: types.count(name) for name in sorted(set(types))}
