"""A Python script, put together line by line."""

import ast
import builtins
import inspect
import json
import keyword
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from onnxport.processing import Call

_OUR_NAMES = "np cv2 soundfile Tokenizer onnxruntime RKNNLite session settings rknn"


def literal(text: str) -> str:
    """A string in Python. Names come from files, and only reach a script in this form or as `Script.variable`."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


class Script:
    def __init__(self, *imports: str) -> None:
        self._imports = list(imports)
        self._functions: dict[Callable[..., Any], str] = {}
        self._variables: dict[str, str] = {}
        self._lines: list[str] = []
        self._indent = ""
        self._taken = {*_OUR_NAMES.split(), *keyword.kwlist}

    def require(self, line: str) -> None:
        if line not in self._imports:
            self._imports.insert(0, line)

    def variable(self, value: str) -> str:
        """The variable for a named value, called as nearly after it as Python allows."""
        if value not in self._variables:
            stem = re.sub(r"[^A-Za-z0-9]+", "_", value).strip("_")[:32] or "x"
            stem = f"x{stem}" if stem[0].isdigit() else stem
            name, count = stem, 1
            while name in self._taken or (name != "input" and hasattr(builtins, name)):
                count += 1
                name = f"{stem}_{count}"
            self._taken.add(name)
            self._variables[value] = name
        return self._variables[value]

    def define(self, function: Callable[..., Any]) -> None:
        """Add a host step's function and those that it calls. Do so before any variable can take their names."""
        if function in self._functions:
            return
        self._taken.add(function.__name__)
        for name in _global_names(function.__code__):
            if inspect.isfunction(called := function.__globals__.get(name)) and called is not function:
                self.define(called)
        self._functions[function] = _without_annotations(inspect.getsource(function))

    def call(self, call: Call) -> None:
        if call.is_needed(self._variables):
            arguments = [*map(self.variable, call.takes), *(f"{key}={value!r}" for key, value in call.settings.items())]
            self.add(f"{', '.join(map(self.variable, call.gives))} = {call.function.__name__}({', '.join(arguments)})")

    def add(self, *lines: str) -> None:
        self._lines += [self._indent + line if line else "" for line in lines]

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(head)
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def __str__(self) -> str:
        body = "\n\n\n".join([*self._functions.values(), "\n".join(self._lines).strip("\n")])
        imports = ["import numpy as np"] * ("np." in body) + self._imports
        return "\n".join(imports) + ("\n\n\n" if self._functions else "\n\n") + body + "\n"


def _global_names(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _global_names(constant))
    return [*code.co_names, *inner]


def _without_annotations(source: str) -> str:
    """They name types that the script does not import."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return ast.unparse(tree)
