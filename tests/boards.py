"""A board for the tests: BusyBox in a root of its own, behind a real sshd on 127.0.0.1 or a mock of adb.

The server and the client have their own keys, known_hosts and config, and read nothing in ~/.ssh.
"""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import pytest

MULTIARCH = sysconfig.get_config_var("MULTIARCH")
PACKAGES = Path(sysconfig.get_path("platlib"))
ONNXRUNTIME = Path(os.environ.get("ONNXRUNTIME", Path(sys.prefix, "onnxruntime-c"))).resolve()
_SSH = shutil.which("ssh")
_ALTERED = """
import importlib, os, sys
del sys.modules["onnxruntime"]
sys.path.insert(0, {packages!r})
real = importlib.import_module("onnxruntime")
run, earlier = real.InferenceSession.run, []
def altered(session, names, feeds):
    {change}
real.InferenceSession.run = altered
"""


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def on_board(path):
    """Where a folder of this machine is on the board. The board's /tmp stays empty, wherever the checkout is."""
    return f"/host{path}" if Path(path).is_relative_to("/tmp") else str(path)


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.05)
    return found


class Sshd:
    """Each login runs the script `enter`, which a `Board` replaces."""

    def __init__(self, folder):
        assert Path("/usr/sbin/sshd").exists(), "Run: make board-tools"
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        self.folder = folder
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            "PermitUserRC no\nDisableForwarding yes\nKexAlgorithms curve25519-sha256\n"
            f'SetEnv HOME={folder}\nForceCommand {folder}/enter "$SSH_ORIGINAL_COMMAND"\n'
        )
        log = folder / "sshd.log"
        self._process = subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", folder / "sshd_config", "-E", log])
        wait_for(lambda: log.exists() and "Server listening" in log.read_text())

    def stop(self):
        self._process.terminate()
        self._process.wait()


class Board:
    """It has BusyBox and this machine's C library. Its /tmp is `tmp` here, and `tools` comes first on our PATH."""

    def __init__(self, folder, sshd):
        self.root, self.tmp, self.tools = folder / "root", folder / "tmp", folder / "tools"
        self.ssh = f"ssh://{getpass.getuser()}@127.0.0.1:{sshd.port}"
        self.known_hosts = folder / "known_hosts"
        self.variables = {"PATH": "/bin:/usr/bin", "HOME": "/home", "ORT_DISABLE_TELEMETRY": "1", "BOARD": str(folder)}
        self.mounts = ["--bind", self.tmp, "/tmp"]
        self.prelude, self.shell = "", ["/bin/sh", "-c"]
        self._enter = sshd.folder / "enter"
        for path in (self.root / "bin", self.root / "usr/lib", self.tmp):
            path.mkdir(parents=True)
        busybox = shutil.copy(shutil.which("busybox"), self.root / "bin")
        subprocess.run([busybox, "--install", self.root / "bin"], check=True)
        self.share(f"/lib/{MULTIARCH}", f"/usr/lib/{MULTIARCH}", "/lib64", "/lib/ld-linux-aarch64.so.1")

        self.known_hosts.write_text(f"[127.0.0.1]:{sshd.port} {(sshd.folder / 'host.pub').read_text()}")
        (folder / "ssh_config").write_text(
            f"IdentityFile {sshd.folder}/user\nIdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\n"
            f"UserKnownHostsFile {self.known_hosts}\nGlobalKnownHostsFile /dev/null\nStrictHostKeyChecking yes\n"
        )
        script(self.tools / "ssh", f'echo $$ > {folder}/ssh.pid\nexec {_SSH} -F {folder}/ssh_config "$@"')
        mock = Path(__file__).parent / "board/mock_adb.py"
        script(self.tools / "adb", f'exec {sys.executable} {mock} {self._enter} "$@"')

    def share(self, *paths):
        for path in paths:
            self.mounts += ["--ro-bind-try", path, on_board(path)]
        self.configure()

    def configure(self, **variables):
        """Set variables on the board, and let the next login see all changes."""
        self.variables |= {name: str(value) for name, value in variables.items()}
        settings = [word for pair in self.variables.items() for word in ("--setenv", *pair)]
        root = ["--bind", self.root, "/", "--dev", "/dev", "--proc", "/proc", *self.mounts, "--chdir", "/"]
        command = shlex.join(map(str, ["bwrap", *root, "--clearenv", *settings, *self.shell]))
        script(self._enter, f'exec {self.prelude} {command} "$1"')

    def write(self, path, content):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def add_library(self, folder):
        self.share(folder)
        self.configure(LD_LIBRARY_PATH=on_board(folder))

    def add_compiler(self, before=""):
        """This machine's gcc, without optimisation for speed. `before` is a line that runs first."""
        tools = [Path(shutil.which(name, path=os.defpath)).resolve() for name in ("gcc", "as", "ld")]
        script(self.root / "bin/cc", f'{before}\nexec {tools[0]} "$@" -O0')
        for name, tool in zip(("as", "ld"), tools[1:], strict=True):
            self.mounts += ["--ro-bind", tool, f"/usr/bin/{name}"]
        self.share(tools[0], "/usr/lib/gcc", "/usr/libexec/gcc", "/usr/include")

    def add_python(self, *packages, **modules):
        """A Python with NumPy and these packages. Keywords are further modules, with their code."""
        site = self.root / "site"
        site.mkdir(exist_ok=True)
        for name in ("numpy", "numpy.libs", *packages):
            (site / name).symlink_to(on_board((PACKAGES / name).resolve()))
        for name, code in modules.items():
            self.write(f"site/{name}.py", code)
        script(self.root / "bin/python3", f'PYTHONPATH=/site exec {on_board(Path(sys.executable).resolve())} -S "$@"')
        self.share(sys.base_prefix, PACKAGES.resolve())

    def add_altered_runtime(self, change):
        """A Python whose onnxruntime has this line in place of each run."""
        self.add_python(onnxruntime=_ALTERED.format(packages=on_board(PACKAGES.resolve()), change=change))

    def add_rockchip(self, compatible, driver="0.9.8"):
        self.write("sys/firmware/devicetree/base/compatible", "".join(f"{entry}\0" for entry in compatible))
        self.write("sys/firmware/devicetree/base/model", "Test board\0")
        self.write("sys/kernel/debug/rknpu/version", f"RKNPU driver: v{driver}\n")

    def ssh_pid(self):
        return int((self.root.parent / "ssh.pid").read_text())

    def processes(self):
        found = []
        for file in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if f"BOARD={self.root.parent}\0".encode() in file.read_bytes():
                    found.append(int(file.parent.name))
        return found

    def assert_is_left_clean(self):
        wait_for(lambda: not list(self.tmp.iterdir()) and not self.processes())
        assert not list(self.root.rglob("onnxport-*"))


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    server = Sshd(tmp_path_factory.mktemp("sshd"))
    yield server
    server.stop()


@pytest.fixture
def board(sshd, tmp_path_factory, monkeypatch):
    """This machine's compiler stands for the cross-compiler, without optimisation for speed."""
    board = Board(tmp_path_factory.mktemp("board"), sshd)
    monkeypatch.setenv("PATH", f"{board.tools}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CC", str(script(board.tools / "quick-cc", 'exec cc "$@" -O0')))
    monkeypatch.setenv("ONNXRUNTIME", str(ONNXRUNTIME))
    return board
