"""`make demo`, and what the Makefile says on a machine that lacks something."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from boards import script
from onnxport.formats.bundle import read_manifest
from support import ROOT, environment


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def make(folder, *arguments, **variables):
    command = [shutil.which("make"), "--no-print-directory", *arguments]
    return subprocess.run(command, cwd=folder, env=environment(**variables), capture_output=True, text=True)


def test_the_demo_passes_in_int8_without_torch_and_ends_with_its_report(clone):
    (clone / "blocked").mkdir()
    (clone / "blocked/torch.py").write_text("raise SystemExit('The demo imported torch.')")
    installed = ["--assume-old=.venv/.base", f"BIN={Path(sys.executable).parent}"]
    done = make(clone, "demo", *installed, PYTHONPATH=f"{ROOT / 'src'}:{clone / 'blocked'}", HF_HUB_OFFLINE=1)
    assert done.returncode == 0, done.stdout + done.stderr

    manifest = read_manifest(clone / "out/signs")
    assert (manifest.verdict, manifest.target.precision, manifest.warnings) == ("passed", "int8", [])
    assert manifest.accuracy.samples == 100
    assert min(manifest.accuracy.source, manifest.accuracy.bundle) > 0.85
    assert "<img" in Path(done.stdout.splitlines()[-1]).read_text()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("sys.version_info = (3, 10, 12)", "needs Python 3.11 or newer"),
        ("sys.modules.update(ensurepip=None)", "apt install python3-venv"),
    ],
)
def test_an_unfit_python_is_named_before_anything_is_installed(clone, damage, message):
    python = script(clone / "python", f'exec {sys.executable} -c "import sys; {damage}; $2"')
    done = make(clone, "demo", f"PYTHON={python}")
    assert done.returncode != 0
    assert message in done.stdout
    assert not (clone / ".venv").exists()


def test_a_user_who_is_not_root_installs_through_sudo_or_is_told_the_packages(clone):
    tools = clone / "tools"
    script(tools / "id", "echo 1000")
    script(tools / "apt-get", "exit 100")
    refused = make(clone, "cmake", PATH=tools)
    assert refused.returncode != 0
    assert "package manager: cmake g++" in refused.stdout

    script(tools / "sudo", 'echo "$@" >> asked')
    assert make(clone, "cmake", PATH=tools).returncode == 0
    assert (clone / "asked").read_text().splitlines()[-1] == "apt-get install -qq -y --no-install-recommends cmake g++"
