"""Runs as a worker that converts and quantises."""

import runpy
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

# That file imports OpenVINO with its telemetry off, which NNCF shares.
ov = runpy.run_path(str(Path(__file__).with_name("openvino_network.py")))["openvino"]
_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")


def convert(onnx: str, xml: str, scheme: str, feeds: list[dict[str, str]]) -> None:
    model = ov.Core().read_model(onnx)
    if scheme.startswith("int8"):
        model = _quantized(model, scheme, feeds)
    ov.save_model(model, xml, compress_to_fp16=scheme == "fp16")


def _quantized(model: Any, scheme: str, feeds: list[dict[str, str]]) -> Any:
    nncf = import_module("nncf")
    if scheme == "int8-weights":
        return nncf.compress_weights(model)
    names = [name for port in model.inputs for name in port.names]
    return nncf.quantize(
        model,
        nncf.Dataset(feeds, lambda feed: {name: np.load(feed[name]) for name in names if name in feed}),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if scheme == "int8-transformer" else None,
        # With all eight bits of the weights, the kernels overflow on processors without VNNI.
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE),
    )


def layer_formats(xml: str, config: dict[str, str]) -> dict[str, int]:
    """How many convolutions and matrix products the CPU plugin computes in each type."""
    layers = [node.get_rt_info() for node in ov.Core().compile_model(xml, "CPU", config).get_runtime_model().get_ops()]
    types = [each["runtimePrecision"].astype(str) for each in layers if each["layerType"].astype(str) in _LAYERS]
    return {name: types.count(name) for name in sorted(set(types))}
