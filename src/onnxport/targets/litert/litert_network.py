"""The .tflite of the bundle in LiteRT."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


class Network:
    def __init__(self, path: Path, inputs: list[str], outputs: list[str], xnnpack: bool) -> None:
        """The bundle was checked with and without XNNPACK. Check a delegate of your own with `main.py --check`."""
        resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        threads = min(os.cpu_count() or 1, 4)
        self.interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=resolver)
        self.interpreter.allocate_tensors()
        self.inputs = {port["name"]: port for port in self.interpreter.get_input_details()}
        ports = {port["name"]: port for port in self.interpreter.get_output_details()}
        self.outputs = [ports[name] for name in outputs]

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        for name, port in self.inputs.items():
            self.interpreter.set_tensor(port["index"], _stored(feeds[name], port))
        self.interpreter.invoke()
        return [_real(self.interpreter.get_tensor(port["index"]), port) for port in self.outputs]

    def close(self) -> None:
        del self.interpreter


def _stored(value: Any, port: dict[str, Any]) -> Any:
    scale, zero_point = port["quantization"]
    if scale:
        limits = np.iinfo(port["dtype"])
        value = (np.rint(value.astype(np.float64) / scale) + zero_point).clip(limits.min, limits.max)
    return np.asarray(value, port["dtype"])


def _real(value: Any, port: dict[str, Any]) -> Any:
    scale, zero_point = port["quantization"]
    return (value.astype(np.float32) - zero_point) * np.float32(scale) if scale else value
