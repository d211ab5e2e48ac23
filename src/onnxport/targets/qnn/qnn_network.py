"""The context file of the bundle on a Qualcomm NPU, through onnxruntime. An x86 PC emulates the NPU."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, at import.
import onnxruntime
import onnxruntime_qnn as plugin

onnxruntime.disable_telemetry_events()
onnxruntime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
ERRORS_ONLY = 3


def npu_session(path: Path, provider_options: dict[str, str], entries: dict[str, str]) -> Any:
    """Open the file on the NPU, with these session config `entries`. Raises if any node would run on the CPU."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = ERRORS_ONLY
    for key, value in {**entries, "session.disable_cpu_ep_fallback": "1"}.items():
        settings.add_session_config_entry(key, value)
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.EP_NAME]
    npus = [each for each in devices if each.device.type == onnxruntime.OrtHardwareDeviceType.NPU]
    settings.add_provider_for_devices(npus or devices, {"backend_path": plugin.get_qnn_htp_path(), **provider_options})
    return onnxruntime.InferenceSession(str(path), settings, enable_fallback=0)


class Network:
    def __init__(self, path: Path, inputs: list[str], outputs: list[str], provider_options: dict[str, str]) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"{path} does not exist. Name the folder of the bundle.")
        self.session, self.outputs = npu_session(path, provider_options, {}), outputs

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        return list(self.session.run(self.outputs, {name: np.asarray(x, order="C") for name, x in feeds.items()}))

    def close(self) -> None:
        del self.session
