"""A Rockchip board: its chip, and the versions of its runtime and driver, in the places that Rockchip documents."""

import re
import shlex
from collections.abc import Callable

from onnxport.core.board import Board
from onnxport.errors import OnnxportError
from onnxport.targets.rknn.chips import CHIPS, OLDER_CHIPS, runtime_library
from onnxport.targets.rknn.environment import PACKAGE, VERSIONS

LIBRARIES = ("rknnrt", "rknnmrt")
_DRIVER_FILES = "/sys/kernel/debug/rknpu/version /proc/rknpu/version"
"""The first needs root. The RV1103, the RV1106 and the RV1126B have the second."""
_SAME_NPU = {"rk3566": "rk3568", "rv1103": "rv1106", "rv1103b": "rv1106b"}
"""Each pair loads the same files."""
_VERSION = r"(\d{1,4}(?:\.\d{1,4}){2})"


def chip_of(board: Board) -> str | None:
    """Return the toolkit's name of the board's chip. A device tree names variants, such as rk3588s or rv1106g3."""
    return max((chip for chip in CHIPS if (board.chip or "").startswith(chip)), key=len, default=None)


def add_versions(board: Board, ask: Callable[[str], str]) -> None:
    chip = chip_of(board)
    for name in [runtime_library(chip)] if chip else LIBRARIES:
        if name in board.libraries and board.npu_runtime is None:
            path, words = shlex.quote(board.libraries[name]), f"lib{name} version: "
            # Debian has no strings without binutils, and a small BusyBox's grep takes neither -a nor -o.
            said = ask(f"grep -a -o '{words}[0-9.]*' {path} || strings {path} | grep '{words}'")
            if found := re.search(words + _VERSION, said, re.ASCII):
                board.npu_runtime = found[1]
    if found := re.search(f"RKNPU driver: v{_VERSION}", ask(f"cat {_DRIVER_FILES}"), re.ASCII):
        board.npu_driver = found[1]


def require_chip(board: Board, built_for: str) -> None:
    """Raise if the board is known to have another NPU."""
    chip = chip_of(board)
    if chip is None and (board.chip or "").startswith(OLDER_CHIPS):
        raise OnnxportError(
            f"The board's chip is the {board.chip}, whose older NPU cannot load the files of {PACKAGE}.",
            "Export with --to onnx, and convert that file with Rockchip's older rknn-toolkit (version 1).",
        )
    if chip and _SAME_NPU.get(chip, chip) != _SAME_NPU.get(built_for, built_for):
        raise OnnxportError(
            f"The bundle is for the {built_for}, and the board's chip is the {board.chip}.",
            f"Export it again with --chip {chip}.",
        )


def require_runtime(board: Board, chip: str, toolkit: str, copy: Callable[[str, str], str]) -> None:
    """Raise if the board lacks the runtime, or has one that is older than this version of the toolkit."""
    name = runtime_library(chip)
    path = board.libraries.get(name)
    if path and (board.npu_runtime is None or _numbers(board.npu_runtime) >= _numbers(toolkit)):
        return
    if path is None and chip_of(board) is None and board.processor not in (None, "arm", "aarch64"):
        raise OnnxportError(
            f"The board's processor is {board.processor}, so it has no Rockchip NPU.",
            f"Give --on the address of a board with the {chip}.",
        )
    is_64_bit = board.processor != "arm"
    if board.libc == "bionic":
        system, folder = "Android", "arm64-v8a" if is_64_bit else "armeabi-v7a"
        place = "/vendor/lib64" if is_64_bit else "/vendor/lib"
    elif name == "rknnmrt":
        system, folder, place = "Linux", "armhf-uclibc", "/oem/usr/lib"
    else:
        system, folder, place = "Linux", "aarch64" if is_64_bit else "armhf", "/usr/lib"
    command = copy(f"rknpu2/runtime/{system}/librknn_api/{folder}/lib{name}.so", path or f"{place}/lib{name}.so")
    hint = f"In a copy of Rockchip's {PACKAGE} {toolkit}, and with root's rights on the board, run: {command}"
    if path is None:
        raise OnnxportError(f"The board has no lib{name}.so, which is the NPU's runtime.", hint)
    if older := [each for each in VERSIONS if _numbers(each) <= _numbers(str(board.npu_runtime))]:
        hint += f"\n  Or keep the board as it is, and export again after: onnxport setup rknn --version {older[0]}"
    raise OnnxportError(
        f"The board's {path} is version {board.npu_runtime}, and a file from {PACKAGE} {toolkit} needs that version "
        'or a newer one. An older runtime may refuse it with "Invalid RKNN model version", or give wrong answers.',
        hint,
    )


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]
