"""Runs as a worker that compiles."""

import runpy
from pathlib import Path

_NETWORK = runpy.run_path(str(Path(__file__).with_name("qnn_network.py")))


def compile_context(onnx: str, out: str, provider_options: dict[str, str]) -> None:
    entries = {"ep.context_enable": "1", "ep.context_file_path": out, "ep.context_embed_mode": "0"}
    _NETWORK["npu_session"](Path(onnx), provider_options, entries)
