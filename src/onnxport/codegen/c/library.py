"""The steps that exist in C. Their headers are the only list: `step_NAME` stands for the Python function `NAME`."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

PROGRAM = Path(__file__).with_name("program")


@dataclass(frozen=True)
class Function:
    name: str
    header: str
    returns: str
    parameters: dict[str, str]
    """The type of each, by the name that it has in Python too."""


@cache
def _headers() -> dict[str, str]:
    paths = [PROGRAM / "tensor.h", *sorted(PROGRAM.glob("steps/*.h"))]
    return {path.relative_to(PROGRAM).as_posix(): path.read_text("utf-8") for path in paths}


@cache
def functions() -> dict[str, Function]:
    found = {}
    for header, text in _headers().items():
        for returns, name, listed in re.findall(r"^(\w+) step_(\w+)\((.*?)\);", text, re.MULTILINE | re.DOTALL):
            parameters = {name: kind.strip() for kind, name in re.findall(r"(\w+ \**)(\w+)", listed)}
            found[name] = Function(f"step_{name}", header, returns, parameters)
    return found


@cache
def constants() -> frozenset[str]:
    """The members of the steps' enums."""
    lists = re.findall(r"enum \{(.*?)\}", "".join(_headers().values()), re.DOTALL)
    return frozenset(re.findall(r"\w+", " ".join(lists)))


def with_includes(files: dict[str, str]) -> dict[str, str]:
    """These files, and the steps that they use."""
    files, waiting = dict(files), list(files.values())
    for text in waiting:
        for stem in re.findall(r'^#include "(steps/\w+)\.h"', text, re.MULTILINE):
            for name in sorted({f"{stem}.h", f"{stem}.c"} - files.keys()):
                files[name] = (PROGRAM / name).read_text("utf-8")
                waiting.append(files[name])
    return files
