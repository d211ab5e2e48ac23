"""Looking at a board. Nothing is written there."""

import re
import shlex
from collections.abc import Iterable
from typing import Any, Literal

from onnxport.core.board import Board
from onnxport.core.messages import log
from onnxport.core.target import Target
from onnxport.errors import OnnxportError
from onnxport.options.commands import BOARD_TIMEOUT
from onnxport.routes import all_targets
from onnxport.runners.address import parse_address
from onnxport.runners.shell import Shell, open_shell

Libc = Literal["glibc", "uClibc", "musl", "bionic"]
LOADERS: dict[str, dict[Libc, str]] = {
    "aarch64": {
        "glibc": "/lib/ld-linux-aarch64.so.1",
        "uClibc": "/lib/ld64-uClibc.so.0",
        "musl": "/lib/ld-musl-aarch64.so.1",
        "bionic": "/system/bin/linker64",
    },
    "arm": {
        "glibc": "/lib/ld-linux-armhf.so.3",
        "uClibc": "/lib/ld-uClibc.so.0",
        "musl": "/lib/ld-musl-armhf.so.1",
        "bionic": "/system/bin/linker",
    },
    "riscv64": {"glibc": "/lib/ld-linux-riscv64-lp64d.so.1", "musl": "/lib/ld-musl-riscv64.so.1"},
    "x86_64": {"glibc": "/lib64/ld-linux-x86-64.so.2", "musl": "/lib/ld-musl-x86_64.so.1"},
}
"""By processor: the dynamic loader of each C library, which tells them apart."""
_ELF_MACHINES = {40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
# A shell that does not log in lacks /oem/usr/lib, where Rockchip's camera boards keep their libraries.
_LIBRARY_FOLDERS = (
    '$(echo "$LD_LIBRARY_PATH" | tr : " ") /oem/usr/lib /usr/lib /usr/lib64 /usr/lib/*-linux-* /usr/local/lib /lib '
    "/vendor/lib64 /vendor/lib"
)
_PATH = re.compile(r"/[\w./+-]{1,300}", re.ASCII)
_MAX_LENGTH = 120


def examine(address: str) -> tuple[Board, list[str]]:
    """Return what a board is, and what would keep it from running a bundle that is exported now."""
    targets, problems = all_targets(), []
    with open_shell(parse_address(address), BOARD_TIMEOUT, log.warning) as shell:
        board = look_at(shell, targets)
    for target in targets:
        try:
            target.require_board(board, None, shell.address.copy_command)
        except OnnxportError as error:
            problems.append(str(error))
    return board, problems


def look_at(shell: Shell, targets: Iterable[Target[Any]]) -> Board:
    """Return what the board is, and what it has of these targets' runtimes."""
    log.info("Looking at %s", shell.address)

    def line(command: str) -> str | None:
        """The first line, without anything that a terminal would act on."""
        text = shell.ask(command).partition("\n")[0]
        return "".join(filter(str.isprintable, text))[:_MAX_LENGTH].strip() or None

    def device_tree(name: str) -> str:
        return f"cat /proc/device-tree/{name} || cat /sys/firmware/devicetree/base/{name}"

    board = Board(
        address=str(shell.address),
        model=line(device_tree("model")),
        kernel=line("uname -srm"),
        system=line("sed -n 's/^PRETTY_NAME=//p' /etc/os-release | tr -d '\"'"),
        compiler=line('for c in cc gcc clang; do command -v "$c" >/dev/null && echo "$c" && break; done'),
        python=line("python3 -c 'import platform; print(platform.python_version())'"),
    )
    # The entries go from the board to its chip.
    entries = re.findall(r"\w+,([\w-]{1,40})\0", shell.ask(device_tree("compatible")), re.ASCII)
    board.chip = entries[-1] if entries else None
    for target in targets:
        for name in target.libraries:
            if path := _find_library(shell, name):
                board.libraries[name] = path
        target.look_at(board, shell.ask)
    files = [*map(shlex.quote, board.libraries.values()), "/proc/$$/exe"]
    board.processor = next(filter(None, (_processor_of(shell, file) for file in files)), None) or line("uname -m")
    _add_libc(board, shell)
    return board


def _find_library(shell: Shell, name: str) -> str | None:
    files = f'"$d"/lib{name}.so "$d"/lib{name}.so.*'
    found = shell.ask(f'for d in {_LIBRARY_FOLDERS}; do for f in {files}; do [ -f "$f" ] && echo "$f"; done; done')
    return next((path for path in found.splitlines() if _PATH.fullmatch(path)), None)


def _processor_of(shell: Shell, file: str) -> str | None:
    """Read it from an ELF header, since a 64-bit kernel often runs a 32-bit system."""
    octal = shell.ask(f"head -c 19 {file} | tail -c 1 | od -b").split()[1:2]
    return _ELF_MACHINES.get(int(octal[0], 8)) if octal and re.fullmatch("[0-7]{3}", octal[0]) else None


def _add_libc(board: Board, shell: Shell) -> None:
    for libc, loader in LOADERS.get(str(board.processor), {}).items():
        if shell.ask(f"[ -e {loader} ] && echo yes") != "yes":
            continue
        command, pattern = {
            "glibc": (
                "for f in /lib*/libc.so.6 /lib/*/libc.so.6; do strings $f | grep 'release version'; done",
                r"release version (\d+\.\d+)",
            ),
            "uClibc": ("ls /lib | grep uClibc", r"uClibc-(\d+\.\d+\.\d+)"),
            "musl": (f"{loader} 2>&1", r"Version (\d+\.\d+\.\d+)"),
            "bionic": ("getprop ro.build.version.sdk", r"^(\d+)"),
        }[libc]
        # Debian has no strings without binutils.
        said = shell.ask("getconf GNU_LIBC_VERSION").replace("glibc", "release version") if libc == "glibc" else ""
        version = re.search(pattern, said or shell.ask(command), re.ASCII)
        board.libc, board.libc_version = libc, version[1][:20] if version else None
        return
