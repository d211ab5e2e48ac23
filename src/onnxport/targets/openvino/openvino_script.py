"""Runs as a worker that converts."""

import runpy
from pathlib import Path

# That file imports OpenVINO with its telemetry off.
ov = runpy.run_path(str(Path(__file__).with_name("openvino_network.py")))["openvino"]
_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")


def convert(onnx: str, xml: str, half: bool, fold: bool) -> None:
    """With `fold`, constants are folded. That halves the .xml of a QDQ graph, but widens a ConvInteger's weights."""
    model = ov.convert_model(onnx) if fold else ov.Core().read_model(onnx)
    ov.save_model(model, xml, compress_to_fp16=half)


def layer_formats(xml: str, config: dict[str, str]) -> dict[str, int]:
    """How many convolutions and matrix products the CPU plugin computes in each type.

    That is the type of a layer's input. Its `runtimePrecision` says u8 also where only the weights are stored so.
    """
    nodes = ov.Core().compile_model(xml, "CPU", config).get_runtime_model().get_ops()
    layers = [node for node in nodes if node.get_rt_info()["layerType"].astype(str) in _LAYERS]
    types = [layer.get_input_element_type(0).get_type_name() for layer in layers]
    return {name: types.count(name) for name in sorted(set(types))}
