"""A Python script, put together line by line."""

import builtins
import json
import keyword
import re
from collections.abc import Iterator
from contextlib import contextmanager

_MODULES = {"cv2": "import cv2", "np": "import numpy as np"}
_OUR_NAMES = """cv2 np onnxruntime RKNNLite session settings rknn voxelize stretch means cells
    picture canvas height width factor top left total visits window"""


def literal(text: str) -> str:
    """A string in Python. Names come from files, and only reach a script in this form or as `Script.name`."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


class Script:
    def __init__(self, *imports: str) -> None:
        self._imports = list(imports)
        self._helpers: list[str] = []
        self._lines: list[str] = []
        self._indent = ""
        self._taken = {*_OUR_NAMES.split(), *keyword.kwlist}

    def name(self, wanted: str) -> str:
        """A new variable that is called as nearly `wanted` as Python allows."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[:32] or "x"
        stem = f"x{stem}" if stem[0].isdigit() else stem
        name, count = stem, 1
        while name in self._taken or (name != "input" and hasattr(builtins, name)):
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def add(self, *lines: str) -> None:
        self._lines += [self._indent + line if line else "" for line in lines]

    def define(self, helper: str) -> None:
        if helper not in self._helpers:
            self._helpers.append(helper)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(head)
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def __str__(self) -> str:
        body = "\n\n\n".join([*self._helpers, "\n".join(self._lines).strip("\n")])
        imports = [line for module, line in _MODULES.items() if f"{module}." in body] + self._imports
        return "\n".join(imports) + ("\n\n\n" if self._helpers else "\n\n") + body + "\n"
