"""Runs inside the toolkit's environment, as a worker. A saved .rknn cannot be simulated, so one
object builds, exports and simulates."""

from __future__ import annotations

from importlib.metadata import PackageNotFoundError, version
from typing import Any

from rknn.api import RKNN

_built: list[Any] = []


class Refused(Exception):
    """The toolkit returned -1 or None. The cause is in what it printed."""


def _require(step: str, status: int) -> None:
    if status != 0:
        raise Refused(step)


def toolkit_version() -> str:
    try:
        return version("rknn-toolkit2")
    except PackageNotFoundError:
        return "unknown"


def build(onnx: str, out: str, config: dict[str, Any]) -> None:
    toolkit = RKNN(verbose=True)  # The layer table is printed only when verbose.
    _require("config", toolkit.config(**config))
    _require("load_onnx", toolkit.load_onnx(onnx))
    _require("build", toolkit.build(do_quantization=False))
    _require("export_rknn", toolkit.export_rknn(out))
    _built[:] = [toolkit]


def start_simulator() -> None:
    _require("init_runtime", _built[0].init_runtime())


def simulate(inputs: list[Any]) -> list[Any]:
    outputs = _built[0].inference(inputs, data_format=["nhwc" if x.ndim == 4 else "nchw" for x in inputs])
    if outputs is None:
        raise Refused("inference")
    return list(outputs)
