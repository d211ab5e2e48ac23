"""Runs as a worker: Qualcomm's NPU back end, as a plug-in provider of onnxruntime."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime
import onnxruntime_qnn as plugin

onnxruntime.disable_telemetry_events()
onnxruntime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
_ERRORS_ONLY = 3
_loaded = SimpleNamespace()


def quantize(onnx: str, out: str, precision: str, feeds: list[dict[str, str]]) -> None:
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    samples = ({name: np.load(file) for name, file in feed.items()} for feed in feeds)
    types = quantization.QuantType
    config = get_qnn_qdq_config(
        onnx,
        SimpleNamespace(get_next=lambda: next(samples, None)),
        activation_type=types.QUInt16 if precision == "w8a16" else types.QUInt8,
        weight_type=types.QInt8,
        per_channel=True,
    )
    quantization.quantize(onnx, out, config)


def compile_context(onnx: str, out: str, provider_options: dict[str, str]) -> None:
    entries = {"ep.context_enable": "1", "ep.context_file_path": out, "ep.context_embed_mode": "0"}
    _session(onnx, provider_options, entries)


def load(path: str, provider_options: dict[str, str]) -> None:
    _loaded.session = _session(path, provider_options, {})


def run(inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    return list(_loaded.session.run(outputs, inputs))


def _session(path: str, provider_options: dict[str, str], entries: dict[str, str]) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _ERRORS_ONLY
    for key, value in {**entries, "session.disable_cpu_ep_fallback": "1"}.items():
        settings.add_session_config_entry(key, value)
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.EP_NAME]
    settings.add_provider_for_devices(devices, {"backend_path": plugin.get_qnn_htp_path(), **provider_options})
    return onnxruntime.InferenceSession(path, settings, enable_fallback=0)
