"""Runs as a worker. It drives the `Network` that `onnxport code` hands out, so that is the code that was checked."""

import runpy
from pathlib import Path
from typing import Any

_networks: list[Any] = []


def load(source: str, path: str, inputs: list[str], outputs: list[str], settings: dict[str, Any]) -> None:
    _networks.append(runpy.run_path(source)["Network"](Path(path), inputs, outputs, **settings))


def run(feeds: dict[str, Any]) -> list[Any]:
    return list(_networks[0].run(feeds))
