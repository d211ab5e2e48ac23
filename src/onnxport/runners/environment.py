"""Python environments in the user's cache, for vendor packages whose own dependencies fit no other."""

import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from onnxport.core.messages import log
from onnxport.errors import OnnxportError

PIP_INSTALL = ("-m", "pip", "install", "--no-input", "--disable-pip-version-check")
Steps = Sequence[tuple[str, Sequence[str]]]
"""What is being done, and the arguments of the environment's Python that do it."""


@dataclass(frozen=True)
class Environments:
    """A target's Python environments: one for each version of its toolchain."""

    target: str
    package: str
    versions: tuple[str, ...]

    @property
    def variable(self) -> str:
        """The environment variable that names the Python of an environment that the user made."""
        return f"ONNXPORT_{self.target.upper()}_PYTHON"

    @property
    def setup_command(self) -> str:
        return f"onnxport setup {self.target}"

    def python(self, version: str | None = None) -> Path | None:
        """Return the Python that runs the toolchain, or None if none is installed.

        It is the one that `variable` names, or else that of `version`, or else that of the version that was set up
        last.
        """
        if named := os.environ.get(self.variable):
            found = shutil.which(os.path.expanduser(named))
            if found is None:
                raise OnnxportError(
                    f"{self.variable} names {named}, which is not a program.",
                    f"Point it to the python of an environment with {self.package}, "
                    f"or unset it and run: {self.setup_command}",
                )
            return Path(found).absolute()
        ready = [each for each in self.versions if self._is_ready(each)]
        if not ready:
            return None
        if version and version in ready:
            return self._python(version)
        return self._python(max(ready, key=lambda each: (self._home(each) / "ready").stat().st_mtime_ns))

    def not_installed(self) -> OnnxportError:
        return OnnxportError(
            f"{self.package} is not installed.",
            f"Install it with: {self.setup_command}\n"
            f"  Or set {self.variable} to the python of an environment that has it.",
        )

    def install(self, version: str, force: bool, base_python: Callable[[], str], steps: Steps) -> Path:
        """Make the environment of `version` with pip, which follows the user's index settings, and return its Python.

        `base_python` gives the Python to make it from. With `force`, an existing one is made again.
        """
        home, python = self._home(version), self._python(version)
        home.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(home.parent / f"{self.target}.lock"):
            if force or not self._is_ready(version):
                base = base_python()
                try:
                    _run("Making an environment", base, "-m", "venv", "--clear", home)
                    for doing, arguments in steps:
                        _run(doing, python, *arguments)
                except BaseException:
                    shutil.rmtree(home, ignore_errors=True)
                    raise
            (home / "ready").touch()
        return python

    def _home(self, version: str) -> Path:
        return user_cache_path("onnxport") / f"{self.target}-{version}"

    def _python(self, version: str) -> Path:
        return self._home(version) / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def _is_ready(self, version: str) -> bool:
        return (self._home(version) / "ready").exists() and self._python(version).exists()


def version_in(python: Path, package: str) -> str | None:
    """Return the version of a package in another Python's environment, or None if it is not installed there."""
    script = f"import importlib.metadata as m; print(m.version({package!r}))"
    done = subprocess.run([python, "-I", "-c", script], capture_output=True, text=True, check=False)
    return None if done.returncode else done.stdout.strip()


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
