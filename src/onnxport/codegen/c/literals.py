"""Python's values as C."""

import math
import re
from collections.abc import Iterator
from typing import Any

from onnxport.codegen.c.library import constants
from onnxport.codegen.printing import NoCodeError, wrapped
from onnxport.core.target import Symbol


def string(text: str) -> str:
    """A question mark is escaped because two of them can start a trigraph."""

    def escaped(letter: str) -> str:
        if letter in '"\\?':
            return f"\\{letter}"
        return letter if letter.isprintable() else "".join(f"\\{byte:03o}" for byte in letter.encode(errors="replace"))

    return f'"{"".join(map(escaped, text))}"'


def scalar(value: object) -> str:
    if isinstance(value, str):
        return value if isinstance(value, Symbol) else string(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return repr(value)


def member(enum: str, value: str) -> str:
    words = re.findall(r"[a-z0-9]+", re.sub(r"^\|", "norm ", value.lower()))
    if (name := "_".join([enum, *words]).upper()) not in constants():
        raise NoCodeError(f"the {enum.lower()} {value!r}")
    return name


def argument(kind: str, name: str, value: Any) -> str:
    """A setting, for a parameter with this type and name."""
    match kind, value:
        case "double", None:
            return "NAN"
        case "size_t", None:
            return "0"
        case "Numbers" | "Placement", None | [] | ():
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
