"""The steps that exist in C, and Python's values as their arguments.

The headers are the only list of the steps: `step_NAME` stands for the Python function `NAME`.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from onnxport.codegen.printing import NoCodeError, wrapped
from onnxport.core.target import Symbol

PROGRAM = Path(__file__).with_name("program")


@dataclass(frozen=True)
class Function:
    """The declaration of a step in a C header."""

    name: str
    header: str
    returns: str
    parameters: dict[str, str]
    """The C type of each parameter, by the name that it has in Python too."""


@cache
def _headers() -> dict[str, str]:
    paths = [PROGRAM / "tensor.h", *sorted(PROGRAM.glob("steps/*.h"))]
    return {path.relative_to(PROGRAM).as_posix(): path.read_text("utf-8") for path in paths}


@cache
def functions() -> dict[str, Function]:
    """Return the steps that the headers declare, by the names of their Python functions."""
    found = {}
    for header, text in _headers().items():
        for returns, name, listed in re.findall(r"^(\w+) step_(\w+)\((.*?)\);", text, re.MULTILINE | re.DOTALL):
            parameters = {name: kind.strip() for kind, name in re.findall(r"(\w+ \**)(\w+)", listed)}
            found[name] = Function(f"step_{name}", header, returns, parameters)
    return found


@cache
def constants() -> frozenset[str]:
    """Return the members of the steps' enums."""
    lists = re.findall(r"enum \{(.*?)\}", "".join(_headers().values()), re.DOTALL)
    return frozenset(re.findall(r"\w+", " ".join(lists)))


def with_includes(files: dict[str, str]) -> dict[str, str]:
    """Return these files, with the sources and headers of the steps that they use."""
    files, waiting = dict(files), list(files.values())
    for text in waiting:
        for stem in re.findall(r'^#include "(steps/\w+)\.h"', text, re.MULTILINE):
            for name in sorted({f"{stem}.h", f"{stem}.c"} - files.keys()):
                files[name] = (PROGRAM / name).read_text("utf-8")
                waiting.append(files[name])
    return files


def string(text: str) -> str:
    """Return a C string literal. A question mark is escaped because two of them can start a trigraph."""

    def escaped(letter: str) -> str:
        if letter in '"\\?':
            return f"\\{letter}"
        return letter if letter.isprintable() else "".join(f"\\{byte:03o}" for byte in letter.encode(errors="replace"))

    return f'"{"".join(map(escaped, text))}"'


def scalar(value: object) -> str:
    """Return the C literal for a number, a bool or a text."""
    if isinstance(value, str):
        return value if isinstance(value, Symbol) else string(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and math.isnan(value):
        return "NAN"
    if isinstance(value, float) and math.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    return repr(value)


def member(enum: str, value: str) -> str:
    """Return the member of a C enum that stands for `value`. Raise if C has none."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"^\|", "norm ", value.lower()))
    name = "_".join([enum, *words]).upper()
    if name not in constants():
        raise NoCodeError(f"the {enum.lower()} {value!r}")
    return name


def argument(kind: str, name: str, value: Any) -> str:
    """Return the C expression for a setting. `kind` and `name` are the type and the name of its parameter."""
    match kind, value:
        case "double", None:
            return "NAN"
        case "size_t", None:
            return "0"
        case "Numbers" | "Placement" | "Table", None | [] | ():
            return f"({kind}){{0}}"
        case "Size", (height, width):
            return f"(Size){{{height:d}, {width:d}}}"
        case "Numbers", _:
            items = [member(name, each) if isinstance(each, str) else scalar(each) for each in _flat(value)]
            return wrapped("NUMBERS(", items, ")")
        case "Table", _:
            return wrapped("TABLE(", [argument("Numbers", name, row) for row in value], ")")
        case "Texts", _:
            return wrapped("TEXTS(", [*map(string, value)], ")")
        case _, str():
            return member(kind, value)
    return scalar(value)


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _flat(each)
    else:
        yield value
