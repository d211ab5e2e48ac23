"""A kill, Ctrl-C or a full disk at any moment leaves the earlier result whole and the source untouched."""

import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import onnxport
from onnxport.formats.bundle import changed_files, read_manifest
from onnxport.formats.onnx_metadata import read_metadata
from support import EXAMPLE, cli, environment, save, snapshot, sweep_except

# The child imports everything once, then forks for each moment: the nth time that it changes the file system.
_DRIVER = """
import errno, gc, os, signal, sys, tempfile
import onnxport, onnxport.report.terminal, onnxport.formats.onnx_metadata
from onnxport.cli import onnxport as command_line

with tempfile.TemporaryDirectory() as folder:
    onnxport.export(sys.argv[1], to="onnx", out=folder)
gc.freeze()

def run(moment, fault, arguments):
    count = 0
    def strike(event, details):
        nonlocal count
        writes = event == "open" and isinstance(details[2], int) and details[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "ctypes.dlsym"):
            count += 1
            if count == moment:
                os.write(1, b"struck ")
                if fault == "full":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                signal.raise_signal(signal.SIGKILL if fault == "kill" else signal.SIGINT)
    sys.addaudithook(strike)
    command_line([*arguments, "--quiet"])

for line in sys.stdin:
    moment, fault, *arguments = line.split()
    if (child := os.fork()) == 0:
        try:
            run(int(moment), fault, arguments)
        except SystemExit as end:
            os._exit(end.code or 0)
        finally:
            os._exit(99)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
COMMANDS = {
    "export": "export m.onnx --to onnx --meta made=new -o out",
    "export beside other files": "export m.onnx --to onnx --meta made=new -o out",
    "build": "build",
    "meta": "meta m.onnx --set made=new",
}
ENDINGS = {"kill": {-signal.SIGKILL}, "interrupt": {130}, "full": {0, 2}}
QUICK_FAULTS = [("export", "kill"), ("export beside other files", "interrupt"), ("meta", "full")]


@pytest.fixture
def struck(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    variables = environment(PYTHONDONTWRITEBYTECODE=1)
    with subprocess.Popen([sys.executable, "-c", _DRIVER, EXAMPLE], cwd=tmp_path, env=variables, **pipes) as driver:

        def run(moment, fault, command):
            print(moment, fault, command, file=driver.stdin, flush=True)
            *hit, code = driver.stdout.readline().split()
            return bool(hit), int(code)

        yield run


def whole_bundle(folder):
    """Which export the folder holds, if it holds one that is whole."""
    if not (folder / "onnxport.json").exists():
        return None
    assert changed_files(folder, read_manifest(folder)) == []
    return read_metadata(folder / "model.onnx")["made"]


@pytest.mark.parametrize(("name", "fault"), sweep_except(itertools.product(COMMANDS, ENDINGS), *QUICK_FAULTS))
def test_a_fault_at_every_step(tmp_path, out, struck, name, fault):
    (tmp_path / "onnxport.toml").write_text(
        '[[export]]\nsource = "m.onnx"\nto = "onnx"\nout = "out"\nmeta = "made=new"\n'
    )
    shutil.copy(EXAMPLE, tmp_path / "m.onnx")
    onnxport.export(EXAMPLE, to="onnx", out=out, meta="made=old")
    if "beside" in name:
        (out / "mine.txt").write_text("mine")
    before = snapshot(tmp_path)
    for moment in itertools.count(1):
        for path, content in before.items():
            (tmp_path / path).write_bytes(content)
        hit, code = struck(moment, fault, COMMANDS[name])
        if not hit:
            break
        assert code in ENDINGS[fault], moment
        if name == "meta":
            assert (tmp_path / "m.onnx").read_bytes().startswith(before["m.onnx"])
            assert read_metadata(tmp_path / "m.onnx") in ({}, {"made": "new"})
        else:
            assert (tmp_path / "m.onnx").read_bytes() == before["m.onnx"]
            # Among other people's files the swap takes several renames, and a kill between them leaves no manifest.
            assert whole_bundle(out) in ("old", "new", *[None] * ("beside" in name and fault == "kill")), moment
        assert struck(0, fault, COMMANDS[name]) == (False, 0), moment
        assert snapshot(tmp_path).keys() == before.keys(), moment
        assert not list(tmp_path.glob(".*")), moment
    assert moment > 3


def _with_files_up_to(size, command, folder):
    return subprocess.run(
        [sys.executable, "-B", "-m", "onnxport", *command.split()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        cwd=folder,
        env=environment(),
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("command", ["export m.onnx --to onnx -o out", "meta m.onnx --set a=b"])
def test_a_write_that_stops_half_way(tmp_path, out, command):
    shutil.copy(EXAMPLE, tmp_path / "m.onnx")
    onnxport.export(EXAMPLE, to="onnx", out=out)
    before = snapshot(tmp_path)
    done = _with_files_up_to(20_000, command, tmp_path)
    assert (done.returncode, "Free some space" in done.stderr) == (2, True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("rows", "command"),
    [
        (1 << 20, "export m.onnx --to onnx -o out"),
        (1 << 16, "export m.onnx --to onnx -o out --save-samples"),
        (1 << 16, "run out x.npy -o results"),
    ],
    ids=["answers", "stored-samples", "results"],
)
def test_an_array_that_finds_no_room(tmp_path, out, rows, command):
    text = f"g (float[1,4] x) => (float[{rows},4] y) {{ y = Expand(x, shape) }}"
    onnxport.export(save(tmp_path / "m.onnx", text, shape=np.array([rows, 4])), to="onnx", out=out, verify=False)
    np.save(tmp_path / "x.npy", np.ones((1, 4), np.float32))
    before = snapshot(out)
    done = _with_files_up_to(500_000, command, tmp_path)
    assert (done.returncode, "Free some space" in done.stderr) == (2, True)
    assert snapshot(out) == before


@pytest.mark.parametrize("command", ["build", "export m.onnx --to onnx --samples list.txt -o out"])
def test_a_locale_that_cannot_spell_a_path(tmp_path, command):
    shutil.copy(EXAMPLE, tmp_path / "m.onnx")
    (tmp_path / "é.png").touch()
    (tmp_path / "list.txt").write_text("é.png\n", "utf-8")
    (tmp_path / "onnxport.toml").write_text('[[export]]\nsource = "m.onnx"\nto = "onnx"\nout = "é"\n', "utf-8")
    done = cli(*command.split(), cwd=tmp_path, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert (done.returncode, "Use a UTF-8 locale" in done.stdout + done.stderr) == (2, True)


def test_exports_into_one_folder_at_once_never_mix(out):
    command = [sys.executable, "-m", "onnxport", "export", EXAMPLE, "--to", "onnx", "-o", out, "--quiet", "--meta"]
    running = [subprocess.Popen([*command, f"made={index}"], env=environment()) for index in range(3)]
    codes = [each.wait() for each in running]
    assert set(codes) <= {0, 2}
    assert codes[int(whole_bundle(out))] == 0
    assert os.listdir(out.parent) == ["out"]


def test_awkward_paths_and_a_read_only_source_folder(tmp_path, faces):
    folder = tmp_path / "mödel 模型"
    shutil.copytree(faces, folder / "my faces")
    shutil.copy(EXAMPLE, folder / "FACE.ONNX")
    (tmp_path / "link").symlink_to(folder)
    before, modified = snapshot(folder), folder.stat().st_mtime_ns
    folder.chmod(0o555)
    flags = ["--to", "onnx", "--mean", "127.5", "--std", "128", "--samples", "link/my faces", "--name", "é t"]
    done = cli("export", "link/FACE.ONNX", *flags, "-o", "ünd so/out", cwd=tmp_path)
    folder.chmod(0o755)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "ünd so/out/é t.onnx").exists()
    assert (snapshot(folder), folder.stat().st_mtime_ns) == (before, modified)
