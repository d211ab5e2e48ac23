"""The .xml and .bin of the bundle in OpenVINO."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

# Unless this package is absent, importing OpenVINO sends a usage event and writes to the home folder.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino  # noqa: E402


class Network:
    def __init__(self, path: Path, inputs: list[str], outputs: list[str], device: str, config: dict[str, str]) -> None:
        """The bundle was checked on the CPU, with this `config`. Check another device with `main.py --check`."""
        self.model, self.outputs = openvino.Core().compile_model(path, device, config), outputs

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        results = self.model({name: value.copy(order="C") for name, value in feeds.items()})
        return [results[name] for name in self.outputs]

    def close(self) -> None:
        del self.model
