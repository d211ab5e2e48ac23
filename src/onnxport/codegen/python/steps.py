"""steps.py: the source of the very functions that verification ran."""

import ast
import builtins
import collections.abc
import inspect
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

_HEAD = '"""The processing steps, as onnxport ran them to verify the bundle."""\n\nfrom __future__ import annotations'


def steps_file(functions: Iterable[Callable[..., Any]]) -> str:
    """Return the text of steps.py: the source of these functions, and of the functions and constants that they use."""
    sources: dict[Callable[..., Any], str] = {}
    constants: dict[str, object] = {}

    def add(function: Callable[..., Any]) -> None:
        # Boards often have Python 3.9, whose zip is never strict.
        sources[function] = inspect.getsource(function).replace(", strict=True", "").rstrip()
        for name in _global_names(function.__code__):
            value = function.__globals__.get(name)
            if inspect.isfunction(value) and value not in sources:
                add(value)
            elif isinstance(value, int | float | str):
                constants[name] = value

    for function in functions:
        add(function)
    body = "\n\n\n".join(sources.values())
    types = _types_in(body) - {"Any", "Array"}
    generic = sorted(name for name in types if hasattr(collections.abc, name))
    imports = [f"from collections.abc import {', '.join(generic)}"] if generic else []
    imports.append("from typing import Any")
    names = ["Array = np.ndarray", *(f"{name} = Any" for name in sorted(types - {*generic}))]
    names += [f"{name} = {value!r}" for name, value in constants.items()]
    top = "\n\n".join([_HEAD, "\n".join(imports), "import numpy as np", "\n".join(names)])
    return f"{top}\n\n\n{body}".rstrip() + "\n"


def _global_names(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _global_names(constant))
    return [*code.co_names, *inner]


def _types_in(source: str) -> set[str]:
    nodes = ast.walk(ast.parse(source))
    hints = [hint for node in nodes for field in ("annotation", "returns") if (hint := getattr(node, field, None))]
    names = {node.id for hint in hints for node in ast.walk(hint) if isinstance(node, ast.Name)}
    return {name for name in names if not hasattr(builtins, name)}
