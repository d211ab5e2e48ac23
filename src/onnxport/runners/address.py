"""The value of --on, and the user's own `ssh` or `adb` command that reaches that board."""

import re
import shlex
import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from onnxport.errors import OnnxportError

# No part starts with a dash, or holds anything that a ProxyCommand's shell would read.
_SSH = re.compile(
    r"(?i:ssh)://(?:(?P<user>\w[\w.+-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9A-Fa-f:.]+(?:%\w+)?)\])"
    r"(?::(?P<port>\d{1,5}))?/?",
    re.ASCII,
)
_ADB = re.compile(r"(?i:adb)://(?P<serial>\w[\w.:-]*)/?", re.ASCII)
_FORMS = "Write it as ssh://USER@HOST, ssh://USER@HOST:PORT or adb://SERIAL. `adb devices` lists the serials."


class Address(ABC):
    program: ClassVar[str]
    package: ClassVar[str]
    """Debian's package with that program."""

    @abstractmethod
    def command(self, remote: str) -> list[str]:
        """Return the arguments that run a line in the board's shell."""

    @abstractmethod
    def copy_command(self, local: str, remote: str) -> str:
        """Return a command for the user, which replaces a file on the board."""

    @property
    def login_command(self) -> str:
        """A command with which the user can try the connection."""
        return shlex.join(self.command("true"))

    def require_program(self) -> None:
        if shutil.which(self.program) is None:
            raise OnnxportError(
                f"{self} needs {self.program}, which is not on PATH.", f"On Debian, run: apt install {self.package}"
            )


@dataclass(frozen=True)
class Ssh(Address):
    host: str
    user: str | None = None
    port: int | None = None

    program = "ssh"
    package = "openssh-client"

    def __str__(self) -> str:
        user = f"{self.user}@" if self.user else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"ssh://{user}{host}:{self.port}" if self.port else f"ssh://{user}{host}"

    @property
    def login_command(self) -> str:
        return shlex.join(["ssh", str(self), "true"])

    def command(self, remote: str) -> list[str]:
        # No terminal, and the board gets no agent, display or port. Keys and host checking are left to the user.
        plain = ["-T", "-a", "-x", "-o", "ClearAllForwardings=yes", "-o", "RemoteCommand=none"]
        user = ["-l", self.user] if self.user else []
        port = ["-p", str(self.port)] if self.port else []
        return ["ssh", *plain, *user, *port, "--", self.host, remote]

    def copy_command(self, local: str, remote: str) -> str:
        draft, place = shlex.quote(f"{remote}.new"), shlex.quote(remote)  # A running program may have the file mapped.
        return f"{shlex.join(['ssh', str(self), f'cat > {draft} && mv {draft} {place}'])} < {shlex.quote(local)}"


@dataclass(frozen=True)
class Adb(Address):
    serial: str

    program = "adb"
    package = "adb"

    def __str__(self) -> str:
        return f"adb://{self.serial}"

    def command(self, remote: str) -> list[str]:
        # adb refuses -T for an old adbd, which always gives a terminal. A new one gives none to a command.
        return ["adb", "-s", self.serial, "shell", "-e", "none", remote]

    def copy_command(self, local: str, remote: str) -> str:
        return shlex.join(["adb", "-s", self.serial, "push", local, remote])


def parse_address(text: str) -> Address:
    """Read the value of --on. Raise for anything but the two forms."""
    text = text.strip()
    if match := _ADB.fullmatch(text):
        return Adb(match["serial"])
    if re.match(r"(?i:ssh://)?[^@/:]*:(?!//).*@", text):
        raise OnnxportError("--on takes no password.", "Leave it out. ssh asks for it, or uses your key.")
    match = _SSH.fullmatch(text)
    if match is None or not 0 < int(match["port"] or 22) < 1 << 16:
        raise OnnxportError(f"--on {text!r} is not the address of a board.", _FORMS)
    return Ssh(match["host"] or match["ipv6"], match["user"], int(match["port"]) if match["port"] else None)
