"""Writing a bundle's program, and running it where onnxport is not installed."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from onnxport.inference.project import write_project

BOARD_PACKAGES = ["numpy", "numpy.libs", "PIL", "pillow.libs", "onnxruntime"]


def new_program(bundle, language):
    folder = Path(mkdtemp(prefix=language, dir=Path(bundle).parent))
    write_project(Path(bundle), language, folder)
    return folder


def run_python(folder, *arguments, packages=(), check=True):
    """In a Python that has the standard library, `BOARD_PACKAGES`, `packages`, and nothing else."""
    site = folder / "site"
    site.mkdir(exist_ok=True)
    for name in [*BOARD_PACKAGES, *packages]:
        if not (site / name).is_symlink():
            (site / name).symlink_to(Path(sysconfig.get_path("platlib"), name))
    command = [sys.executable, "-S", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True, check=False
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def saved_results(folder):
    return [np.load(folder / f"input0.result{at}.npy") for at in range(len(list(folder.glob("input0.result*"))))]


def python_results(bundle, *inputs, packages=()):
    """What the bundle's Python program makes of the inputs. It passes its self-test first."""
    folder = new_program(bundle, "python")
    assert "The self-test passed." in run_python(folder, "selftest.py", packages=packages).stdout
    run_python(folder, "main.py", Path(bundle).absolute(), *inputs, "-o", "results", packages=packages)
    return saved_results(folder / "results")
