"""Runs as a worker: the only place where OpenVINO and NNCF are imported."""

import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np

# Importing either library sends a usage event and writes an id to the home folder, unless this package is absent.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
ov = import_module("openvino")

_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
_loaded = SimpleNamespace()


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


def load(path: str, settings: dict[str, str]) -> None:
    _loaded.model = ov.Core().compile_model(path, "CPU", settings)


def layer_formats() -> dict[str, int]:
    """How many of the layers with weights the CPU plugin computes in each type."""
    layers = [node.get_rt_info() for node in _loaded.model.get_runtime_model().get_ops()]
    types = [each["runtimePrecision"].astype(str) for each in layers if each["layerType"].astype(str) in _LAYERS]
    return {name: types.count(name) for name in sorted(set(types))}


def run(inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    results = _loaded.model(inputs)
    return [results[name] for name in outputs]
