"""The command that adds optional packages to the environment in which this copy runs."""

import os
import re
import shlex
import shutil
import sys
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path


def install_extra(extra: str) -> str:
    """It names the extra's packages and not onnxport, so it works whether that came from a folder, a wheel or git."""
    return install_packages(*_packages_of(extra))


def install_packages(*requirements: str) -> str:
    """uv makes environments without pip."""
    python = shlex.quote(_python())
    installer = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return f"{installer} {shlex.join(requirements)}"


def _packages_of(extra: str) -> list[str]:
    """The build has written out the extras that this one includes."""
    found = (re.fullmatch(rf"(.*?) *; *extra == ['\"]{extra}['\"]", each) for each in requires("onnxport") or ())
    return [match[1] for match in found if match]


def _python() -> str:
    """As short as will work from here, since the command may end up in a report that is passed on."""
    python = Path(sys.executable)
    if (found := shutil.which("python")) and Path(found).parent == python.parent:
        return "python"
    return os.path.join(".", python.relative_to(Path.cwd())) if python.is_relative_to(Path.cwd()) else str(python)
