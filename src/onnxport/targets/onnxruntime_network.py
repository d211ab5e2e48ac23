"""One file of the bundle in onnxruntime."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, at import.
import onnxruntime


class Network:
    def __init__(self, path: Path, inputs: list[str], outputs: list[str], optimize: bool) -> None:
        """`optimize` is off for a file that failed its check with onnxruntime's optimiser on."""
        if not path.is_file():
            raise FileNotFoundError(f"{path} does not exist. Name the folder of the bundle.")
        settings = onnxruntime.SessionOptions()
        if not optimize:
            settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(str(path), settings, ["CPUExecutionProvider"])
        self.outputs = outputs

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        """Take an array for each of `inputs`, in their order, and return one for each of `outputs`."""
        arrays = {name: np.asarray(value, order="C") for name, value in feeds.items()}
        return [np.asarray(value) for value in self.session.run(self.outputs, arrays)]

    def close(self) -> None:
        del self.session
