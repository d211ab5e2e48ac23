"""The Python environment that holds rknn-toolkit2, whose pins fit no other."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from onnxport.core.errors import OnnxportError
from onnxport.core.job import Missing
from onnxport.core.progress import log
from onnxport.core.target import Toolchain

PYTHON_VARIABLE = "ONNXPORT_RKNN_PYTHON"
PACKAGE, VERSIONS = "rknn-toolkit2", ("2.5.0", "2.3.2")
LICENCE = (
    "rknn-toolkit2 is not part of onnxport. It is proprietary, and its licence is Rockchip's: free of charge, "
    "for building applications for Rockchip products only. See LICENSE in github.com/airockchip/rknn-toolkit2."
)
_SETUP = "onnxport setup rknn"

# The toolkit's own list asks for torch 2.4 with CUDA and for an OpenCV that needs libGL, and omits
# setuptools, whose pkg_resources it imports. So it is installed without its dependencies, after these.
_DEPENDENCIES = (
    *("torch==2.13.0", "numpy==1.26.4", "onnx==1.18.0", "protobuf==4.25.4", "onnxruntime>=1.17,<=1.26.0"),
    *(
        "opencv-python-headless<4.12",
        "setuptools<81",
        "scipy",
        "psutil",
        "ruamel.yaml",
        "tqdm",
        "fast-histogram",
    ),
)
_PYTHONS = ("python3.12", "python3.11", "python3.10")


def _home(version: str) -> Path:
    return user_cache_path("onnxport") / f"rknn-{version}"


def _installed(version: str) -> Path | None:
    python = _home(version) / "bin" / "python"
    return python if (_home(version) / "ready").exists() and python.exists() else None


def toolkit_python(version: str | None = None) -> Path:
    """That of `version` if it is installed, or else of the version that was set up last."""
    if named := os.environ.get(PYTHON_VARIABLE):
        found = shutil.which(os.path.expanduser(named))
        if found is None:
            raise OnnxportError(
                f"{PYTHON_VARIABLE} names {named}, which is not a program.",
                f"Point it to the python of an environment with rknn-toolkit2, or unset it and run: {_SETUP}",
            )
        return Path(found).absolute()
    if pythons := {each: python for each in VERSIONS if (python := _installed(each))}:
        latest = max(pythons, key=lambda each: (_home(each) / "ready").stat().st_mtime_ns)
        return pythons.get(version or latest, pythons[latest])
    raise OnnxportError(
        "rknn-toolkit2 is not installed.",
        f"Install it with: {_SETUP}\n  Or set {PYTHON_VARIABLE} to the python of an environment that has it.",
    )


def missing() -> list[Missing]:
    try:
        python = toolkit_python()
    except OnnxportError as error:
        return [Missing(error.message.removesuffix(" is not installed.").rstrip("."), _SETUP)]
    found = _succeeds(python, "import importlib.util as u; assert u.find_spec('rknn')")
    return [] if found else [Missing(f"rknn-toolkit2 in {python}", _SETUP)]


def installed_version() -> str:
    script = f"import importlib.metadata as m; print(m.version({PACKAGE!r}))"
    return subprocess.run(
        [toolkit_python(), "-I", "-c", script], capture_output=True, text=True, check=False
    ).stdout.strip()


def install(version: str, force: bool = False) -> Path:
    """Install the toolkit with pip, which follows the user's index settings. Returns its interpreter."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise OnnxportError(
            "Rockchip builds rknn-toolkit2 for Linux on x86_64 and aarch64 only.",
            "Use WSL or a Linux container.",
        )
    home = _home(version)
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(home.parent / "rknn.lock"):
        if force or not _installed(version):
            _make_environment(home, version)
        (home / "ready").touch()
    return home / "bin" / "python"


def _make_environment(home: Path, version: str) -> None:
    base, python = _base_python(), home / "bin" / "python"
    pip = (python, "-m", "pip", "install", "--no-input", "--disable-pip-version-check")
    try:
        _run("Making an environment", base, "-m", "venv", "--clear", home)
        _run("Installing the toolkit's dependencies (1.3 GB, or more with CUDA)", *pip, *_DEPENDENCIES)
        _run("Installing rknn-toolkit2", *pip, "--no-deps", f"{PACKAGE}=={version}")
        _run("Starting the toolkit", python, "-c", "from rknn.api import RKNN; RKNN().release()")
    except BaseException:
        shutil.rmtree(home, ignore_errors=True)
        raise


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


def _run(doing: str, *command: str | Path) -> None:
    log.info(doing)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if index := environment.get("UV_DEFAULT_INDEX") or environment.get("UV_INDEX_URL"):
        environment.setdefault("PIP_INDEX_URL", index)
    done = subprocess.run(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    log.debug(done.stdout)
    if done.returncode:
        last = "\n    ".join(done.stdout.strip().splitlines()[-4:])
        raise OnnxportError(
            f"{doing} failed:\n    {last}",
            "Check the network, the free space and pip's settings, then run this again.",
        )


TOOLCHAIN = Toolchain(PACKAGE, VERSIONS, LICENCE, install, installed_version)
