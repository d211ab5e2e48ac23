"""Where ncnn and its converter are. The package of pnnx asks for torch, which its program does not need for ONNX."""

import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from onnxport.core.job import Missing
from onnxport.core.target import Toolchain
from onnxport.errors import OnnxportError
from onnxport.runners.environment import PIP_INSTALL, Environments, version_in

VERSIONS = ("1.0.20261020",)
PACKAGES = ("ncnn", "pnnx")
_LICENCE = "ncnn and pnnx are not part of onnxport. They are Tencent's, under the BSD 3-Clause licence."
_ENVIRONMENTS = Environments("ncnn", "ncnn", VERSIONS)


def ncnn_python() -> Path:
    """Return the Python of the environment that was named or set up, or else our own if it has both packages."""
    if python := _ENVIRONMENTS.python():
        return python
    if all(map(find_spec, PACKAGES)):
        return Path(sys.executable)
    raise _ENVIRONMENTS.not_installed()


def installed_versions() -> dict[str, str]:
    """Return the versions of ncnn and pnnx. Raises if one is not installed."""
    python = ncnn_python()
    found = {}
    for package in PACKAGES:
        number = _version(python, package)
        if not number:
            raise OnnxportError(
                f"{python} has no {package}.",
                f"Run `{_ENVIRONMENTS.setup_command} --force`, and check {_ENVIRONMENTS.variable} if it is set.",
            )
        found[package] = number
    return found


_version = cache(version_in)


def missing_toolchain() -> list[Missing]:
    try:
        installed_versions()
    except OnnxportError:
        return [Missing("ncnn and pnnx", _ENVIRONMENTS.setup_command)]
    return []


def _install(version: str, force: bool) -> Path:
    packages = (f"ncnn=={version}", f"pnnx=={version.rpartition('.')[2]}", "numpy")
    steps = [
        ("Installing ncnn and pnnx", (*PIP_INSTALL, "--no-deps", *packages)),
        ("Starting ncnn", ("-c", "import ncnn; ncnn.Net()")),
    ]
    _version.cache_clear()
    return _ENVIRONMENTS.install(version, force, lambda: sys.executable, steps)


TOOLCHAIN = Toolchain("ncnn", VERSIONS, _LICENCE, _install, lambda name: _version(ncnn_python(), name), ("pnnx",))
