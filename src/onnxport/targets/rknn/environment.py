"""The Python environment that holds rknn-toolkit2, whose pins fit no other."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

from onnxport.core.job import Missing
from onnxport.core.target import Toolchain
from onnxport.errors import OnnxportError
from onnxport.runners.environment import PIP_INSTALL, Environments, version_in

PACKAGE = "rknn-toolkit2"
VERSIONS = ("2.5.0", "2.3.2")
LICENCE = (
    "rknn-toolkit2 is not part of onnxport. It is proprietary, and its licence is Rockchip's: free of charge, "
    "for building applications for Rockchip products only. See LICENSE in github.com/airockchip/rknn-toolkit2."
)
_ENVIRONMENTS = Environments("rknn", PACKAGE, VERSIONS)
PYTHON_VARIABLE = _ENVIRONMENTS.variable
_SETUP = _ENVIRONMENTS.setup_command

# The toolkit's own list asks for torch 2.4 with CUDA and for an OpenCV that needs libGL, and omits
# setuptools, whose pkg_resources it imports. So it is installed without its dependencies, after these.
_DEPENDENCIES = (
    "torch==2.13.0",
    "numpy==1.26.4",
    "onnx==1.18.0",
    "protobuf==4.25.4",
    "onnxruntime>=1.17,<=1.26.0",
    "opencv-python-headless<4.12",
    "setuptools<81",
    "scipy",
    "psutil",
    "ruamel.yaml",
    "tqdm",
    "fast-histogram",
)
_PYTHONS = ("python3.12", "python3.11", "python3.10")


def toolkit_python(version: str | None = None) -> Path:
    """Return the Python of the toolkit `version` if it is installed, or else of the version that was set up last."""
    if python := _ENVIRONMENTS.python(version):
        return python
    raise _ENVIRONMENTS.not_installed()


def missing() -> list[Missing]:
    try:
        python = _ENVIRONMENTS.python(None)
    except OnnxportError as error:
        return [Missing(error.message.rstrip("."), _SETUP)]
    if python is None:
        return [Missing(_ENVIRONMENTS.package, _SETUP)]
    found = _succeeds(python, "import importlib.util as u; assert u.find_spec('rknn')")
    return [] if found else [Missing(f"rknn-toolkit2 in {python}", _SETUP)]


def install(version: str, force: bool = False) -> Path:
    """Install the toolkit with pip, which follows the user's index settings. Returns its interpreter."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise OnnxportError(
            "Rockchip builds rknn-toolkit2 for Linux on x86_64 and aarch64 only.",
            "Use WSL or a Linux container.",
        )
    steps = [
        ("Installing the toolkit's dependencies (1.3 GB, or more with CUDA)", (*PIP_INSTALL, *_DEPENDENCIES)),
        ("Installing rknn-toolkit2", (*PIP_INSTALL, "--no-deps", f"{PACKAGE}=={version}")),
        ("Starting the toolkit", ("-c", "from rknn.api import RKNN; RKNN().release()")),
    ]
    return _ENVIRONMENTS.install(version, force, _base_python, steps)


def _base_python() -> str:
    for python in (sys.executable, *filter(None, map(shutil.which, _PYTHONS))):
        if _succeeds(python, "import ensurepip, sys; assert (3, 10) <= sys.version_info[:2] <= (3, 12)"):
            return python
    raise OnnxportError(
        "rknn-toolkit2 needs Python 3.10 to 3.12 with the venv module, and there is none on PATH.",
        "Install one (on Debian and Ubuntu: python3-venv), then run this again.",
    )


def _succeeds(python: str | Path, code: str) -> bool:
    return subprocess.run([python, "-c", code], capture_output=True, check=False).returncode == 0


TOOLCHAIN = Toolchain(PACKAGE, VERSIONS, LICENCE, install, lambda package: version_in(toolkit_python(), package))
