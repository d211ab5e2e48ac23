"""Runs as a worker that quantises and compiles."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_NETWORK = runpy.run_path(str(Path(__file__).with_name("qnn_network.py")))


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
    _NETWORK["npu_session"](Path(onnx), provider_options, entries)
