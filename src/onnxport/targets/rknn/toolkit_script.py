"""Runs inside the toolkit's environment, as a worker. A saved .rknn cannot be simulated, so one
object builds, exports and simulates."""

from __future__ import annotations

from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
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


def try_config(config: dict[str, Any]) -> None:
    _require("config", RKNN().config(**config))


def build(onnx: str, out: str, config: dict[str, Any], dataset: str | None, method: str) -> None:
    while _built:
        _built.pop().release()
    toolkit = RKNN(verbose=True)  # The layer table is printed only when verbose.
    _require("config", toolkit.config(**config))
    _require("load_onnx", toolkit.load_onnx(onnx))
    if dataset is None:
        _require("build", toolkit.build(do_quantization=False))
    elif method == "proposal":
        _require("hybrid step 1", toolkit.hybrid_quantization_step1(dataset, proposal=True))
        toolkit.release()
        toolkit, stem = RKNN(verbose=True), Path(onnx).stem
        steps = (f"{stem}.{suffix}" for suffix in ("model", "data", "quantization.cfg"))
        _require("hybrid step 2", toolkit.hybrid_quantization_step2(*steps))
    else:
        _require("build", toolkit.build(do_quantization=True, dataset=dataset, auto_hybrid=method == "auto"))
    _require("export_rknn", toolkit.export_rknn(out))
    _built.append(toolkit)


def start_simulator() -> None:
    _require("init_runtime", _built[0].init_runtime())


def simulate(inputs: list[Any]) -> list[Any]:
    outputs = _built[0].inference(inputs, data_format=["nhwc" if x.ndim == 4 else "nchw" for x in inputs])
    if outputs is None:
        raise Refused("inference")
    return list(outputs)
